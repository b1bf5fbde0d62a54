"""A Chat stream, passed on as it came but for usage, and for what would confuse an SDK's accumulator."""

import re
from typing import Any

from msgspec import json

from backends.failure import Failure
from backends.wire.chunks import CallNumbers, Choice, Fragment, read_chunk
from backends.wire.usage import usage_of
from gateway.dialects.base import Call
from gateway.dialects.chat.usage import objects, standard
from gateway.dialects.errors import openai_fields
from gateway.dialects.relaying import EventRelay

MAX_EARLY_CHUNKS = 256  # held back before the first token

# What makes a chunk worth parsing. Text cannot hide these, and can only cause a needless parse.
_notable = re.compile(rb'"(?:finish_reason|usage|timings|error|message|role|tool_calls)"(?!: ?null)').search


class Track:
    """What the caller has been told of one choice."""

    def __init__(self) -> None:
        self.finished = False
        self.has_role = False
        self.numbers = CallNumbers()
        self.identified: set[int] = set()
        self.names: dict[int, str] = {}

    def tidy(self, fragment: Fragment) -> tuple[int, bool, bool]:
        """Its call's number, and whether it repeats the id and the name, which SDKs would concatenate."""
        number = self.numbers.of(fragment)
        id_again = bool(fragment.id) and number in self.identified
        if fragment.id:
            self.identified.add(number)
        name = fragment.function.name if fragment.function else None
        name_again = bool(name) and self.names.get(number) == name
        if name and not name_again:
            self.names[number] = self.names.get(number, "") + name
        return number, id_again, name_again


class ChatRelay(EventRelay):
    def __init__(self, call: Call, usage_chunk: bool, running_usage: bool) -> None:
        self._call = call
        self._usage_chunk = usage_chunk  # else usage rides on the last finish chunk
        self._running_usage = running_usage
        super().__init__()

    def restart(self) -> None:
        super().restart()
        self._call.usage, self._call.called_tool = None, False
        self._early: list[bytes] | None = []  # None from the first token on
        self._tracks: dict[int, Track] = {}
        self._held: bytes | None = None  # a finish chunk, waiting for the usage
        self._counted: dict[str, Any] = {}  # the last chunk with usage
        self._passing = False  # whether nothing is held back

    def feed(self, data: bytes) -> bytes:
        if self._passing and _whole_chunks(data) and not _notable(data):
            return data
        self._passing = False
        out = self._run(data)
        holding = self._early is not None or self._held or not self._sse.idle
        self._passing = not (holding or self.failure or self.finished)
        return out

    def ping(self) -> bytes:
        return b": ping\n\n"

    def fail(self, failure: Failure) -> bytes:
        self.finished = True
        if self._held:
            self._send(self._held)
        self._out.append(b"data: %b\n\n" % json.encode({"error": openai_fields(failure)}))
        return self._flush()

    def _take(self, event: bytes) -> None:
        one_line = event[:1] == b"{" and b"\n" not in event
        if one_line and self._early is None and not self._held and not _notable(event):
            self._send(event)
            return
        chunk = read_chunk(event)
        fields = None
        if chunk.usage is not None or chunk.timings is not None:
            self._call.usage = usage_of(chunk, self._call.usage)
            fields = objects(event)
            if chunk.usage is not None or not self._counted:
                self._counted = fields.copy()
            if not chunk.choices:
                return
            if not self._running_usage:
                fields.pop("usage", None)

        speaks = finishes = False
        for at, choice in enumerate(chunk.choices or ()):
            track = self._tracks.get(choice.index or 0) or self._tracks.setdefault(choice.index or 0, Track())
            if choice.finish_reason:
                finishes = track.finished = True
            speaks = speaks or _speaks(choice)
            fields = self._tidy(event, fields, at, choice, track)
        event = event.replace(b"\n", b" ") if fields is None else json.encode(fields)

        if self._early is not None:
            if not (speaks or finishes) and len(self._early) < MAX_EARLY_CHUNKS:
                self._early.append(event)
                return
            for early in self._early:
                self._send(early)
            self._early = None
        if self._held and (speaks or finishes):
            self._send(self._held)
            self._held = None
        if finishes and not self._usage_chunk:
            self._held = event
        elif not self._held:
            self._send(event)

    def _tidy(self, event: bytes, fields: Any, at: int, choice: Choice, track: Track) -> Any:
        """The chunk's fields if they have been altered, now or before; otherwise None."""
        if choice.delta is None:
            return fields
        if choice.delta.role:
            if track.has_role:
                fields = fields or objects(event)
                del fields["choices"][at]["delta"]["role"]
            track.has_role = True
        for place, fragment in enumerate(choice.delta.tool_calls or ()):
            self._call.called_tool = True
            number, id_again, name_again = track.tidy(fragment)
            if number != fragment.index or id_again or name_again:
                fields = fields or objects(event)
                call = fields["choices"][at]["delta"]["tool_calls"][place]
                call["index"] = number
                if id_again:
                    del call["id"]
                if name_again:
                    del call["function"]["name"]
        return fields

    def _complete(self) -> bool:
        return bool(self._tracks) and all(track.finished for track in self._tracks.values())

    def _finish(self) -> None:
        if self._call.usage is not None:
            usage = standard(self._counted.get("usage"), self._call.usage)
            last = objects(self._held) if self._held else {**self._counted, "choices": []}
            self._held = json.encode({**self._counted, **last, "usage": usage})
        if self._held:
            self._send(self._held)
        self._send(b"[DONE]")

    def _send(self, event: bytes) -> None:
        self._out.append(b"data: %b\n\n" % event)


def _whole_chunks(read: bytes) -> bool:
    """Whether a read is just events of one line each, as the caller would be sent them."""
    if read[:7] != b"data: {" or read[-3:] != b"}\n\n":
        return False
    return read.find(b"\n") == len(read) - 2 or read.count(b"\n") == 2 + 2 * read.count(b"}\n\ndata: {")


def _speaks(choice: Choice) -> bool:
    delta = choice.delta
    return bool(choice.text or (delta and (delta.text or delta.thought or delta.tool_calls)))
