"""Simulated engines, gateways and callers in one process, for `warmgate demo`."""
