"""The piece of a very long message, such as a document that many questions end differently.

Its text is decoded a stretch at a time, and a stretch that was seen before is only hashed.
"""

import re

from msgspec import DecodeError, json
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from gateway.dialects.prompt.memo import Memo
from gateway.dialects.prompt.message import USER_OPENING
from routing.fingerprint import BLOCK_BYTES, Part, Piece, piece

STRETCH_BYTES = 2**15
LONG_BYTES = 2 * STRETCH_BYTES

_opening = re.compile(rb'\{"role": ?"user", ?"content": ?"').match
_decode = json.Decoder(str).decode

# A stretch's whole blocks, and the text left over for the next.
_memo: Memo[tuple[Piece, bytes]] = Memo(4 * 2**20)


def long_piece(raw: bytes, seed: int) -> Piece | None:
    """None unless the slice is the user's, with just a string."""
    opening = _opening(raw)
    if opening is None or not raw.endswith(b'"}'):
        return None
    _memo.tick()
    at, end = opening.end(), len(raw) - 2
    parts: list[Piece] = []
    over = USER_OPENING
    while at < end:
        # A space is never part of an escape or of another character.
        cut = raw.find(b" ", at + STRETCH_BYTES, end) + 1 or end
        try:
            whole, over = _stretch(over, memoryview(raw)[at:cut], seed)
        except DecodeError:
            return None
        parts.append(whole)
        at = cut
    if over:
        parts.append(piece(Part.MESSAGE, over))
    blocks = b"".join([part.blocks for part in parts if part.size])
    return Piece(Part.MESSAGE, xxh3_64_intdigest(blocks), sum([part.size for part in parts]), blocks)


def _stretch(over: bytes, spelt: memoryview, seed: int) -> tuple[Piece, bytes]:
    key = xxh3_128_digest(spelt, xxh3_64_intdigest(over, seed))
    if entry := _memo.young.get(key):
        return entry
    if (entry := _memo.take_old(key)) is None:
        text = over + _decode(b"".join([b'"', spelt, b'"'])).encode()
        whole = len(text) - len(text) % BLOCK_BYTES
        entry = piece(Part.MESSAGE, text[:whole]), text[whole:]
    _memo.put(key, entry, 2 * BLOCK_BYTES + len(entry[0].blocks))
    return entry
