"""Token counts of one reply."""

from msgspec import Struct


class Usage(Struct, frozen=True, gc=False):
    """Always cached ≤ prompt and written ≤ prompt − cached."""

    prompt: int = 0
    output: int = 0
    cached: int = 0
    written: int = 0
    reasoning: int = 0
    reported: bool = False  # whether the engine gave a figure for `cached`
