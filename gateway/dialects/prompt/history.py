"""A conversation, from the caller's raw JSON slices to the engine's messages and the router's pieces.

A slice is decoded the first time it is met. After that it is only hashed, and if it is a Chat message that
the engine can take as it is, no text is held for it.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from msgspec import UNSET, DecodeError, Raw, Struct, json
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from backends.failure import Failure
from gateway.dialects.base import Rendering
from gateway.dialects.prompt.arguments import spell
from gateway.dialects.prompt.documents import LONG_BYTES, long_piece
from gateway.dialects.prompt.memo import Memo
from gateway.dialects.prompt.message import NOISE, USER_OPENING, Message, canonical, canonical_content
from gateway.dialects.prompt.tools import Tools
from gateway.dialects.reading import Json, within
from routing.fingerprint import Part, Piece, piece

MEMO_BYTES = 32 * 2**20
TURN_BYTES = 400  # of a remembered turn, apart from its text and block hashes

# Stands for the name of the reasoning field until the engine is known. Valid JSON never has this byte.
_REASONING = b"\x01"


class Plain(Struct, forbid_unknown_fields=True, gc=False):
    """A message that is the same in every dialect."""

    role: Literal["user", "assistant", "system"]
    content: str


class Turn(Struct, gc=False):
    """What one slice comes to."""

    pieces: tuple[Piece, ...]
    opening: Piece | None = None  # a system message's piece when it comes first
    text: bytes | None = None  # its messages, if any, with commas between; None if it goes as it came
    continues: bool = False  # it ends with the assistant's text, which the model could go on with


class Prompt(Struct, gc=False):
    tools: Tools
    turns: list[Turn]
    texts: list[Json]
    pieces: list[Piece]

    def body(self, fields: bytes, rendering: Rendering) -> bytes:
        """The engine's request, given its other fields as a JSON object with at least one."""
        texts = self.texts if rendering.late_system else self._without_late_system()
        if not texts:
            return fields[:-1] + b',"messages":[]}'
        parts: list[Json] = [b","] * (2 * len(texts) + 1)
        parts[1::2] = texts
        parts[0] = fields[:-1] + b',"messages":['
        parts[-1] = b'],"tools":%b}' % self.tools.text if self.tools.text else b"]}"
        return b"".join(parts).replace(_REASONING, rendering.reasoning_field.encode())

    def _without_late_system(self) -> list[Json]:
        """Such a message keeps its place, and so the cache, by becoming the user's."""
        sent = [turn for turn in self.turns if turn.pieces]
        texts = self.texts.copy()
        for at in range(1, len(texts)):
            if sent[at].opening:
                texts[at] = json.encode({**json.decode(texts[at], type=dict[str, Raw]), "role": "user"})
        return texts


class Translation(Struct, gc=False):
    """A dialect's reading of one slice."""

    messages: list[Message]
    fields: dict[str, Any] | None = None  # of a Chat message: it keeps those that the gateway does not know
    altered: bool = False  # whether those differ from the slice


_memo: Memo[Turn] = Memo(MEMO_BYTES)
_decode_plain = json.Decoder(Plain).decode


class HistoryReader:
    def __init__(self, dialect: str, translate: Callable[[Json], Translation]) -> None:
        self._seed = xxh3_64_intdigest(dialect.encode())
        self._translate = translate

    def read(self, slices: Sequence[Json], tools: Tools, seed: int, place: Callable[[int], str]) -> Prompt:
        """`place` names a slice for an error message."""
        _memo.tick()
        seed ^= self._seed ^ tools.digest  # the tools decide how past calls are spelt
        recall, last = _memo.young.get, len(slices) - 1
        turns: list[Turn] = []
        texts: list[Json] = []
        pieces: list[Piece] = []
        try:
            for raw in slices:
                turn = recall(xxh3_128_digest(raw, seed)) or self._learn(raw, tools, seed, len(turns) < last)
                if turn.text is None:
                    texts.append(raw)
                elif turn.text:
                    texts.append(turn.text)
                turns.append(turn)
                pieces += turn.pieces
        except Failure as failure:
            raise within(place(len(turns)), failure) from None

        openings = []
        for turn in turns:
            if turn.opening:
                openings.append(turn.opening)
            elif turn.pieces:
                break
        system = [_joined(openings, texts, seed)] if len(openings) > 1 else openings
        pieces[: len(openings)] = [*system, *tools.pieces]
        return Prompt(tools, turns, texts, pieces)

    def _learn(self, raw: Json, tools: Tools, seed: int, keep: bool) -> Turn:
        """A prompt's last slice is not kept: many are never seen again."""
        if not keep:
            return self._turn(raw, tools, seed)
        key = xxh3_128_digest(raw, seed)
        turn = _memo.take_old(key) or self._turn(raw, tools, seed)
        _memo.put(key, turn, TURN_BYTES + len(raw) // 32 + len(turn.text or b""))
        return turn

    def _turn(self, raw: Json, tools: Tools, seed: int) -> Turn:
        if len(raw) > LONG_BYTES and (long := long_piece(bytes(raw), seed)):
            return Turn((long,))
        try:
            plain = _decode_plain(raw)
        except DecodeError:
            plain = None
        if plain and plain.role == "user":
            return Turn((piece(Part.MESSAGE, USER_OPENING + plain.content.encode()),))
        if plain and plain.content and not plain.content.startswith(NOISE):
            return _turn_of([Message(plain.role, plain.content)], [[]])
        return _translated(self._translate(raw), tools)


def _translated(translation: Translation, tools: Tools) -> Turn:
    messages, fields, altered = translation.messages, translation.fields, translation.altered
    calls: list[list[bytes]] = []
    for message in messages:
        calls.append([])
        for at, call in enumerate(message.tool_calls or ()):
            if call.function is None:
                calls[-1].append(json.encode(call.custom or None))
                continue
            spelt, value = spell(call.function.arguments, tools.schemas.get(call.function.name))
            calls[-1] += call.function.name.encode(), value
            if fields is not None and spelt != call.function.arguments:
                fields["tool_calls"][at]["function"]["arguments"], altered = spelt, True
            call.function.arguments = spelt
    turn = _turn_of(messages, calls)
    if fields is None or altered or messages[0].reasoning:
        turn.text = b",".join([_encode(message, fields) for message in messages])
    return turn


def _encode(message: Message, fields: dict[str, Any] | None) -> bytes:
    reasoning, message.reasoning = message.reasoning, UNSET
    text = json.encode(message if fields is None else fields)
    return b'%b,"%b":%b}' % (text[:-1], _REASONING, json.encode(reasoning)) if reasoning else text


def _turn_of(messages: list[Message], calls: list[list[bytes]]) -> Turn:
    turn = Turn(())
    for message, its_calls in zip(messages, calls, strict=True):
        content = canonical_content(message.content)
        turn.pieces += (piece(Part.MESSAGE, canonical(message, content, its_calls)),)
        turn.continues = message.role == "assistant" and bool(content) and not its_calls
        if message.instructs:
            turn.opening = piece(Part.SYSTEM, content)
    return turn


def _joined(openings: list[Piece], texts: list[Json], seed: int) -> Piece:
    """System messages that stand together at the start are one system text."""
    key = xxh3_128_digest(repr([each.digest for each in openings]).encode(), seed)
    turn = _memo.young.get(key)
    if turn is None:
        contents = [json.decode(text, type=Message).content for text in texts[: len(openings)]]
        turn = Turn((piece(Part.SYSTEM, b"\n".join(map(canonical_content, contents))),))
        _memo.put(key, turn, TURN_BYTES + turn.pieces[0].size // 32)
    return turn.pieces[0]
