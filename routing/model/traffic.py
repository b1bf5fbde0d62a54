"""The fleet's traffic as a whole: its pace, its prefills, and how much of it returns."""

from collections.abc import Collection
from math import exp

from routing.model.index import Node
from routing.model.returns import Awaited, Habit, Pauses
from routing.model.speed import Speed
from routing.model.target import Target

# Every time scale is counted in requests, so that none has to suit an engine's speed.
MEMORY = 80.0  # requests to each target that "recent" spans
REFRESH = 4  # requests to each target between two refreshes
GAP_MEMORY = 200  # returns
SLIGHT_BYTES, SLIGHT_SECONDS = 2048, 0.002  # a prefill within either is not worth planning


class Traffic:
    def __init__(self) -> None:
        self.speed = Speed()
        self._pauses = {called_tool: Pauses() for called_tool in (False, True)}
        self.seconds = 1e-3  # the time that the targets' recent sums cover
        self.interval = 1.0  # mean seconds between requests
        self.busy = 0.0  # the share of their time that targets prefill
        self.long_prefill = 1.0  # the mean length of the prefill that an arrival finds under way
        self.return_gap = 10.0  # mean seconds until text that returns does
        self.fresh = 2.0 * SLIGHT_BYTES  # mean bytes of a prompt that are not cached
        self.slight = False  # so little is computed that there is nothing to plan
        self.slight_bytes: float = SLIGHT_BYTES
        self.refresh_in = 0  # requests
        self._requests, self._batch, self._refreshed_at = 0.0, 1, 0.0
        self._returns = 0
        self._first_turns, self._later_turns = Habit(), Habit()

    def refresh(self, targets: Collection[Target], now: float) -> None:
        """Call it when `refresh_in` has been counted down."""
        if self._requests:
            self.seconds += max(0, now - self._refreshed_at)
        self._requests += self._batch
        self._refreshed_at, self.interval = now, self.seconds / self._requests
        if work := sum([target.work for target in targets]):
            self.busy = work / self.seconds / len(targets)
            self.long_prefill = max(self.speed.step, 2 * sum([target.blocking for target in targets]) / work)
        if not self.slight:
            for pauses in self._pauses.values():
                pauses.forecast(self.long_prefill)
        share = exp(-self._batch / (MEMORY * len(targets)))
        self.seconds *= share
        self._requests *= share
        for target in targets:
            target.fade(share)
        self.refresh_in = self._batch = min(
            int(self._requests) + 1, REFRESH * len(targets) * (8 if self.slight else 1)
        )

    def review(self) -> None:
        """Decide anew whether the traffic is slight."""
        self.slight_bytes = max(SLIGHT_BYTES, SLIGHT_SECONDS / self.speed.per_byte)
        self.slight = 2 * self.fresh < self.slight_bytes

    def habit(self, trail: list[Node], next_turn: bool) -> Habit:
        """The kind of text that a prompt adds to its trail."""
        if not trail:
            return self._first_turns
        last = trail[-1]
        if next_turn or last.uses == 1 or len(last.children or ()) < 2:
            return self._later_turns
        if last.branches is None:
            last.branches = Habit()
        return last.branches

    def returned(self, awaited: Awaited, gap: float, now: float) -> None:
        awaited.habit.came_back(gap)
        if awaited.paused_at:
            self._pauses[awaited.called_tool].count(now - awaited.paused_at)
        awaited.odds = 0
        self._returns = min(self._returns + 1, GAP_MEMORY)
        self.return_gap += (max(gap, 1e-3) - self.return_gap) / self._returns

    def returns_due(self, target: Target, now: float) -> float:
        """How many of its paused conversations return a second, over the length of a long prefill."""
        if now >= target.due_until:
            paused, pauses = target.paused, self._pauses
            for _ in range(len(paused)):
                if (each := paused.popleft()).odds and now - each.paused_at < 4 * self.return_gap:
                    paused.append(each)
            target.due = sum(
                [each.odds * pauses[each.called_tool].rate(now - each.paused_at) for each in paused]
            )
            target.due_until = now + self.long_prefill / 8
        return target.due
