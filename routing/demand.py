"""What one request asks of the fleet: the text that each cache lacks, and the requests that follow it."""

from routing.flight import Flight
from routing.model.cache import Cache
from routing.model.index import Node
from routing.model.traffic import Traffic

HOT = 0.64  # a prefix in this many times one target's share of all requests costs half as much to copy
HOT_USES = 15  # fewer say little of a share
GHOST = 0.05  # the odds that text which is believed to be evicted is not
STEM_GAPS = 0.8  # a stem's visits are counted over this many of the fleet's return gaps
MOST_VISITS = 10.0


class Demand:
    def __init__(self, flight: Flight, trail: list[Node], targets: int, traffic: Traffic, now: float) -> None:
        self.warm: dict[Cache, float] = {}  # bytes
        # The same, and the whole prompt, with hot text counted as the little that copying it costs each use.
        self.held: dict[Cache, float] = {}
        self.whole = float(flight.size - flight.known)
        self.resumes = bool(trail and trail[-1].awaited)  # it goes on from one earlier prompt

        shared, stem, stem_gap, stem_share = False, 0.0, 0.0, 1.0
        for node in reversed(trail):
            share, shared = 1.0, shared or node.shared
            if shared and node.uses > HOT_USES:
                share = 1 / (1 + (targets * traffic.interval / (HOT * node.gap + 1e-9)) ** 2)
            size = node.size * share
            self.whole += size
            if size > stem and node.uses > 1 and not flight.next_turn:
                stem, stem_share = size, share
                stem_gap = max(node.gap + (now - node.used_at - node.gap) / node.uses, 1e-9)
            for cache, copy in node.copies.items():
                kept = copy.slot.kept or GHOST
                self.warm[cache] = self.warm.get(cache, 0) + node.size * kept
                self.held[cache] = self.held.get(cache, 0) + size * kept

        # Later requests come either for the whole prompt, as its conversation's next turns, or for its stem,
        # as more questions on a document. Whichever has more at stake is planned for.
        habit = traffic.habit(trail, flight.next_turn)
        self.odds, self.gap, self.stake = habit.odds, habit.gap or traffic.return_gap, self.whole
        self.visits = self.odds * min(MOST_VISITS, traffic.return_gap / self.gap)
        if stem:
            visits = min(MOST_VISITS, STEM_GAPS * traffic.return_gap / stem_gap) * stem_share
            if visits * stem > self.visits * self.stake:
                self.visits, self.gap, self.stake = visits, stem_gap, stem
