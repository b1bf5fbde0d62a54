"""All that faces callers and operators."""
