"""A prompt as hashes and lengths: all that routing and diagnosis ever see of it."""

from collections.abc import Sequence
from enum import IntEnum

from msgspec import Struct
from xxhash import xxh3_64_digest, xxh3_64_intdigest

BLOCK_BYTES = 512
HEAD_BYTES = 100
TAIL_BYTES = 256


class Part(IntEnum):
    SYSTEM = 0
    TOOL = 1
    MESSAGE = 2


class Piece(Struct, frozen=True, gc=False):
    """The system text, one tool or one message. It depends on nothing around it, so it can be reused."""

    kind: Part
    digest: int
    size: int
    blocks: bytes
    head: int = 0  # of the system text only
    tail: int = 0


class Fingerprint(Struct, gc=False):
    pieces: Sequence[Piece]
    seed: int
    key: int
    size: int
    cache_key: str | None


def piece(kind: Part, text: bytes) -> Piece:
    """Hash one part of a canonical prompt."""
    blocks = b"".join([xxh3_64_digest(text[at : at + BLOCK_BYTES]) for at in range(0, len(text), BLOCK_BYTES)])
    if kind is not Part.SYSTEM:
        return Piece(kind, xxh3_64_intdigest(blocks), len(text), blocks)
    head, tail = xxh3_64_intdigest(text[:HEAD_BYTES]), xxh3_64_intdigest(text[-TAIL_BYTES:])
    return Piece(kind, xxh3_64_intdigest(blocks), len(text), blocks, head, tail)


def fingerprint(
    pieces: Sequence[Piece], model: str, tenant: str = "", salt: str = "", cache_key: str | None = None
) -> Fingerprint:
    seed = xxh3_64_intdigest(repr((model, tenant, salt)).encode())
    start = b"".join([each.blocks for each in pieces[:2]])[:16]
    key = xxh3_64_intdigest(start + (cache_key or "").encode(errors="surrogatepass"), seed)
    return Fingerprint(pieces, seed, key, sum([each.size for each in pieces]), cache_key)
