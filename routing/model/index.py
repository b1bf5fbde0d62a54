"""Every recent prompt, as a radix tree of paths, with the caches that each part was sent to."""

from collections import OrderedDict

from msgspec import Struct
from msgspec.structs import replace

from routing.fingerprint import WORD, size_of
from routing.model.cache import Cache, Copy
from routing.model.returns import Awaited, Habit

SHARED_BRANCHES = 4
NODE_BLOCKS = 40  # a node's own memory, counted against the bound as so many blocks


class Node(Struct, eq=False, gc=False):
    """A stretch of prompt. Nodes point only down the tree, so the collector need not know of them."""

    words: bytes
    size: int
    end: int  # in bytes from the start of the prompt
    used_at: float
    copies: dict[Cache, Copy]
    children: dict[bytes, "Node"] | None = None
    open: bool = False  # a prompt ended here, and none has extended it since
    uses: int = 1
    gap: float = 0  # mean seconds between uses
    fork: int = 0  # the key of its rate, once prompts have forked here
    awaited: Awaited | None = None
    branches: Habit | None = None  # of the text that follows it

    @property
    def shared(self) -> bool:
        """Whether many prompts go on from here, as from a system prompt or a document."""
        return len(self.children or ()) >= SHARED_BRANCHES


class PrefixIndex:
    def __init__(self, most_blocks: int) -> None:
        self.root = Node(b"", 0, 0, 0, {})
        self.blocks = 0
        self._most_blocks = most_blocks
        # Least recently used first. A node is used after its children, so the first is a leaf.
        self._parents: OrderedDict[Node, Node] = OrderedDict()

    def match(self, path: bytes) -> tuple[list[Node], int]:
        """The nodes that a path starts with, and its length in them. Splits a node that it leaves midway."""
        node, at, trail = self.root, 0, []
        while node.children and (child := node.children.get(path[at : at + WORD])):
            if not path.startswith(child.words, at):
                child = self._split(node, child, _common(child.words, path[at : at + len(child.words)]))
            trail.append(child)
            node = child
            at += len(child.words)
        return trail, at

    def grow(self, trail: list[Node], words: bytes, size: int, copies: dict[Cache, Copy], now: float) -> Node:
        """Add the rest of a prompt of `size` bytes below its trail, and to the trail."""
        parent = trail[-1] if trail else self.root
        leaf = Node(words, size - parent.end, size, now, copies)
        if parent.children is None:
            parent.children = {}
        parent.children[words[:WORD]] = leaf
        self._parents[leaf] = parent
        self.blocks += NODE_BLOCKS + len(words) // WORD
        trail.append(leaf)
        return leaf

    def extend(self, leaf: Node, words: bytes, size: int) -> None:
        """Lengthen a leaf, so that a conversation stays one node however many turns it takes."""
        leaf.words += words
        leaf.size += size - leaf.end
        leaf.end = size
        self.blocks += len(words) // WORD

    def keep(self, trail: list[Node]) -> None:
        """Mark a trail as used, and forget the oldest prompts past the bound."""
        parents = self._parents
        for node in reversed(trail):
            parents.move_to_end(node)
        while self.blocks > self._most_blocks:
            oldest = next(iter(parents))
            while oldest.children:  # a split puts its upper half out of order
                oldest = next(iter(oldest.children.values()))
            self.drop(oldest)

    def drop(self, leaf: Node) -> None:
        siblings = self._parents.pop(leaf).children
        assert siblings
        del siblings[leaf.words[:WORD]]
        for cache, copy in leaf.copies.items():
            if copy.slot is cache.pinned:  # the end of its request would not find it
                cache.move(copy, leaf.size, cache.newest, 0)
        self.blocks -= NODE_BLOCKS + len(leaf.words) // WORD

    def _split(self, parent: Node, lower: Node, length: int) -> Node:
        words, lower.words = lower.words[:length], lower.words[length:]
        size = size_of(words)
        lower.size -= size
        copies = {cache: replace(copy) for cache, copy in lower.copies.items()}
        upper = Node(words, size, lower.end - lower.size, lower.used_at, copies, {lower.words[:WORD]: lower})
        upper.uses, upper.gap = lower.uses, lower.gap
        if size > lower.size:  # most of it has returned
            upper.awaited, lower.awaited = lower.awaited, None
        assert parent.children
        parent.children[words[:WORD]] = upper
        self._parents[upper], self._parents[lower] = parent, upper
        self.blocks += NODE_BLOCKS
        return upper


def _common(one: bytes, other: bytes) -> int:
    """The length of the whole words that both start with."""
    length = min(len(one), len(other))
    difference = int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])
    return (length - (difference.bit_length() + 7) // 8) // WORD * WORD
