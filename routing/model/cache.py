"""One engine's prefix cache, modelled as an LRU list of slots.

A slot stands for all the text last used in one stretch of time. The index points each of its nodes at a
slot, so evicting a slot evicts all that text at once, and no list of blocks is kept.
"""

from collections import deque
from math import exp, gcd, inf

from msgspec import Struct
from xxhash import xxh3_64_intdigest

SLOTS = 48  # about this many cover the life of an unused entry
SHORTEST_SLOT_SECONDS = 0.1
UNKNOWN_CAPACITY = 2**28  # bytes: more than an engine has, so nothing is written off without a sign
LEAST_CAPACITY = 2**15
NEAR_THE_END = 0.85  # of the capacity
CREEP = 1.002  # back toward the engine's own figure, with each hit
CORRECTION = 1.03  # of the capacity, by one reply that contradicts it
REPORTED_RANGE = 0.25, 32  # how far replies may move it from the engine's figure, which omits offloading
LARGEST_BLOCK_TOKENS = 4096
MEMORY_TOKENS = 1_000_000  # that bytes per token are averaged over
RETURN_GAPS = 1.15  # unused text loses its promise over this many of the fleet's return gaps


class Slot(Struct, eq=False, gc=False):
    at: float
    size: int = 0
    worth: float = 0  # its bytes, each weighted by the odds that it is asked for again
    kept: float = 1  # the share that is still cached
    promise: float = 1  # falls with age: text that has not returned yet is less likely to


NOWHERE = Slot(-inf, kept=0)


class Copy(Struct, gc=False):
    """A stretch of text in one cache."""

    slot: Slot
    odds: float  # that it is asked for again
    maker: int  # the number of the request that computes it


class Cache:
    """Sizes are in bytes of prompt. A restarted engine gets a new one."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.salt = xxh3_64_intdigest(name.encode())  # sets its counts apart from other targets'
        self.up = False
        self.gone = False  # its engine has restarted or left
        self.capacity: float = UNKNOWN_CAPACITY
        self.bytes_per_token = 4.0
        self.block_tokens = 0  # until it is known
        self.held = 0
        self.live = 0.0  # the bytes that are expected to be asked for again
        self.lifetime = inf  # seconds until unused text is evicted
        self.pinned = Slot(inf)  # the text of requests in flight, which cannot be evicted
        self.newest = Slot(-inf)
        self.slot_ends = -inf
        self._slots: deque[Slot] = deque()
        self._added = 0.0  # to the newest slot, from outside the cache
        self._reported: int | None = None
        self._block_reported = False
        self._hit_step = self._hits = self._tokens = 0

    @property
    def sized(self) -> bool:
        return self.capacity < UNKNOWN_CAPACITY

    def successor(self) -> "Cache":
        """The empty cache that its engine has after a restart."""
        fresh = Cache(self._name)
        fresh.up, fresh.capacity, fresh.bytes_per_token = self.up, self.capacity, self.bytes_per_token
        self.up, self.gone = False, True
        return fresh

    def age(self, now: float, return_gap: float) -> None:
        """Start a new slot. Call it once `slot_ends` has passed."""
        slots = self._slots = deque([slot for slot in self._slots if slot.size])
        self.live, fading = self.pinned.worth, -1 / (RETURN_GAPS * return_gap)
        for slot in slots:
            slot.promise = exp(max(0, now - slot.at) * fading)
            self.live += slot.worth * slot.promise
        span = max(0, now - slots[0].at) if slots else 0
        self.lifetime = span * max(1, self.capacity / self.held) if span else inf
        self.newest, self._added = Slot(now), 0
        self.slot_ends = now + max(SHORTEST_SLOT_SECONDS, span / SLOTS)
        slots.append(self.newest)

    def add(self, slot: Slot, size: int, odds: float) -> None:
        """`trim` must follow."""
        slot.size += size
        slot.worth += size * odds
        self.held += size
        self.live += size * odds * slot.promise

    def take(self, copy: Copy, size: int) -> None:
        if copy.slot.kept:
            self.add(copy.slot, -size, copy.odds)

    def move(self, copy: Copy, size: int, slot: Slot, odds: float) -> None:
        self.take(copy, size)
        self.add(slot, size, odds)
        copy.slot, copy.odds = slot, odds

    def trim(self, added: float) -> None:
        self._added += added
        if self._added * SLOTS > 2 * self.capacity:
            self.slot_ends = -inf
        while self.held > self.capacity and len(slots := self._slots) > 1:
            oldest, excess = slots[0], self.held - self.capacity
            if oldest.size > excess:
                oldest.kept = 1 - excess / oldest.size
                break
            self.add(oldest, -oldest.size, oldest.worth / (oldest.size or 1))
            slots.popleft().kept = 0

    def report(self, cache_tokens: int | None, block_tokens: int | None) -> None:
        if block_tokens:
            self.block_tokens, self._block_reported = block_tokens, True
        if cache_tokens and cache_tokens != self._reported:
            self._reported = cache_tokens
            self.capacity = max(LEAST_CAPACITY, cache_tokens * self.bytes_per_token)

    def count(self, size: int, tokens: int, cached: int) -> None:
        """Learn from a reply: a prompt of `size` bytes had so many tokens, and so many were cached."""
        self._tokens = min(self._tokens + tokens, max(tokens, MEMORY_TOKENS))
        before = self.bytes_per_token
        self.bytes_per_token += (min(max(size / tokens, 1), 16) - before) * tokens / self._tokens
        if self._reported:
            self.capacity *= self.bytes_per_token / before
        if cached and not self._block_reported:
            # Hits are whole blocks, so their common divisor is the block.
            self._hit_step, self._hits = gcd(self._hit_step, cached), self._hits + 1
            if self._hits > 2 and self._hit_step <= LARGEST_BLOCK_TOKENS:
                self.block_tokens = self._hit_step

    def depth(self, slot: Slot) -> int:
        """The bytes that have been used since those in a slot."""
        return self.pinned.size + sum([each.size for each in self._slots if each.at >= slot.at])

    def missed(self, depth: int) -> None:
        """Text so deep was believed to be cached, and was not."""
        if self._reported:
            self._resize(self.capacity / CORRECTION)
        elif self.sized:
            self._resize(self.capacity * min(max((depth / self.capacity) ** 0.5, 0.8), 1 / CORRECTION))
        elif depth > LEAST_CAPACITY:
            self._resize(depth)

    def confirmed(self, depth: int) -> None:
        """It was cached. Text past the believed capacity is seldom tried, so hits near it must raise it."""
        if self._reported:
            if self.capacity < self._reported * self.bytes_per_token:
                self.capacity *= CREEP
        elif depth > NEAR_THE_END * self.capacity:
            self._resize(self.capacity * CORRECTION**0.5)

    def outlived(self) -> None:
        """Text that was believed to be evicted was cached."""
        self._resize(self.capacity * (CORRECTION if self._reported else CORRECTION**3))

    def _resize(self, capacity: float) -> None:
        if self._reported:
            least, most = (share * self._reported * self.bytes_per_token for share in REPORTED_RANGE)
            capacity = min(max(capacity, least), most)
        self.capacity = min(max(capacity, LEAST_CAPACITY), UNKNOWN_CAPACITY)
        if self._slots:
            self._slots[0].kept = 1
        self.trim(0)
