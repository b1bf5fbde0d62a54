"""How a prompt differs from an earlier one."""

from typing import Literal

from msgspec import Struct

Verdict = Literal[
    "hit",
    "not_found",
    "unavailable",
    "model_changed",
    "system_changed",
    "tools_changed",
    "history_truncated",
    "history_edited",
]


class Comparison(Struct, frozen=True):
    verdict: Verdict
    missed_tokens: int = 0  # of the earlier prompt, from the first difference on
    reusable_tokens: int = 0  # the whole of the earlier prompt
