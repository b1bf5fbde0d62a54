"""Requests that wait in the gateway, where they can still be reordered and redirected."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import islice

from routing.flight import Flight
from routing.model.target import Target

LONGEST_WAIT_SECONDS = 30.0
AGEING = 3.0  # a request is passed by shorter ones for this many times its own prefill
ALLOWANCE = 12.0
PATIENCE = 3.0
LOOK_AHEAD = 256


def has_room(target: Target, seconds: float, planned: float, step: float, now: float) -> bool:
    """Whether a prefill may be sent now, with `planned` seconds of held work that outranks it."""
    if not target.serial:
        return True
    target.backlog(now)
    if not target.prefills:
        return planned + seconds <= ALLOWANCE * step or not planned
    first, _ = next(iter(target.prefills.values()))
    if now - target.since > PATIENCE * (target.queued + ALLOWANCE * step):
        return not planned  # its first tokens are being held back, or it is stuck
    return target.queued - first + planned + seconds <= ALLOWANCE * step


def _order(flight: Flight) -> tuple[int, float, int]:
    return -flight.priority, flight.rank, flight.number


class Waiting:
    """Higher priority first; then shortest first, with ageing."""

    def __init__(self) -> None:
        self.flights: list[Flight] = []
        self._by_age: dict[Flight, None] = {}

    def add(self, flight: Flight) -> None:
        flight.held = True
        insort(self.flights, flight, key=_order)
        self._by_age[flight] = None

    def remove(self, flight: Flight) -> None:
        flight.held = False
        del self.flights[bisect_left(self.flights, _order(flight), key=_order)], self._by_age[flight]

    def ahead_of(self, flight: Flight) -> Iterator[Flight]:
        return islice(self.flights, min(LOOK_AHEAD, bisect_left(self.flights, _order(flight), key=_order)))

    def overdue(self, now: float) -> Flight | None:
        oldest = next(iter(self._by_age), None)
        return oldest if oldest and now - oldest.arrived_at >= LONGEST_WAIT_SECONDS else None
