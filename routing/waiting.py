"""Requests that wait in the gateway, where they can still be reordered and redirected.

An engine computes prompts in the order that they come, so whatever is sent to a busy one can no longer be
passed by a shorter or a more urgent request, nor go to another engine that is free sooner.
"""

from bisect import bisect_left, insort

from msgspec import Struct

from routing.flight import Flight
from routing.model.speed import Speed
from routing.model.target import Target
from routing.pool import Pool

LONGEST_WAIT_SECONDS = 30.0
AGEING = 20.0  # shorter requests may pass one for this many times its own prefill
ALLOWANCE_STEPS = 4.0  # this much prefill may queue at an engine, which keeps its batches full
LEAST_ALLOWANCE_SECONDS = 0.02  # holding a request for less would cost more than it gains
PATIENCE = 3.0  # times its forecast, after which a prefill is no longer waited for
RESERVE = 50.0  # a higher priority counts as active for this many times a lower one's prefill
LOOK_AHEAD = 256  # held requests that a decision takes into account


def allowance(speed: Speed) -> float:
    return max(ALLOWANCE_STEPS * speed.step, LEAST_ALLOWANCE_SECONDS)


class Plan(Struct):
    """The held requests that each target is to get, as one of them sees them."""

    ahead: dict[Target, float] = {}  # the seconds of those that go before it
    behind: dict[tuple[Target, int], int] = {}  # the number of those that go after, by priority

    def put_ahead(self, flight: Flight) -> None:
        if flight.on:
            self.ahead[flight.on] = self.ahead.get(flight.on, 0) + flight.seconds

    def put_behind(self, flight: Flight, count: int = 1) -> None:
        if flight.on:
            line = flight.on, flight.priority
            self.behind[line] = self.behind.get(line, 0) + count


def _order(flight: Flight) -> tuple[int, float, int]:
    return -flight.priority, flight.rank, flight.number


class Waiting:
    """Higher priority first; then shortest first, with ageing."""

    def __init__(self, speed: Speed) -> None:
        self.flights: list[Flight] = []
        self.priorities: dict[int, float] = {}  # when each was last seen
        self._speed = speed
        self._by_age: dict[Flight, None] = {}

    def plan_for(self, arrival: Flight, seconds: float) -> Plan:
        """Rank a new arrival, which needs at least so many seconds of prefill."""
        arrival.rank = arrival.arrived_at + AGEING * seconds
        plan, place = Plan(), bisect_left(self.flights, _order(arrival), key=_order)
        for flight in self.flights[: min(place, LOOK_AHEAD)]:
            plan.put_ahead(flight)
        for flight in self.flights[place:LOOK_AHEAD]:
            plan.put_behind(flight)
        return plan

    def add(self, flight: Flight) -> None:
        flight.held = True
        insort(self.flights, flight, key=_order)
        self._by_age[flight] = None

    def remove(self, flight: Flight) -> None:
        flight.held = False
        del self.flights[bisect_left(self.flights, _order(flight), key=_order)], self._by_age[flight]

    def overdue(self, now: float) -> Flight | None:
        oldest = next(iter(self._by_age), None)
        return oldest if oldest and now - oldest.arrived_at >= LONGEST_WAIT_SECONDS else None

    def may_go(self, flight: Flight, plan: Plan, now: float) -> bool:
        """Whether it has no need to wait. A long prefill waits for a clear engine, so it delays no batch."""
        target, seconds = flight.on, flight.seconds
        if not (target and target.serial and target.cache.up):
            return True
        prefills, ahead, allowed = target.prefills, plan.ahead.get(target, 0), allowance(self._speed)
        if not prefills.backlog(now) or now - prefills.since > PATIENCE * (prefills.seconds + allowed):
            return not ahead or ahead + seconds <= allowed
        return prefills.seconds - prefills.first()[0] + ahead + seconds <= allowed

    def gives_way(self, flight: Flight, target: Target, pool: Pool, now: float) -> bool:
        """While a higher priority is active, a lower one queues at no engine, and leaves one clear."""
        since = now - RESERVE * max(flight.seconds, self._speed.step)
        if not (
            target.serial and any(p > flight.priority and at > since for p, at in self.priorities.items())
        ):
            return False
        if target.prefills.pending:
            return target.sent_at < now  # those released together still make one batch
        others = [other for other in pool.targets if other is not target]
        return len(others) > 1 and all(other.prefills.pending for other in others)

    def pause(self, now: float) -> float:
        """The seconds until they are worth another look, if no request starts to answer before then."""
        pause = 2 * allowance(self._speed)
        for target in {flight.on for flight in self.flights[:LOOK_AHEAD]}:
            if target and target.prefills.backlog(now):
                seconds, streamed = target.prefills.first()
                if not streamed:
                    pause = min(pause, target.prefills.since + seconds - now)
        return min(max(pause, 0.002), 0.25)
