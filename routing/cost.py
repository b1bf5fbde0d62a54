"""Rule 5: what sending a request to each target would cost the fleet, in seconds of waiting."""

from collections.abc import Mapping
from math import exp

from msgspec import Struct

from routing.flight import Flight
from routing.model.cache import Cache
from routing.model.index import Node
from routing.model.target import Target
from routing.model.traffic import Traffic
from routing.pool import Pool

WORK = 3.0
BLOCKING = 1.0
EVICTION = 4.0
PRESSURE = 2.0
FOOTPRINT = 8000.0
FUTURE_WAIT = 2.0
FUTURE_MISS = 2.0
DECODE = 0.3
CONTEXT = 0.02
MARGIN = 2.0
HOT = 0.5
HOT_USES = 15
HOT_BRANCHES = 4
GHOST = 0.1
STEM_GAPS = 1.0
MOST_VISITS = 4.0
GOLDEN_RATIO = 0.6180339887
BURST_BYTES = 4096


class Offer(Struct, gc=False):
    target: Target
    cost: float
    seconds: float  # of the request's own prefill


def computing(trail: list[Node], target: Target) -> bool:
    """Whether a good part of the trail is not cached there yet, but will be when a prefill ends."""
    cache, prefills, size = target.cache, target.prefills, 0
    for node in trail:
        if (copy := node.copies.get(cache)) and copy.maker in prefills:
            size += node.size
    return size >= BURST_BYTES


def best_offer(
    flight: Flight,
    trail: list[Node],
    pool: Pool,
    ruled: Target | None,
    planned: Mapping[Target, float],
    traffic: Traffic,
    now: float,
) -> Offer:
    """The target that the rules chose, unless another is clearly cheaper."""
    speed, size, count = traffic.speed, flight.size, len(pool.targets)
    warm: dict[Cache, float] = {}
    owed: dict[Cache, float] = {}
    shared, whole, stem, stem_gap = False, float(size - flight.known), 0.0, 0.0
    for node in reversed(trail):
        charge = 1.0
        shared = shared or len(node.children or ()) >= HOT_BRANCHES
        if shared and node.uses > HOT_USES and not flight.joined:
            charge = 1 / (1 + (count * traffic.interval / (HOT * max(node.gap, 1e-9))) ** 2)
        charged = node.size * charge
        whole += charged
        if charged > stem and node.uses > 1 and not flight.next_turn:
            stem, stem_gap = charged, max(node.gap + (now - node.used_at - node.gap) / node.uses, 1e-9)
            stem_charge = charge
        for cache, copy in node.copies.items():
            kept = copy.slot.kept or GHOST
            warm[cache] = warm.get(cache, 0) + node.size * kept
            owed[cache] = owed.get(cache, 0) + charged * kept

    habit = traffic.habit(flight, trail)
    visits, gap, stake = habit.odds, habit.gap or traffic.return_gap, whole
    if stem:
        stem_visits = min(MOST_VISITS, STEM_GAPS * traffic.return_gap / stem_gap) * stem_charge
        if stem_visits * stem > visits * stake:
            visits, gap, stake = stem_visits, stem_gap, stem

    running = sum([target.running for target in pool.targets])
    crowd = 2 * running / count + 4
    fullest = 2 * max([target.cache.live for target in pool.targets]) + 1
    draw = flight.number * GOLDEN_RATIO % 1 * pool.heaviest
    per_second = 1 / traffic.seconds
    best = None
    for target in pool.targets:
        cache = target.cache
        missing = whole - owed.get(cache, 0)
        if target.weight <= draw and target is not ruled and 2 * missing > whole:
            continue
        if now >= cache.slot_ends:
            cache.age(now, traffic.return_gap)
        seconds = speed.prefill(warm.get(cache, 0), size) * target.slowness
        charged = speed.prefill(size - missing, size) * target.slowness
        wait = (target.backlog(now) + planned.get(target, 0)) * min(1, target.queueing)
        pressure = max(0, cache.live) / (cache.capacity if cache.sized else fullest)
        step = speed.step * target.slowness
        cost = (
            wait
            + step
            + WORK * charged
            + BLOCKING * target.callers * per_second * charged * charged / 2
            + EVICTION * pressure**PRESSURE * (missing + FOOTPRINT * visits) * speed.per_byte
            + FUTURE_WAIT * visits * target.blocking * per_second
            + FUTURE_MISS * visits * stake * speed.per_byte * exp(-cache.lifetime / gap)
            + DECODE * target.running * step
            + CONTEXT * target.context * speed.per_byte
        )
        if target.running > crowd:
            cost += (target.running - crowd) ** 2 * step
        if target is ruled:
            cost -= MARGIN * speed.step
        if best is None or cost < best.cost:
            best = Offer(target, cost, seconds)
    assert best
    return best
