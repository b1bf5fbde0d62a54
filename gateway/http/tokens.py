"""Token counts, from the engine's own tokenizer."""

import random
from collections.abc import Callable

import msgspec
from aiohttp import web
from msgspec import Raw
from msgspec.structs import replace

from backends.backend import Backend
from backends.failure import Failure, Kind
from backends.kinds.base import Tokens
from gateway.access.capacity import Seat
from gateway.access.keys import Caller
from gateway.dialects import messages, responses
from gateway.dialects.base import Rendering
from gateway.http.body import read_body, read_call
from gateway.http.reply import Reply
from gateway.state import Gateway

MAX_TRIES = 3

Request = dict[str, Raw]
_decode = msgspec.json.Decoder(Request).decode


async def count(gw: Gateway, http: web.BaseRequest, reply: Reply, _: str | None) -> None:
    caller = gw.keys.caller(http.headers)
    with Seat(gw.capacity, caller) as seat:
        call = await read_call(http, seat, reply.dialect, None, caller.tenant)
        if call.uses_store:
            await gw.conversations.prepare(call, caller.tenant)

        def render(model: str, backend: Backend) -> Request:
            late_system = model not in backend.system_first
            return _decode(call.body(Rendering(model, backend.kind.reasoning_field, late_system=late_system)))

        tokens = await _tokenize(gw, caller, call.model, render, reply)
    dialect = messages if reply.dialect is messages.COUNT else responses
    reply.send(dialect.count_reply(tokens.count))


async def tokenize(gw: Gateway, http: web.BaseRequest, reply: Reply, _: str | None) -> None:
    caller = gw.keys.caller(http.headers)
    with Seat(gw.capacity, caller) as seat:
        name, request = _read(await read_body(http, seat))

        def render(model: str, _: Backend) -> Request:
            return request | {"model": Raw(msgspec.json.encode(model))}

        reply.send(msgspec.json.encode(await _tokenize(gw, caller, name, render, reply)))


def _read(body: bytes) -> tuple[str, Request]:
    try:
        request = _decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise Failure(Kind.INVALID_REQUEST, "The body must be a JSON object.") from None
    if "prompt" not in request and "messages" not in request:
        raise Failure(Kind.INVALID_REQUEST, "Give `prompt` or `messages`.", param="prompt")
    try:
        return msgspec.json.decode(request.get("model", b"null"), type=str), request
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise Failure(Kind.INVALID_REQUEST, "`model` must be a string.", param="model") from None


async def _tokenize(
    gw: Gateway, caller: Caller, name: str, render: Callable[[str, Backend], Request], reply: Reply
) -> Tokens:
    model, pool = gw.catalog.find(name, caller)
    untried = [backend for backend in pool.backends if backend.up]
    untried = random.sample(untried, min(len(untried), MAX_TRIES))
    while True:
        backend = untried.pop()
        reply.headers["x-warmgate-backend"] = backend.name
        try:
            tokens = await backend.kind.tokenize(backend.endpoint, render(model, backend))
        except Failure as failure:
            if not (untried and (failure.retryable or failure.kind is Kind.UNSUPPORTED)):
                raise
        else:
            return replace(tokens, max_model_len=tokens.max_model_len or backend.models.get(model))
