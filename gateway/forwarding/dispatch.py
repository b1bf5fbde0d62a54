"""Takes a call to one backend after another, until one answers it or trying on is pointless."""

import logging
import time

from backends.backend import Backend, Target
from backends.client import StaleConnection
from backends.failure import Failure, Kind
from backends.fleet import Pool
from gateway.access.keys import Caller
from gateway.access.salt import engine_salt
from gateway.dialects.base import Call, Rendering
from gateway.forwarding.attempt import Attempt, StreamAttempt
from gateway.forwarding.cures import cure
from gateway.http.reply import Reply
from gateway.ledger.outcome import Outcome
from gateway.state import Gateway
from routing.fingerprint import Fingerprint
from routing.ticket import Ticket

log = logging.getLogger("warmgate.request")

MAX_TRIES = 3  # that reach an engine; a request that crashes engines goes no further


class Dispatch:
    __slots__ = ("_call", "_caller", "_gw", "_outcome", "_reply", "_started", "_ticket")

    _ticket: Ticket

    def __init__(self, gw: Gateway, caller: Caller, call: Call, reply: Reply, outcome: Outcome) -> None:
        self._gw, self._caller, self._call, self._reply, self._outcome = gw, caller, call, reply, outcome
        self._started = False

    async def run(self, prompt: Fingerprint, pool: Pool) -> None:
        fleet, budget = self._gw.fleet, self._caller.retries
        failed: dict[Backend, Failure] = {}
        while True:
            backend, failure = await self._try(prompt, pool)
            if failure is None:
                break
            if failed and failure.kind is not Kind.UNREACHABLE:
                budget.spend()
            failed[backend] = failure
            self._note(backend, failure)
            everyone = fleet.pool(self._outcome.model, self._caller.tenant).backends
            pool = fleet.pool_of([each for each in everyone if each not in failed])
            if not (pool.up and self._worth_retrying(failure, failed)):
                raise _last_word(failure, self._call.path)
            self._outcome.retries += 1
            if self._reply.relay:
                self._reply.relay.restart()
        backend.strikes, backend.progress_at = 0, time.monotonic()
        budget.earn()
        for backend, failure in failed.items():
            if failure.kind.status >= 500:
                fleet.strike(backend, proven=True)

    def _worth_retrying(self, failure: Failure, failed: dict[Backend, Failure]) -> bool:
        if self._started or self._gw.aborting:
            return False
        if failure.kind is Kind.UNREACHABLE:
            return True  # it cost no engine anything
        tries = sum(each.kind is not Kind.UNREACHABLE for each in failed.values())
        # A model that one backend has just unloaded may still be on another.
        retryable = failure.retryable or failure.kind is Kind.MODEL_NOT_FOUND
        return retryable and tries < MAX_TRIES and self._caller.retries.allows

    def _note(self, backend: Backend, failure: Failure) -> None:
        if not failure.retryable or self._gw.aborting:
            return
        fields = {"request_id": self._reply.id, "backend": backend.name, "kind": failure.kind.label}
        status = {"status": failure.engine_status} if failure.engine_status else {}
        log.warning("attempt failed", extra={"fields": fields | status})
        if failure.kind is Kind.UNREACHABLE:
            backend.set_health("down", failure.message)
        elif self._started:
            self._gw.fleet.strike(backend, proven=False)

    async def _try(self, prompt: Fingerprint, pool: Pool) -> tuple[Backend, Failure | None]:
        """Holds a ticket, which counts as load, for exactly as long as one backend has the call."""
        gw, call, outcome = self._gw, self._call, self._outcome
        ticket = gw.scheduler.route(prompt, pool.targets, self._caller.priority, call.stream)
        outcome.ticket = self._ticket = ticket
        try:
            if ticket.held:
                await self._wait(ticket)
            target = gw.fleet.targets.get(ticket.target)
            if target is None:
                raise Failure(Kind.UNAVAILABLE, "The backend left the fleet while the request waited.")
            backend = target.backend
            outcome.backend = backend.name
            self._reply.routed(backend.name, ticket.reason)
            backend.in_flight += 1
            try:
                await self._send(target)
                outcome.answered = True
            except Failure as failure:
                return backend, failure
            finally:
                backend.in_flight -= 1
            return backend, None
        finally:
            gw.scheduler.finish(ticket, call.usage, call.called_tool, outcome.answered or self._started)

    async def _wait(self, ticket: Ticket) -> None:
        began = time.monotonic()
        try:
            await self._gw.scheduler.admitted(ticket)
        finally:
            self._outcome.queue_seconds += time.monotonic() - began

    async def _send(self, target: Target) -> None:
        """Sends to the same backend again, once for each failure that has a cure."""
        call, reply, backend, attempts = self._call, self._reply, target.backend, self._gw.watchdog.attempts
        rendering, fresh = self._rendering(target), False
        while True:
            if reply.relay:
                attempt: Attempt = StreamAttempt(backend, call, reply, reply.relay, self._first_token)
            else:
                attempt = Attempt(backend, call, reply)
            attempts.add(attempt)
            try:
                await attempt.run(call.body(rendering), (*reply.trace, *target.pin.headers), fresh)
                break
            except Failure as error:
                failure = error
            finally:
                attempts.remove(attempt)
            if isinstance(failure, StaleConnection) and not fresh:
                fresh = True
            elif not self._started and (cured := await cure(failure, call, rendering, backend)):
                rendering = cured
            else:
                raise failure
            if reply.relay:
                reply.relay.restart()
        if not rendering.late_system:
            backend.system_first.add(rendering.model)

    def _rendering(self, target: Target) -> Rendering:
        backend, model, salt = target.backend, self._outcome.model, self._call.cache_salt
        if backend.kind.isolates and self._gw.settings.tenants:
            salt = engine_salt(self._caller.tenant, salt)
        late_system = model not in backend.system_first
        return Rendering(model, backend.kind.reasoning_field, salt, None, target.pin.fields, late_system)

    def _first_token(self) -> None:
        self._started = True
        self._outcome.first_token_seconds = time.monotonic() - self._reply.began
        self._gw.scheduler.first_token(self._ticket)


def _last_word(failure: Failure, path: str) -> Failure:
    """What the last backend's failure means to the caller, once no other is left."""
    if failure.kind is Kind.UNREACHABLE:
        return Failure(Kind.UNAVAILABLE, f"No backend is available. {failure.message}")
    if failure.kind is Kind.BACKEND_ERROR and failure.engine_status in (404, 405):
        return Failure(Kind.NOT_FOUND, f"This model's engine does not serve {path}.")
    return failure
