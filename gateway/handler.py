"""The life of an inference request."""

import asyncio
import time
from collections.abc import Mapping

from aiohttp import web

from backends.failure import Failure, Kind
from gateway.access.capacity import Seat
from gateway.access.keys import Caller
from gateway.dialects.base import Call
from gateway.forwarding.dispatch import Dispatch
from gateway.http.body import read_call
from gateway.http.reply import Reply
from gateway.ledger.outcome import Outcome
from gateway.state import Gateway
from routing.fingerprint import Fingerprint, fingerprint

SESSION_HEADERS = ("x-claude-code-session-id", "session-id", "x-session-affinity", "x-session-id")
BYTES_PER_TOKEN = 4  # until the engine has counted


async def infer(gw: Gateway, http: web.BaseRequest, reply: Reply, deployment: str | None) -> None:
    outcome, call, reserved = Outcome(reply.id, reply.dialect.name), None, None
    try:
        caller = gw.keys.caller(http.headers)
        outcome.tenant, outcome.key = caller.tenant, caller.name
        with Seat(gw.capacity, caller) as seat:
            call = await read_call(http, seat, reply.dialect, deployment, caller.tenant)
            if call.uses_store:
                await gw.conversations.prepare(call, caller.tenant)
            outcome.model, pool = gw.catalog.find(call.model, caller)
            prompt = outcome.prompt = _fingerprint(call, outcome.model, caller, http.headers)
            if call.compare_with:
                call.comparison = gw.ledger.compare(caller.tenant, call.compare_with, prompt, outcome.model)
            if call.stream:
                outcome.streamed, reply.relay = True, call.relay()
            if caller.requests_per_minute or caller.tokens_per_minute:
                reserved = gw.limits.admit(caller, prompt.size // BYTES_PER_TOKEN, time.monotonic())
            await Dispatch(gw, caller, call, reply, outcome).run(prompt, pool)
    except Failure as failure:
        outcome.error = failure.kind.label
        await reply.fail(failure, in_stream=bool(call and call.fails_in_stream(failure)))
    except (asyncio.CancelledError, ConnectionError):
        # Many clients close as soon as they have the last event.
        outcome.answered = bool(reply.relay and reply.relay.finished)
        outcome.error = None if outcome.answered else "hangup"
        raise
    except Exception:
        outcome.error = Kind.INTERNAL.label
        raise
    finally:
        if call:
            outcome.usage, outcome.reply_id = call.usage, call.reply_id
        if reserved is not None:
            gw.limits.settle(caller, reserved, _tokens_spent(outcome, reserved), time.monotonic())
        outcome.seconds = time.monotonic() - reply.began
        gw.ledger.record(outcome)


def _fingerprint(call: Call, model: str, caller: Caller, headers: Mapping[str, str]) -> Fingerprint:
    cache_key = call.cache_key or next(filter(None, map(headers.get, SESSION_HEADERS)), None)
    return fingerprint(call.pieces, model, caller.tenant, call.cache_salt or "", cache_key)


def _tokens_spent(outcome: Outcome, estimate: int) -> int:
    if outcome.usage:
        return outcome.usage.prompt + outcome.usage.output
    # Hanging up before the usage comes is no way round a limit.
    refused = outcome.error not in (None, "hangup") and outcome.first_token_seconds is None
    return 0 if refused else estimate
