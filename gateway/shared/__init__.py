"""State that gateways share through Redis, off the request path."""
