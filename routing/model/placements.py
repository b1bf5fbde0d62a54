"""Keeps the index and the caches in step with what is sent."""

from math import exp

from routing.flight import Flight
from routing.model.cache import NOWHERE, Cache, Copy
from routing.model.index import Node, PrefixIndex
from routing.model.returns import Awaited
from routing.model.traffic import Traffic

DEEP_BYTES = 2048  # a miss of less says nothing of a cache's size
GAP_MEMORY = 16  # uses of a node
ODDS_GAPS = 0.9  # shared text is worth its odds of a use within this many of the fleet's return gaps


class Placements:
    def __init__(self, index: PrefixIndex, traffic: Traffic) -> None:
        self._index, self._traffic = index, traffic

    def place(self, flight: Flight, trail: list[Node], cache: Cache, now: float) -> float:
        """Record that a prompt is sent to a cache and pinned there.

        Returns the bytes that tie it to that cache, unless it is a turn that was awaited there.
        """
        habit = self._traffic.habit(trail, flight.next_turn)
        odds, tied, resumed = habit.odds, 0.0, False
        for node in trail:
            resumed = resumed or node.awaited is not None
            self._use(node, now)
            if copy := node.copies.get(cache):
                kept = node.size * copy.slot.kept
                flight.known_here = node.end
                flight.warm += kept
                if not kept:
                    copy.maker = flight.number
                elif node.size >= DEEP_BYTES and copy.slot is not cache.pinned:
                    flight.depth = cache.depth(copy.slot)
                if len(node.copies) == 1 or not node.shared:
                    tied += kept
            cache.move(
                copy or self._copy(node, cache, flight), node.size, cache.pinned, self._odds(node, odds)
            )
        self._add_rest(flight, trail, cache, Copy(cache.pinned, odds, flight.number), now)
        if flight.matched < len(flight.path):
            trail[-1].awaited = flight.awaited = Awaited(habit, odds)
            habit.offer()
        return 0 if resumed else tied

    def note(self, flight: Flight, trail: list[Node], cache: Cache, now: float) -> None:
        """The least of `place` that the rules and the diagnosis of misses need."""
        newest = cache.newest
        for node in trail:
            node.uses += 1
            node.used_at = now
            if copy := node.copies.get(cache):
                flight.known_here = node.end
                flight.warm += node.size * copy.slot.kept
            else:
                copy = self._copy(node, cache, flight)
            if copy.slot is not newest:
                cache.move(copy, node.size, newest, copy.odds)
        self._add_rest(flight, trail, cache, Copy(newest, 0, flight.number), now)

    def unpin(self, flight: Flight, cache: Cache) -> None:
        """An engine starts to age a prompt's blocks when its request ends."""
        for node in self._index.match(flight.path)[0]:
            if copy := node.copies.get(cache):
                cache.move(copy, node.size, cache.newest, copy.odds)
        cache.trim(0)

    def withdraw(self, flight: Flight, cache: Cache) -> None:
        """Undo the placement of a prompt that was not served, so that its retry is routed as it was."""
        self._index.match(flight.path[: flight.matched])  # splits what it added from the turns before
        trail, _ = self._index.match(flight.path)
        for node in trail:
            added = node.end > flight.known and not node.children
            if (copy := node.copies.get(cache)) and (added or copy.maker == flight.number):
                cache.take(node.copies.pop(cache), node.size)
        if trail and not (trail[-1].copies or trail[-1].children):
            self._index.drop(trail.pop())
            if trail and flight.next_turn:
                trail[-1].open = True

    def _add_rest(self, flight: Flight, trail: list[Node], cache: Cache, copy: Copy, now: float) -> None:
        """Add what is new of the prompt, and its node to the trail."""
        last = trail[-1] if trail else None
        if flight.matched < len(flight.path):
            if last and flight.next_turn and not last.children and len(last.copies) == 1:
                self._index.extend(last, flight.path[flight.matched :], flight.size)
                copy = last.copies[cache]
            else:
                if last:
                    last.open = False
                last = self._index.grow(trail, flight.path[flight.matched :], flight.size, {cache: copy}, now)
            cache.add(copy.slot, flight.size - flight.known, copy.odds)
        if last:
            last.open = True
        self._index.keep(trail)
        cache.trim(flight.size - flight.warm)

    def _use(self, node: Node, now: float) -> None:
        gap = max(0, now - node.used_at)
        if node.awaited:
            self._traffic.returned(node.awaited, gap, now)
            node.awaited = None
        node.gap += (gap - node.gap) / min(node.uses, GAP_MEMORY)
        node.uses += 1
        node.used_at = now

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
