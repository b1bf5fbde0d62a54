"""Results kept between requests, since most of a prompt was also in the one before."""

import secrets
from functools import cache
from typing import Generic, TypeVar

V = TypeVar("V")


@cache
def seed_of(tenant: str) -> int:
    """Seeds the hashes that are a memo's keys. No tenant can reach another's entry, or time a hit on it."""
    return secrets.randbits(64)


class Memo(Generic[V]):
    """Holds what the last `span` to 2 × `span` requests used, and at most 2 × `max_bytes`.

    So its size follows the live conversations, and what is seen once soon goes. Large bodies are read on
    threads: a race can only lose an entry.
    """

    __slots__ = ("_bytes", "_max_bytes", "_old", "_requests", "_span", "young")

    def __init__(self, max_bytes: int, span: int = 4096) -> None:
        self.young: dict[bytes, V] = {}  # look here first, then try `take_old`
        self._old: dict[bytes, V] = {}
        self._max_bytes = max_bytes
        self._span = span
        self._bytes = self._requests = 0

    def tick(self) -> None:
        """Count one request."""
        self._requests += 1
        if self._requests > self._span:
            self._age()

    def take_old(self, key: bytes) -> V | None:
        """An entry that was about to go. It stays only if it is put back."""
        return self._old.pop(key, None)

    def put(self, key: bytes, value: V, weight: int) -> None:
        if weight > self._max_bytes // 8:
            return
        self._bytes += weight
        if self._bytes > self._max_bytes:
            self._age()
            self._bytes = weight
        self.young[key] = value

    def _age(self) -> None:
        self._old, self.young = self.young, {}
        self._bytes = self._requests = 0
