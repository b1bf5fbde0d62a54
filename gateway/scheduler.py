"""The asyncio face of the router."""

import asyncio

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from backends.wire.usage import Usage
from gateway.shared.link import Link
from routing.fingerprint import Fingerprint
from routing.gauges import Gauges
from routing.ticket import Reason, Ticket


class TargetView(Struct):
    in_flight: int  # across gateways
    cache_tokens: int | None
    block_tokens: int | None
    bytes_per_token: float
    prefill_tokens_per_second: float | None


class Scheduler:
    def __init__(self, policy: str, spill_rpm: int, index_blocks: int, link: Link | None) -> None:
        self.held = 0
        self._policy = policy
        self._turn = 0
        self._up: dict[str, bool] = {}

    def configure(self, spill_rpm: int) -> None: ...

    def update(self, target: str, *, up: bool, weight: float) -> None:
        self._up[target] = up

    def restarted(self, target: str) -> None: ...

    def remove(self, target: str) -> None:
        self._up.pop(target, None)

    def observe(self, target: str, gauges: Gauges) -> None: ...

    def route(
        self,
        prompt: Fingerprint,
        pool: tuple[str, ...],
        priority: int,
        streamed: bool,
        max_tokens: int | None,
    ) -> Ticket:
        up = [name for name in pool if self._up.get(name)]
        if self._policy == "round-robin":
            self._turn += 1
            return Ticket(up[self._turn % len(up)], Reason.ROUND_ROBIN)
        return Ticket(max(up, key=lambda name: xxh3_64_intdigest(name.encode(), prompt.key)), Reason.HOME)

    async def admitted(self, ticket: Ticket) -> None: ...

    def first_token(self, ticket: Ticket) -> None: ...

    def finish(self, ticket: Ticket, usage: Usage | None, called_tool: bool, served: bool) -> None: ...

    def describe(self, target: str) -> TargetView:
        return TargetView(0, None, None, 4.0, None)

    async def start(self) -> None: ...

    async def run(self) -> None:
        await asyncio.Event().wait()

    async def close(self) -> None: ...
