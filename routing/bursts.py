"""Requests that come together for one cold prefix: they wait for the first, so that it is computed once."""

from routing.flight import Flight
from routing.model.index import Node
from routing.model.speed import Speed
from routing.model.target import Target
from routing.pool import Pool
from routing.waiting import Plan

LEAST_BYTES = 4096
WORTH = 3.0  # times the prefix's prefill: a longer line for it, and a second engine computes it too
PATIENCE = 1.5  # times the forecast


def leader(
    flight: Flight, trail: list[Node], pool: Pool, plan: Plan, speed: Speed, now: float
) -> tuple[Target, bool] | None:
    """The target whose work on the prefix the request is to share, and whether that is still under way."""
    if flight.known < flight.preamble + LEAST_BYTES or flight.next_turn:
        return None
    prefix = max(trail, key=lambda node: node.size)
    if prefix.size < LEAST_BYTES:
        return None
    holders = {
        target: copy.maker in target.prefills.pending
        for cache, copy in prefix.copies.items()
        if (target := pool.by_cache.get(cache)) and copy.slot.kept
    }
    if flight.joined and flight.on in holders:
        chosen = flight.on
    elif holders and all(holders.values()):
        chosen = min(holders, key=lambda target: plan.ahead.get(target, 0))
        if plan.ahead.get(chosen, 0) > WORTH * speed.prefill(0, prefix.size) * chosen.slowness:
            return None
    else:
        return None
    prefills = chosen.prefills
    late = not prefills.backlog(now) or now - prefills.since > PATIENCE * (prefills.seconds + speed.step)
    return chosen, holders[chosen] and not late
