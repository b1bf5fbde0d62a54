"""An engine with a real prefix cache and modelled delays, but no model: for the demo, compose and tests."""
