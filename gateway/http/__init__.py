"""The HTTP side of the gateway: connections, paths, bodies and replies."""
