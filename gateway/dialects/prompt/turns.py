"""What one of a caller's raw slices comes to: the engine's text for it, and the router's pieces."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import UNSET, DecodeError, Struct, json

from gateway.dialects.prompt.arguments import spell
from gateway.dialects.prompt.documents import long_piece
from gateway.dialects.prompt.message import (
    ASSISTANT_OPENING,
    NOISE,
    USER_OPENING,
    Message,
    canonical,
    canonical_content,
)
from gateway.dialects.prompt.tools import Tools
from gateway.dialects.reading import Json
from routing.fingerprint import Part, Piece, piece

# Stands for the name of the reasoning field until the engine is known. Valid JSON never has this byte.
REASONING = b"\x01"


class Turn(Struct, gc=False):
    pieces: tuple[Piece, ...]
    opening: Piece | None = None  # a system message's piece when it comes first
    text: bytes | None = None  # its messages, if any, with commas between; None if it goes as it came
    continues: bool = False  # it ends with the assistant's text, which the model could go on with


class Translation(Struct, gc=False):
    """A dialect's reading of one slice."""

    messages: list[Message]
    fields: dict[str, Any] | None = None  # of a Chat message: it keeps those that the gateway does not know
    altered: bool = False  # whether those differ from the slice


Translate = Callable[[Json], Translation]


class Plain(Struct, forbid_unknown_fields=True, gc=False):
    """A message that is the same in every dialect."""

    role: Literal["user", "assistant", "system"]
    content: str


_decode_plain = json.Decoder(Plain).decode
_MESSAGE = Part.MESSAGE


def turn_of(raw: Json, translate: Translate, tools: Tools, seed: int) -> Turn:
    if long := long_piece(raw, seed):
        return Turn((long,))
    try:
        plain = _decode_plain(raw)
    except DecodeError:
        plain = None
    if plain and plain.role == "user":
        return Turn((piece(_MESSAGE, USER_OPENING + plain.content.encode()),))
    if plain and plain.role == "assistant" and plain.content:
        return Turn((piece(_MESSAGE, ASSISTANT_OPENING + plain.content.encode()),), continues=True)
    if plain and plain.content and not plain.content.startswith(NOISE):
        return _hashed([Message(plain.role, plain.content)], [[]])
    return _translated(translate(raw), tools)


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
    turn = _hashed(messages, calls)
    if fields is None or altered or messages[0].reasoning:
        turn.text = b",".join([_encode(message, fields) for message in messages])
    return turn


def _encode(message: Message, fields: dict[str, Any] | None) -> bytes:
    reasoning, message.reasoning = message.reasoning, UNSET
    text = json.encode(message if fields is None else fields)
    return b'%b,"%b":%b}' % (text[:-1], REASONING, json.encode(reasoning)) if reasoning else text


def _hashed(messages: list[Message], calls: list[list[bytes]]) -> Turn:
    turn = Turn(())
    for message, its_calls in zip(messages, calls, strict=True):
        content = canonical_content(message.content)
        turn.pieces += (piece(_MESSAGE, canonical(message, content, its_calls)),)
        turn.continues = message.role == "assistant" and bool(content) and not its_calls
        if message.instructs:
            turn.opening = piece(Part.SYSTEM, content)
    return turn
