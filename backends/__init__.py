"""All that faces engines."""
