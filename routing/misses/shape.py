"""What is remembered of a prompt, and for how long."""

from array import array
from collections.abc import Hashable, Iterable

from msgspec import Struct

from routing.fingerprint import Fingerprint, Part, Piece

SYSTEM, TOOL = Part.SYSTEM, Part.TOOL  # an enum's members are slow to look up
SHAPE_BYTES = 800  # a shape and its keys in a Memory, without the hashes that grow with its prompt


class Shape(Struct, gc=False):
    """A prompt as one hash for each piece: the system text, then the tools, then the messages."""

    tenant: str
    model: str
    seed: int
    system: Piece | None
    digests: "array[int]"
    first_message: int  # an index into `digests`
    opening_size: int  # the bytes before that message
    size: int
    tokens: int
    sender: str  # the API key's name
    continued: bool = False  # whether its conversation's next turn has come
    saving: int = 0  # its conversation's net saving so far, which the ledger keeps here

    @property
    def tools(self) -> "array[int]":
        return self.digests[self.system is not None : self.first_message]

    @property
    def messages(self) -> "array[int]":
        return self.digests[self.first_message :]


def shape_of(prompt: Fingerprint, tenant: str, model: str, tokens: int = 0, sender: str = "") -> Shape:
    pieces = prompt.pieces
    system = pieces[0] if pieces and pieces[0].kind is SYSTEM else None
    first_message, opening_size = (1, system.size) if system else (0, 0)
    while first_message < len(pieces) and pieces[first_message].kind is TOOL:
        opening_size += pieces[first_message].size
        first_message += 1
    digests = array("Q", [each.digest for each in pieces])
    return Shape(
        tenant, model, prompt.seed, system, digests, first_message, opening_size, prompt.size, tokens, sender
    )


class Memory:
    """The latest shape filed under each key, in about `most_bytes`. The older half is dropped at once."""

    def __init__(self, most_bytes: int) -> None:
        self._half = self._room = most_bytes // 2
        self._young: dict[Hashable, Shape] = {}
        self._old: dict[Hashable, Shape] = {}

    def get(self, key: Hashable, tenant: str) -> Shape | None:
        shape = self._young.get(key) or self._old.get(key)
        return shape if shape is not None and shape.tenant == tenant else None

    def file(self, shape: Shape, keys: Iterable[Hashable]) -> None:
        self._room -= SHAPE_BYTES + 8 * len(shape.digests) + (len(shape.system.blocks) if shape.system else 0)
        if self._room < 0:
            self._old, self._young, self._room = self._young, {}, self._half
        young = self._young
        for key in keys:
            young[key] = shape
