"""The fleet's traffic as a whole: its pace, and how much of it returns."""

from collections.abc import Collection

from routing.flight import Flight
from routing.model.index import Node
from routing.model.returns import Habit
from routing.model.speed import Speed
from routing.model.target import Target

MEMORY = 60.0  # requests to each target that "recently" spans
GAP_MEMORY = 200


class Traffic:
    def __init__(self) -> None:
        self.speed = Speed()
        self.seconds = 1e-3  # the time that the targets' recent sums cover
        self.interval = 1.0  # mean seconds between requests
        self.return_gap = 10.0  # mean seconds until text that returns does
        self.fresh = 0.0  # mean bytes of a prompt that are computed
        self._requests = 0.0
        self._unfaded = self._returns = 0
        self._last_at: float | None = None
        self._first_turns, self._later_turns = Habit(), Habit()

    def arrived(self, targets: Collection[Target], now: float) -> None:
        if self._last_at is not None and now > self._last_at:
            self.seconds += now - self._last_at
        self._last_at = now
        self._requests += 1
        self.interval = self.seconds / self._requests
        self._unfaded += 1
        if self._unfaded >= 4 * len(targets):
            self._unfaded, share = 0, 1 - 4 / MEMORY
            self.seconds *= share
            self._requests *= share
            for target in targets:
                target.fade(share)

    def habit(self, flight: Flight, trail: list[Node]) -> Habit:
        """The kind of text that the new part of a prompt is."""
        if not trail:
            return self._first_turns
        last = trail[-1]
        if flight.next_turn or last.uses == 1 or len(last.children or ()) < 2:
            return self._later_turns
        if last.branches is None:
            last.branches = Habit()
        return last.branches

    def returned(self, habit: Habit, gap: float) -> None:
        habit.came_back(gap)
        self._returns = min(self._returns + 1, GAP_MEMORY)
        self.return_gap += (max(gap, 1e-3) - self.return_gap) / self._returns
