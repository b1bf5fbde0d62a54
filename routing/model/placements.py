"""Keeps the index and the caches in step with what is sent."""

from math import exp

from routing.flight import Flight
from routing.model.cache import NOWHERE, Cache, Copy
from routing.model.index import Node, PrefixIndex
from routing.model.returns import Awaited
from routing.model.traffic import Traffic

GAP_MEMORY = 16  # uses of a node
ODDS_GAPS = 0.7  # shared text is worth its odds of a use within this many of the fleet's return gaps


class Placements:
    def __init__(self, index: PrefixIndex, traffic: Traffic) -> None:
        self._index, self._traffic = index, traffic

    def place(self, flight: Flight, trail: list[Node], at: int, cache: Cache, now: float) -> float:
        """Record that a prompt, whose path is in `trail` up to `at`, is sent to a cache.

        Returns the bytes that tie it to that cache, unless it is a turn that was awaited there.
        """
        traffic, number = self._traffic, flight.number
        if now >= cache.slot_ends:
            cache.age(now, traffic.return_gap)
        slot = cache.pinned if flight.studied else cache.newest
        habit = traffic.habit(trail, flight.next_turn)
        odds, warm, tied, resumed = habit.odds, 0.0, 0.0, False
        for node in trail:
            gap = now - node.used_at if now > node.used_at else 0
            if node.awaited:
                resumed = True
                traffic.returned(node.awaited, gap, now)
                node.awaited = None
            node.gap += (gap - node.gap) / (node.uses if node.uses < GAP_MEMORY else GAP_MEMORY)
            node.uses += 1
            node.used_at = now
            copy = node.copies.get(cache)
            if copy is None:
                copy = self._copy(node, cache, flight)
            else:
                flight.known_here, flight.slot = node.end, copy.slot
                kept = node.size * copy.slot.kept
                warm += kept
                if not kept:
                    copy.maker = number
                elif len(node.copies) == 1 or not node.shared:
                    tied += kept
            if copy.slot is not slot:
                cache.move(copy, node.size, slot, self._odds(node, odds))

        last = trail[-1] if trail else None
        if at < len(flight.path):
            if last and flight.next_turn and not last.children and len(last.copies) == 1:
                self._index.extend(last, flight.path[at:], flight.size)
            else:
                if last:
                    last.open = False
                copies = {cache: Copy(slot, odds, number)}
                last = self._index.grow(trail, flight.path[at:], flight.size, copies, now)
            cache.add(slot, flight.size - flight.known, last.copies[cache].odds)
            if flight.studied:
                last.awaited = flight.awaited = Awaited(habit, odds)
                habit.offer()
        if last:
            last.open = True
        flight.warm = warm
        self._index.keep(trail)
        cache.trim(flight.size - warm)
        return 0 if resumed else tied

    def unpin(self, flight: Flight, cache: Cache, now: float) -> None:
        """An engine starts to age a prompt's blocks when its request ends."""
        if now >= cache.slot_ends:
            cache.age(now, self._traffic.return_gap)
        for node in self._index.match(flight.path)[0]:
            if copy := node.copies.get(cache):
                cache.move(copy, node.size, cache.newest, copy.odds)
        cache.trim(0)

    def withdraw(self, flight: Flight, cache: Cache) -> None:
        """Undo the placement of a prompt that was not served, so that its retry is routed as it was."""
        trail, _ = self._index.match(flight.path)
        for node in trail:
            if (copy := node.copies.get(cache)) and copy.maker == flight.number:
                cache.take(node.copies.pop(cache), node.size)
        if trail and not (trail[-1].copies or trail[-1].children):
            self._index.drop(trail.pop())
            if trail and flight.next_turn:
                trail[-1].open = True

    def _odds(self, node: Node, least: float) -> float:
        if node.uses > 2 and node.children:
            return max(least, 1 - exp(-ODDS_GAPS * self._traffic.return_gap / (node.gap + 1e-9)))
        return least

    def _copy(self, node: Node, cache: Cache, flight: Flight) -> Copy:
        node.copies = {other: copy for other, copy in node.copies.items() if not other.gone}
        if not node.shared and 4 * node.size > flight.size:
            # A conversation has moved, and will not return to what it left behind.
            for other, copy in node.copies.items():
                if copy.slot.kept:
                    other.move(copy, node.size, copy.slot, 0)
        copy = node.copies[cache] = Copy(NOWHERE, 0, flight.number)
        return copy
