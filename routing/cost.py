"""Rule 5: what sending a request to each target would cost the fleet, in seconds of waiting.

Each term is an estimate of a real delay. Its weight allows for what the estimate leaves out, and was fitted
in virtual time over many kinds of traffic, fleet sizes and engine speeds.
"""

from math import exp

from routing.demand import Demand
from routing.flight import Flight
from routing.model.target import Target
from routing.model.traffic import Traffic
from routing.pool import Pool
from routing.waiting import Plan

WORK = 1.3
WORKU = 3.8
BLOCKING = 0.19
HAZ = 0.75
RUNLAM = 0.092
ESCAPE = 4.8
BLOCKWAIT = 0.59
BEHIND = 0.84
EVICTION = 6.2
KNEE = 1.2
PRESSURE = 5.1
LINEAR = 1.4
EDGE = 2.0
EDGE_GAPS = 2.4
ONEOFF = 0.23
STAY = 0.074
FOOTPRINT = 0.7
FUTURE_WAIT = 1.4
FUTURE_MISS = 1.1
LIFE_GAPS = 3.4
DECODE = 0.078
CONTEXT = 0.018
MARGIN_STEPS = 2.0
LEAST_MARGIN_SECONDS = 0.008
YOUNG_STEPS = 200  # rates are taken over at least this long, or the first burst would seem a torrent
GOLDEN_RATIO = 0.6180339887


def crowd(running: int, targets: int) -> float:
    """The requests in flight past which a target is plainly worse off than the rest."""
    return 2 * running / targets + 4


def cheapest(
    flight: Flight, demand: Demand, pool: Pool, ruled: Target | None, plan: Plan, traffic: Traffic, now: float
) -> Target:
    """The target that the rules chose, unless another is clearly cheaper."""
    # A light target is considered for only its share of the work that is not already there.
    draw = flight.number * GOLDEN_RATIO % 1 * pool.heaviest
    costs = _Costs(flight, demand, pool, plan, traffic, now)
    offers = {
        target: costs.of(target)
        for target in pool.targets
        if target.weight > draw or target is ruled or 2 * demand.held.get(target.cache, 0) > demand.whole
    }
    if ruled:
        offers[ruled] -= max(MARGIN_STEPS * traffic.speed.step, LEAST_MARGIN_SECONDS)
    return min(offers, key=offers.__getitem__)


class _Costs:
    def __init__(
        self, flight: Flight, demand: Demand, pool: Pool, plan: Plan, traffic: Traffic, now: float
    ) -> None:
        self._size, self._demand, self._plan, self._traffic, self._now = (
            flight.size,
            demand,
            plan,
            traffic,
            now,
        )
        self._speed = traffic.speed
        self._span = max(traffic.seconds, YOUNG_STEPS * traffic.speed.step)
        busy = min(traffic.busy, 0.8)
        self._work = WORK + WORKU * busy * busy / (1 - busy)
        self._crowd = crowd(sum([target.running for target in pool.targets]), len(pool.targets))
        # Where capacities are unknown, caches can still be filled evenly.
        self._unknown_capacity = 2 * max([target.cache.live for target in pool.targets]) + 1

    def of(self, target: Target) -> float:
        demand, speed, cache = self._demand, self._speed, target.cache
        if self._now >= cache.slot_ends:
            cache.age(self._now, self._traffic.return_gap)
        held = demand.held.get(cache, 0)
        missing = demand.whole - held
        prefill = speed.prefill(self._size - missing, self._size) * target.slowness
        wait = (target.prefills.backlog(self._now) + self._plan.ahead.get(target, 0)) * min(
            1, target.queueing
        )
        return (
            wait
            + self._work * prefill
            + self._blocking(target, prefill, wait)
            + self._eviction(target, missing, held)
            + self._later_requests(target)
            + self._decoding(target)
        )

    def _blocking(self, target: Target, prefill: float, wait: float) -> float:
        """The delay to those who need this target while it computes the prompt."""
        rate = BLOCKING * target.callers / self._span + RUNLAM * target.running / (
            1.4 * self._traffic.return_gap
        )
        if prefill > 2 * self._speed.step:
            rate += HAZ * self._traffic.returns_due(target, self._now)
        # Each waits out half of it, unless computing its own prompt elsewhere is quicker.
        escape = ESCAPE * self._speed.per_byte * (target.context + self._size) / (target.running + 1)
        each = prefill * escape / (prefill + 2 * escape) + BLOCKWAIT * wait
        return prefill * (rate * each + BEHIND * self._plan.behind.get(target, 0))

    def _eviction(self, target: Target, missing: float, held: float) -> float:
        """The prefill that others repeat because this prompt takes their room."""
        demand, cache, traffic = self._demand, target.cache, self._traffic
        pressure = max(0, cache.live) / (cache.capacity if cache.sized else self._unknown_capacity)
        knee: float = (pressure / KNEE) ** PRESSURE
        price = LINEAR * pressure + EVICTION * knee / (1 + knee)
        price += EDGE * cache.density * exp(-cache.lifetime / (EDGE_GAPS * traffic.return_gap))
        room = missing * (ONEOFF + min(1, demand.visits)) + demand.odds * (
            STAY * held + FOOTPRINT * traffic.fresh
        )
        return price * room * self._speed.per_byte

    def _later_requests(self, target: Target) -> float:
        """What those who follow this prompt here will wait, behind prefills and for its eviction."""
        demand = self._demand
        evicted = exp(-target.cache.lifetime / (LIFE_GAPS * demand.gap))
        return demand.visits * (
            FUTURE_WAIT * target.blocking / max(self._span, target.work)
            + FUTURE_MISS * evicted * demand.stake * self._speed.per_byte
        )

    def _decoding(self, target: Target) -> float:
        """A fuller batch is slower for all in it."""
        steps = 1 + DECODE * target.running + max(0, target.running - self._crowd) ** 2
        return steps * self._speed.step * target.slowness + CONTEXT * target.context * self._speed.per_byte
