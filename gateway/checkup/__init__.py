"""Tests a config against the live backends and Redis, for `warmgate check`."""
