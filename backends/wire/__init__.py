"""Readers for what engines send: one for each thing, in every known spelling. No I/O."""
