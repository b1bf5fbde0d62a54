"""A bounded tree of prompt blocks. Only a leaf is evicted, so whatever is kept can still be reached."""

import heapq
import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from xxhash import xxh3_64_intdigest


@dataclass(slots=True)
class Block:
    key: int
    parent: "Block | None"
    added: int  # `added` and `used` count stores, since a clock can give two of them one time
    used: int = 0
    uses: int = 0
    children: int = 0
    expires: float = 0


# The leaf of lowest rank goes first.
EVICTIONS: dict[str, Callable[[Block], tuple[float, ...]]] = {
    "lru": lambda block: (block.used,),
    "lfu": lambda block: (block.uses, block.used),
    "fifo": lambda block: (block.added,),
    "random": lambda _: (random.random(),),
}


def block_keys(text: bytes, block_bytes: int, count: int, salt: str) -> list[int]:
    """Hash the first `count` blocks in a chain, so that each key stands for a whole prefix."""
    key = xxh3_64_intdigest(salt.encode())
    starts = range(0, count * block_bytes, block_bytes)
    return [key := xxh3_64_intdigest(text[start : start + block_bytes], key) for start in starts]


class PrefixCache:
    def __init__(self, capacity: int, eviction: str = "lru", idle_seconds: float = math.inf) -> None:
        self.capacity = capacity
        self._rank = EVICTIONS[eviction]
        self._idle_seconds = idle_seconds
        self._blocks: dict[int, Block] = {}
        self._stores = 0
        # A heap of (rank, key, used). An entry is stale once its block is used again or gone.
        self._leaves: list[tuple[tuple[float, ...], int, int]] = []

    def __len__(self) -> int:
        return len(self._blocks)

    def match(self, keys: list[int], now: float) -> int:
        """How many of the leading blocks are warm."""
        for count, key in enumerate(keys):
            block = self._blocks.get(key)
            if block is None or block.expires < now:
                return count
        return len(keys)

    def store(self, keys: list[int], now: float) -> None:
        self._stores += 1
        parent = None
        for key in keys[: self.capacity]:
            block = self._blocks.get(key) or self._add(key, parent)
            block.used = self._stores
            block.uses += 1
            block.expires = now + self._idle_seconds
            parent = block
        if parent:
            self._offer(parent)
        if len(self._leaves) > 2 * self.capacity:
            self._leaves.clear()
            for block in self._blocks.values():
                self._offer(block)

    def _add(self, key: int, parent: Block | None) -> Block:
        # Counted first, so that making room cannot evict the prompt that is being stored.
        if parent:
            parent.children += 1
        if len(self._blocks) == self.capacity:
            self._evict()
        block = self._blocks[key] = Block(key, parent, added=self._stores)
        return block

    def _offer(self, block: Block) -> None:
        if not block.children:
            heapq.heappush(self._leaves, (self._rank(block), block.key, block.used))

    def _evict(self) -> None:
        while True:
            _, key, used = heapq.heappop(self._leaves)
            block = self._blocks.get(key)
            if block and block.used == used and not block.children:
                break
        del self._blocks[key]
        if block.parent:
            block.parent.children -= 1
            self._offer(block.parent)
