"""The asyncio face of the router: it reads the clock, wakes held requests and shares the news."""

import asyncio
from time import monotonic
from typing import cast

from backends.wire.usage import Usage
from gateway.shared.link import Link
from gateway.shared.placements import SharedPlacements
from routing.fingerprint import Fingerprint
from routing.flight import Flight
from routing.gauges import Gauges
from routing.router import Policy, Router
from routing.ticket import Ticket


class Scheduler:
    def __init__(self, policy: Policy, spill_rpm: int, index_blocks: int, link: Link | None) -> None:
        self.router = Router(policy, spill_rpm, index_blocks)
        self._flights: set[Flight] = set()
        self._admissions: dict[Ticket, asyncio.Future[None]] = {}
        self._timer: asyncio.Handle | None = None  # set for as long as any request is held
        self._due = False
        self._shared = link and SharedPlacements(link, self.router, self._flights, self._look_soon)

    @property
    def held(self) -> int:
        return len(self.router.waiting.flights)

    def configure(self, spill_rpm: int) -> None:
        self.router.rules.spill_rpm = spill_rpm

    def update(self, target: str, *, up: bool, weight: float) -> None:
        self.router.fleet.update(target, up, weight)

    def restarted(self, target: str) -> None:
        self.router.restarted(target, monotonic())

    def remove(self, target: str) -> None:
        self.router.fleet.remove(target)

    def observe(self, target: str, gauges: Gauges) -> None:
        self.router.fleet.target(target).cache.report(gauges.cache_tokens, gauges.block_tokens)

    def route(self, prompt: Fingerprint, pool: tuple[str, ...], priority: int, streamed: bool) -> Ticket:
        """The ticket counts as load until `finish`. If it is `held`, its target stands once `admitted`."""
        flight = self.router.route(prompt, pool, priority, streamed, monotonic())
        if flight.held and not self._timer:
            self._look_later()
        if self._shared:
            self._flights.add(flight)
            self._shared.wake.set()
        return flight

    async def admitted(self, ticket: Ticket) -> None:
        if ticket.held:
            admission = self._admissions[ticket] = asyncio.get_running_loop().create_future()
            try:
                await admission
            finally:
                del self._admissions[ticket]

    def first_token(self, ticket: Ticket) -> None:
        self.router.first_token(cast(Flight, ticket), monotonic())
        if self._timer:
            self._look_soon()
        if self._shared:
            self._shared.wake.set()

    def finish(self, ticket: Ticket, usage: Usage | None, called_tool: bool, served: bool) -> None:
        flight = cast(Flight, ticket)
        if self._timer and not flight.first_token_at:
            self._look_soon()
        self.router.finish(flight, usage, served, monotonic(), called_tool)
        if self._shared:
            self._flights.discard(flight)
            self._shared.wake.set()

    def in_flight(self, target: str) -> int:
        """Across gateways."""
        known = self.router.fleet.targets.get(target)
        return known.running if known else 0

    async def start(self) -> None:
        if self._shared:
            await self._shared.start()

    async def run(self) -> None:
        if self._shared:
            await self._shared.run()

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._shared:
            await self._shared.close()

    def _look_soon(self) -> None:
        """After this turn of the loop, so that a batch of first tokens is all passed on and counted."""
        if self._timer and not self._due:
            self._timer.cancel()
            self._timer, self._due = asyncio.get_running_loop().call_soon(self._release), True

    def _look_later(self) -> None:
        pause = self.router.waiting.pause(monotonic())
        self._timer = asyncio.get_running_loop().call_later(pause, self._release)

    def _release(self) -> None:
        self._timer, self._due = None, False
        try:
            for flight in self.router.release(monotonic()):
                if (admission := self._admissions.get(flight)) and not admission.done():
                    admission.set_result(None)
        finally:
            if self.held:
                self._look_later()
        if self._shared:
            self._shared.wake.set()
