"""Rule 5: what sending a request to each target would cost the fleet, in seconds of waiting.

Each term is an estimate of a real delay. Its weight allows for what the estimate leaves out, and was fitted
in virtual time over many kinds of traffic, fleet sizes and engine speeds.
"""

from collections.abc import Sequence
from math import exp

from routing.demand import Demand
from routing.flight import Flight
from routing.model.cache import Cache
from routing.model.fleet import crowd
from routing.model.target import Target
from routing.model.traffic import Traffic
from routing.waiting import Plan

WORK = 2.3  # a second of prefill is also a second that the engine gives to nobody else
WORK_WHEN_BUSY = 3.0  # and the busier the fleet, the more that is missed
REDO = 30.0  # and far more for a conversation that is cached elsewhere, while all caches have room
ROOMY = 0.2  # the pressure below which they have
CALLERS = 0.34  # the weights of three kinds of blocked request: callers, returns, and held ones
RETURNS = 0.8
BEHIND = 0.8
ESCAPE = 4.0  # a blocked request moves when its wait is this many times its whole prefill
STALL = 0.1  # a prefill stalls the replies under way, and unstreamed callers see only their end
EVICTION = 13.0  # the highest price of a byte of cache, in prefills of a byte
KNEE, STEEPNESS = 1.2, 3.5  # the pressure at which it is half that, and how fast it rises
ONE_OFF = 0.3  # the share of that price paid by text that will not stay
GROWTH = 0.6  # the room that a conversation will go on to take, in mean prefills
LATER_WAIT = 1.3
LATER_MISS = 1.7
LIFE_GAPS = 4.0  # a cache that keeps text for this many of its gaps seldom loses it
BATCH = 0.1  # steps for each running request
CONTEXT = 0.017  # and prefills of their text

MARGIN_STEPS = 1.5
LEAST_MARGIN_SECONDS = 0.008
YOUNG_STEPS = 200  # rates are taken over at least this long, or the first burst would seem a torrent


def cheapest(
    flight: Flight,
    demand: Demand,
    targets: Sequence[Target],
    ruled: Target | None,
    plan: Plan,
    traffic: Traffic,
    now: float,
) -> Target:
    """The target that the rules chose, unless another is clearly cheaper."""
    costs = _Costs(flight, demand, targets, plan, traffic, now)
    offers = {target: costs.of(target) for target in targets}
    if ruled in offers:
        offers[ruled] -= max(MARGIN_STEPS * traffic.speed.step, LEAST_MARGIN_SECONDS)
    return min(offers, key=offers.__getitem__)


class _Costs:
    def __init__(
        self,
        flight: Flight,
        demand: Demand,
        targets: Sequence[Target],
        plan: Plan,
        traffic: Traffic,
        now: float,
    ) -> None:
        self._size, self._demand, self._plan, self._traffic = flight.size, demand, plan, traffic
        self._priority, self._speed, self._now = flight.priority, traffic.speed, now
        self._span = max(traffic.seconds, YOUNG_STEPS * traffic.speed.step)
        busy = min(traffic.busy, 0.8)
        self._work = WORK + WORK_WHEN_BUSY * busy * busy / (1 - busy)
        self._stall = 0 if flight.streamed else STALL
        self._crowd = crowd(sum([target.running for target in targets]), len(targets))
        # A cache of unknown size is taken to be like the others. With none known, they still fill evenly.
        caches = [target.cache for target in targets]
        known = [cache.capacity for cache in caches if cache.sized]
        self._unknown_capacity = max(known or [2 * cache.live + 1 for cache in caches])
        self._most_held = max([demand.held.get(cache, 0) for cache in caches])
        spare = max(0, 1 - max(map(self._pressure, caches)) / ROOMY)
        self._redo = REDO * demand.resumes * spare * traffic.speed.per_byte

    def of(self, target: Target) -> float:
        cache, now = target.cache, self._now
        if now >= cache.slot_ends:
            cache.age(now, self._traffic.return_gap)
        held = self._demand.held.get(cache, 0)
        missing = self._demand.whole - held
        prefill = self._speed.prefill(self._size - missing, self._size) * target.slowness
        ahead = target.prefills.backlog(now) + self._plan.ahead.get(target, 0)
        return (
            ahead * min(1, target.queueing)
            + self._work * prefill
            + self._redo * (self._most_held - held)
            + self._blocking(target, prefill)
            + self._eviction(cache, missing)
            + self._later_requests(target)
            + self._decoding(target)
        )

    def _blocking(self, target: Target, prefill: float) -> float:
        """The delay to those who need this target while it computes the prompt."""
        rate = CALLERS * target.callers / self._span
        if prefill > 2 * self._speed.step:
            rate += RETURNS * self._traffic.returns_due(target, self._now)
        # Each waits out half of it, unless computing its own prompt elsewhere is quicker.
        escape = ESCAPE * self._speed.per_byte * (target.context + self._size) / (target.running + 1)
        each = prefill * escape / (prefill + 2 * escape)
        return prefill * (
            rate * each
            + self._stall * target.running
            + BEHIND * self._plan.behind.get((target, self._priority), 0)
        )

    def _eviction(self, cache: Cache, missing: float) -> float:
        """The prefill that others repeat because this prompt takes their room."""
        demand = self._demand
        rise: float = (self._pressure(cache) / KNEE) ** STEEPNESS
        room = missing * (ONE_OFF + min(1, demand.visits)) + GROWTH * demand.odds * self._traffic.fresh
        return EVICTION * rise / (1 + rise) * room * self._speed.per_byte

    def _pressure(self, cache: Cache) -> float:
        return max(0, cache.live) / (cache.capacity if cache.sized else self._unknown_capacity)

    def _later_requests(self, target: Target) -> float:
        """What those who follow this prompt here will wait: behind prefills, and if it has been evicted."""
        demand = self._demand
        evicted = exp(-target.cache.lifetime / (LIFE_GAPS * demand.gap))
        return demand.visits * (
            LATER_WAIT * target.blocking / max(self._span, target.work)
            + LATER_MISS * evicted * demand.stake * self._speed.per_byte
        )

    def _decoding(self, target: Target) -> float:
        """A fuller batch is slower for all in it."""
        steps = 1 + BATCH * target.running + max(0, target.running - self._crowd) ** 2
        return steps * self._speed.step * target.slowness + CONTEXT * target.context * self._speed.per_byte
