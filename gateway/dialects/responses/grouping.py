"""Which input items make one Chat message. Reasoning, text and each call are items of their own here."""

import re

from msgspec import DecodeError, Struct, json
from xxhash import xxh3_128_digest

from gateway.dialects.prompt.memo import Memo
from gateway.dialects.reading import Json

# An item's side is one letter, so that a history is a string to search.
ALONE, ASSISTANT, RESULT, TOOLS, REFERENCE, UNREADABLE = ".art&?"

_SIDES: dict[str | None, str] = {
    "reasoning": ASSISTANT,
    "function_call": ASSISTANT,
    "custom_tool_call": ASSISTANT,
    "function_call_output": RESULT,
    "custom_tool_call_output": RESULT,
    "additional_tools": TOOLS,
    "item_reference": REFERENCE,
}
_runs = re.compile(f"{ASSISTANT}{ASSISTANT}+|{RESULT}{RESULT}+").finditer


class Head(Struct, gc=False):
    type: str | None = None
    role: str | None = None
    id: str | None = None


decode_head = json.Decoder(Head).decode
_memo: Memo[str] = Memo(8 * 2**20)


def sides_of(items: list[Json], seed: int) -> str:
    if len(items) < 3:
        return "".join(map(_side, items))
    _memo.tick()
    recall = _memo.young.get
    return "".join([recall(xxh3_128_digest(raw, seed)) or _learn(raw, seed) for raw in items[:-1]]) + _side(
        items[-1]
    )


def slices_of(items: list[Json], sides: str) -> list[Json]:
    """Each slice is one item, or an array of neighbours that are translated together."""
    if TOOLS in sides:
        items = [raw for raw, side in zip(items, sides, strict=True) if side != TOOLS]
        sides = sides.replace(TOOLS, "")
    slices: list[Json] = []
    done = 0
    for run in _runs(sides):
        start, end = run.span()
        slices += items[done:start]
        slices.append(b"[%b]" % b",".join(items[start:end]))
        done = end
    return slices + items[done:]


def _learn(raw: Json, seed: int) -> str:
    key = xxh3_128_digest(raw, seed)
    side = _memo.take_old(key) or _side(raw)
    _memo.put(key, side, 100)
    return side


def _side(raw: Json) -> str:
    try:
        head = decode_head(raw)
    except (DecodeError, RecursionError):
        return UNREADABLE
    if head.type is None and head.role is None and head.id:
        return REFERENCE
    return _SIDES.get(head.type, ASSISTANT if head.role == "assistant" else ALONE)
