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
    threads: a race can only lose an entry, or misjudge the size by one.
    """

    __slots__ = ("_bytes", "_max_bytes", "_old", "_requests", "_span", "_young")

    def __init__(self, max_bytes: int, span: int = 4096) -> None:
        self._young: dict[bytes, tuple[V, int]] = {}
        self._old: dict[bytes, tuple[V, int]] = {}
        self._max_bytes = max_bytes
        self._span = span
        self._bytes = self._requests = 0

    def tick(self) -> None:
        """Count one request."""
        self._requests += 1
        if self._requests > self._span:
            self._age()

    def get(self, key: bytes) -> V | None:
        if entry := self._young.get(key):
            return entry[0]
        if entry := self._old.pop(key, None):
            return self.put(key, *entry)
        return None

    def put(self, key: bytes, value: V, weight: int) -> V:
        """Returns the value, which is not kept if it alone would fill a quarter."""
        if weight <= self._max_bytes // 4:
            if self._bytes + weight > self._max_bytes:
                self._age()
            self._bytes += weight
            self._young[key] = value, weight
        return value

    def _age(self) -> None:
        self._old, self._young = self._young, {}
        self._bytes = self._requests = 0
