"""How likely text is to be asked for again, and when."""

from bisect import bisect
from itertools import accumulate, pairwise

from msgspec import Struct

HABIT_MEMORY = 400  # prompts
PAUSE_MEMORY = 1000
USUAL_ODDS = 0.85  # that a conversation goes on
EDGES = [0.0, *(0.02 * 2 ** (n / 4) for n in range(72))]  # seconds, up to an hour


class Habit(Struct, eq=False, gc=False):
    """What became of one kind of new text, such as all that follows one system prompt."""

    offered: float = 2
    returned: float = 1
    gap: float = 0  # mean seconds from one request until the next that held it; 0 while none has

    @property
    def odds(self) -> float:
        return min(1, self.returned / self.offered)

    def offer(self) -> None:
        self.offered += 1
        if self.offered > HABIT_MEMORY:
            self.offered /= 2
            self.returned /= 2

    def came_back(self, gap: float) -> None:
        self.gap += (gap - self.gap) / max(1, self.returned)
        self.returned += 1


class Awaited(Struct, eq=False, gc=False):
    """The new text of one prompt, until it is first asked for again."""

    habit: Habit
    odds: float  # 0 once it has been
    paused_at: float = 0  # when its reply ended
    called_tool: bool = False


class Pauses:
    """How long callers take from a reply to their next turn.

    An agent's tool takes a few seconds and a reader takes many, so whether a paused conversation is about to
    return depends on how long it has been away. No curve is assumed: this is a histogram.
    """

    def __init__(self) -> None:
        self._counts = [0.0] * (len(EDGES) - 1)
        self._rates = [0.0] * len(EDGES)

    def count(self, seconds: float) -> None:
        self._counts[bisect(EDGES, seconds, 1, len(EDGES) - 1) - 1] += 1

    def rate(self, away: float) -> float:
        """Returns a second, over the horizon, of a conversation that has been away so long."""
        return self._rates[bisect(EDGES, away, 1) - 1]

    def forecast(self, horizon: float) -> None:
        total = sum(self._counts)
        if not total:
            return
        shares = [0, *accumulate([count / total for count in self._counts])]

        def back_within(seconds: float) -> float:
            at = bisect(EDGES, seconds) - 1
            if at == len(self._counts):
                return 1
            part = (seconds - EDGES[at]) / (EDGES[at + 1] - EDGES[at])
            return shares[at] + part * (shares[at + 1] - shares[at])

        for at, (start, end) in enumerate(pairwise(EDGES)):
            back = (shares[at] + shares[at + 1]) / 2
            soon = back < 1 and back_within((start + end) / 2 + horizon) - back
            self._rates[at] = soon / (1 - USUAL_ODDS * back) / horizon
        if total > PAUSE_MEMORY:
            self._counts = [count / 2 for count in self._counts]
