"""Reading a body that starts like an earlier one, without scanning that start again.

Each turn of a conversation resends all the turns before it, and scanning JSON costs thirty times what hashing
it does. So the places of a body's messages are remembered, under a hash of the bytes up to there. When those
bytes come again they are cut at the same places, and the decoder gets the rest.
"""

import contextlib
import secrets
import struct
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct
from xxhash import xxh3_128_digest

from backends.failure import Failure
from gateway.dialects.prompt.memo import Memo
from gateway.dialects.reading import Json, check_size, read_body

T = TypeVar("T")

STEP = 4096  # a start is found by the bytes just before the last multiple of this within it
PROBE = 256
SMALLEST_BODY = 4 * STEP
MAX_TRIES = 3  # of starts that are found and then differ
UNSETTLED = 2  # the last messages, which clients rewrite as they move their cache marks

# Stands in for the messages that were cut out. No caller can know it.
_STAND_IN = b'"%b"' % secrets.token_hex(16).encode()


class Start(Struct, gc=False):
    """From `first` to `end` a body holds whole JSON values, with `comma` between."""

    first: int
    end: int
    comma: bytes
    digest: bytes  # of the body up to `end`
    cuts: struct.Struct
    count: int


_starts: Memo[Start] = Memo(4 * 2**20)


def read_resuming(decode: Callable[[bytes], T], body: bytes, messages_of: Callable[[T], Any], seed: int) -> T:
    """As `read_body`. `messages_of` gives the request's own list of raw slices, if it has one."""
    if len(body) < SMALLEST_BODY:
        return read_body(decode, body)
    check_size(body)
    _starts.tick()
    if start := _find(body, seed):
        # An error is reported from the whole body, so that its positions are right.
        with contextlib.suppress(Failure):
            request = read_body(
                decode, b"".join([body[: start.first], _STAND_IN, memoryview(body)[start.end :]])
            )
            messages = messages_of(request)
            # Only this shows that the cut was at the head of the list, and that no later key replaces it.
            if isinstance(messages, list) and messages and bytes(messages[0]) == _STAND_IN:
                messages[:1] = start.cuts.unpack_from(body, start.first)
                _remember(body, messages, start, seed)
                return request
    request = read_body(decode, body)
    if isinstance(messages := messages_of(request), list):
        _remember(body, messages, None, seed)
    return request


def _key(body: bytes, end: int, seed: int) -> bytes:
    return xxh3_128_digest(body[end - PROBE : end], seed ^ end)


def _find(body: bytes, seed: int) -> Start | None:
    tries = 0
    for end in range(len(body) - len(body) % STEP, 0, -STEP):
        key = _key(body, end, seed)
        start = _starts.young.get(key)
        if start is None and (start := _starts.take_old(key)):
            _keep(key, start)
        if start is None:
            continue
        if start.digest == xxh3_128_digest(memoryview(body)[: start.end], seed):
            return start
        if (tries := tries + 1) == MAX_TRIES:
            break
    return None


def _remember(body: bytes, messages: list[Json], known: Start | None, seed: int) -> None:
    fresh = messages[known.count if known else 0 : -UNSETTLED]
    if sum(map(len, fresh)) < STEP:
        return
    if known:
        first, comma, at, layout = known.first, known.comma, known.end, known.cuts.format
        fresh = [b"", *fresh]
    else:
        # The decoder does not say where its slices lie. This guess is checked just below.
        first = at = body.find(memoryview(messages[0])[:PROBE])
        after = first + len(messages[0])
        comma, layout = body[after : body.find(memoryview(messages[1])[:1], after, after + PROBE)], ""
    text = comma.join(fresh) if comma.strip() == b"," else b""
    if first < 0 or not text or not body.startswith(text, at):
        return
    end = at + len(text)
    layout += f"{len(comma)}x".join([f"{len(raw)}s" if len(raw) else "" for raw in fresh])
    digest = xxh3_128_digest(memoryview(body)[:end], seed)
    start = Start(first, end, comma, digest, struct.Struct(layout), len(messages) - UNSETTLED)
    _keep(_key(body, end - end % STEP, seed), start)


def _keep(key: bytes, start: Start) -> None:
    _starts.put(key, start, 400 + 48 * start.count)
