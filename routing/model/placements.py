"""Keeps the index and the caches in step with what is sent, and with what the replies say."""

from math import exp

from routing.flight import Flight
from routing.model.cache import Cache
from routing.model.index import Copy, Node, PrefixIndex
from routing.model.traffic import Traffic

GAP_MEMORY = 16  # uses
ODDS_GAPS = 2.0


def place(
    flight: Flight, trail: list[Node], at: int, cache: Cache, index: PrefixIndex, traffic: Traffic, now: float
) -> None:
    """Record that a prompt, whose path matches `trail` up to `at`, is sent to a cache."""
    if now >= cache.slot_ends:
        cache.age(now, traffic.return_gap)
    habit = flight.habit = traffic.habit(flight, trail)
    newest, warm, odds = cache.newest, 0.0, habit.odds
    for node in trail:
        gap = max(0, now - node.used_at)
        if node.awaited:
            traffic.returned(node.awaited, gap)
            node.awaited = None
        node.gap += (gap - node.gap) / min(node.uses, GAP_MEMORY)
        node.uses += 1
        node.used_at = now
        likely = odds
        if node.uses > 2 and node.children:
            likely = max(odds, 1 - exp(-ODDS_GAPS * traffic.return_gap / (node.gap + 1e-9)))
        if copy := node.copies.get(cache):
            flight.known_here, flight.slot = node.end, copy.slot
            warm += node.size * copy.slot.kept
            if not copy.slot.kept:
                copy.maker = flight.number
            cache.take(copy.slot, node.size, node.size * copy.odds)
            copy.slot, copy.odds = newest, likely
        else:
            node.copies = {each: copy for each, copy in node.copies.items() if not each.gone}
            node.copies[cache] = Copy(newest, likely, flight.number)
        cache.add(node.size, node.size * likely)

    last = trail[-1] if trail else None
    if at < len(flight.path):
        added = flight.size - flight.known
        if last and flight.next_turn and not last.children and len(last.copies) == 1:
            index.extend(last, flight.path[at:], flight.size)
        else:
            if last:
                last.open = False
            last = index.grow(trail, flight.path[at:], flight.size, now)
            last.uses, last.copies[cache] = 1, Copy(newest, odds, flight.number)
        cache.add(added, added * odds)
        last.awaited = habit
        habit.offer()
    if last:
        last.open = True
    flight.warm = warm
    index.keep(trail)
    cache.trim(flight.size - int(warm))


def renew(flight: Flight, cache: Cache, index: PrefixIndex, traffic: Traffic, now: float) -> None:
    """An engine starts to age a prompt's blocks when its request ends."""
    if now >= cache.slot_ends:
        cache.age(now, traffic.return_gap)
    if cache.newest.at <= flight.sent_at:
        return
    for node in index.match(flight.path)[0]:
        if copy := node.copies.get(cache):
            cache.take(copy.slot, node.size, node.size * copy.odds)
            cache.add(node.size, node.size * copy.odds)
            copy.slot = cache.newest
    cache.trim(0)


def withdraw(flight: Flight, cache: Cache, index: PrefixIndex) -> None:
    """Undo the placement of a prompt that was not served, so that its retry is routed as it was."""
    trail, _ = index.match(flight.path)
    for node in trail:
        if (copy := node.copies.get(cache)) and copy.maker == flight.number:
            cache.take(copy.slot, node.size, node.size * copy.odds)
            del node.copies[cache]
    if trail and not (trail[-1].copies or trail[-1].children):
        index.drop(trail.pop())
        if trail and flight.next_turn:
            trail[-1].open = True
