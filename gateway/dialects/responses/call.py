"""A Responses request."""

from collections.abc import Mapping
from operator import attrgetter

from msgspec import json

from backends.failure import Failure, Kind
from backends.wire.chunks import Choice
from gateway.dialects.answer import Block
from gateway.dialects.base import Relay
from gateway.dialects.prompt.history import HistoryReader
from gateway.dialects.prompt.memo import seed_of
from gateway.dialects.prompt.resuming import read_resuming
from gateway.dialects.prompt.tools import ToolReader
from gateway.dialects.reading import MAX_MESSAGES, Json, check_count, invalid, load, read, refuse
from gateway.dialects.responses.grouping import (
    REFERENCE,
    TOOLS,
    UNREADABLE,
    Head,
    decode_head,
    sides_of,
    slices_of,
)
from gateway.dialects.responses.items import read_item, translate
from gateway.dialects.responses.reply import Draft
from gateway.dialects.responses.request import Request, output_fields, tool_fields
from gateway.dialects.responses.stream import ResponsesRelay
from gateway.dialects.responses.tools import EMPTY, translate_tools
from gateway.dialects.translated import NULL, Translated

_decode = json.Decoder(Request).decode
_input = attrgetter("input")
_toolbox = ToolReader(translate_tools)
_history = HistoryReader("responses", translate)


class ResponsesCall(Translated):
    """One that names stored responses or items has no prompt until it is given them by `resume`."""

    stores = True  # unless the caller says otherwise

    def __init__(self, body: bytes, model: str | None, tenant: str = "") -> None:
        self._seed = seed_of(tenant)
        self._request = request = read_resuming(_decode, body, _input, self._seed)
        if not (model := model or request.model):
            raise invalid("model", "field required")
        if request.background or request.conversation or request.prompt or request.moderation:
            unknown = ("background", "conversation", "prompt", "moderation")
            raise refuse(
                next(name for name in unknown if getattr(request, name)), "this feature of OpenAI's servers"
            )
        cache = request.prompt_cache_options
        super().__init__(model, request, 0 if cache and cache.prewarm else request.max_output_tokens)
        self.fields.update(output_fields(request))
        self.draft = Draft(request, model, store=self.stores and request.store is not False)
        self.reply_id = self.draft.response.id
        self.compare_with = cache.comparison_response_id if cache else None
        self.previous_id = request.previous_response_id or None

        self.items: list[Json]  # this request's own
        if isinstance(request.input, str):
            self.items = [json.encode({"role": "user", "content": request.input})]
        else:
            self.items = [*request.input] if request.input else []
        if self.items:
            check_count(self.items, "input")
        self._sides = sides_of(self.items, self._seed)
        self.references = self._references() if REFERENCE in self._sides else {}
        if UNREADABLE in self._sides:
            self._blame()
        self.uses_store = self.draft.response.store
        if self.previous_id or self.references:
            self.uses_store = True
        else:
            self._read_prompt([])

    def resume(self, earlier: list[Json], referenced: Mapping[int, Json]) -> None:
        """`referenced` has an item for each place in `references`."""
        if referenced:
            self.items = [referenced.get(at, raw) for at, raw in enumerate(self.items)]
            self._sides = sides_of(self.items, self._seed)
        if len(earlier) + len(self.items) > MAX_MESSAGES:
            raise invalid("previous_response_id", f"the conversation has more than {MAX_MESSAGES:,} items")
        self._read_prompt(earlier)

    def write(self, blocks: list[Block], ending: Choice) -> bytes:
        for block in blocks:
            self.draft.add(block, cut_short=block is blocks[-1] and self.draft.cuts_short(ending))
        return self.draft.finish(self, ending)

    def relay(self) -> Relay:
        return ResponsesRelay(self, self.draft)

    def fails_in_stream(self, failure: Failure) -> bool:
        # Codex shortens its history on this code only if it comes in `response.failed`.
        return self.stream and failure.kind is Kind.CONTEXT_OVERFLOW

    def _read_prompt(self, earlier: list[Json]) -> None:
        request, items, sides = self._request, self.items, self._sides
        if earlier:
            items, sides = earlier + items, sides_of(earlier, self._seed) + sides
        toolbox = EMPTY
        if TOOLS in sides or request.tools != NULL:
            added = [raw for raw, side in zip(items, sides, strict=True) if side == TOOLS]
            toolbox = _toolbox(b"[%b]" % b",".join([request.tools, *added]), self._seed)
        self.draft.use(toolbox)
        if toolbox is not EMPTY or request.tool_choice:
            self.fields.update(tool_fields(request, toolbox))

        slices = slices_of(items, sides)
        if request.instructions != NULL:
            if memoryview(request.instructions)[0] != ord('"'):
                raise invalid("instructions", "expected str")
            slices.insert(0, b'{"role":"system","content":%b}' % request.instructions)
        try:
            self.prompt = _history.read(slices, toolbox.tools, self._seed, lambda _: "input")
        except Failure:
            self._blame()
            raise
        if not self.prompt.texts:
            raise invalid("input", "must hold at least one message")
        self.pieces = self.prompt.pieces

    def _references(self) -> dict[int, str]:
        places = [at for at, side in enumerate(self._sides) if side == REFERENCE]
        return {at: decode_head(self.items[at]).id or "" for at in places}

    def _blame(self) -> None:
        """Items are translated in groups, so find the one at fault."""
        load(self._request.instructions, "instructions")
        for at, (raw, side) in enumerate(zip(self.items, self._sides, strict=True)):
            if side == UNREADABLE:
                read(raw, Head, f"input[{at}]")
            if side not in (TOOLS, REFERENCE):
                read_item(load(raw, f"input[{at}]"), f"input[{at}]")


class CountCall(ResponsesCall):
    stores = False
