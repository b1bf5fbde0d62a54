"""One engine, or one data-parallel rank of one: its load and what has been learnt of it."""

from collections import deque
from math import exp, inf

from routing.model.cache import Cache
from routing.model.prefills import Prefills
from routing.model.returns import Awaited

MOST_PAUSED = 256
LIKELY = 0.2  # the odds of a return from which a prompt is taken to be a conversation's
SLOWNESS_GAIN = 0.05
QUEUEING_GAIN = 0.1
QUEUEING_SAMPLES = 3


class Target:
    def __init__(self, name: str) -> None:
        self.name = name
        self.weight = 1.0
        self.cache = Cache(name)

        # Its load, through all gateways.
        self.running = 0
        self.context = 0  # the bytes of those requests
        self.sent_at = -inf
        self.prefills = Prefills()
        self.paused: deque[Awaited] = deque(maxlen=MOST_PAUSED)  # conversations between turns
        self.due, self.due_until = 0.0, -inf  # their returns a second, and how long that figure stands

        # Sums over the recent past, which `fade` keeps recent.
        self.callers = 0.0  # requests that came for a shared prefix which is warm here
        self.taken = 0.0  # requests other than the next turns of its own conversations
        self.work = 0.0  # seconds of prefill
        self.blocking = 0.0  # Σ seconds² ÷ 2. Divided by the time, it is an arrival's mean wait

        self.slowness = 1.0  # against the fleet's speed
        self.quickest = inf  # of its recent replies
        self.queueing = 1.0  # the share of the prefill ahead of it that a request really waits for
        self.serial = False  # whether prefills are known to wait for each other. At a hosted API they do not
        self._timings = self._queueings = 0

    def fade(self, share: float) -> None:
        self.callers *= share
        self.taken *= share
        self.work *= share
        self.blocking *= share
        self.slowness **= share**0.1  # or one that was slow once would never be tried again

    def pause(self, awaited: Awaited | None, called_tool: bool, now: float) -> None:
        """A reply has ended."""
        if awaited and awaited.odds > LIKELY:
            awaited.paused_at = self.due_until = now
            awaited.called_tool = called_tool
            self.paused.append(awaited)

    def timed(self, error: float) -> None:
        """A reply took e ** error times the forecast."""
        self._timings += 1
        self.slowness *= exp(error * max(SLOWNESS_GAIN, 1 / (self._timings + 2)))

    def waited(self, share: float) -> None:
        """A request waited for this share of the prefill that was sent before it."""
        self._queueings += 1
        self.queueing += (min(max(share, 0), 1.5) - self.queueing) * max(QUEUEING_GAIN, 1 / self._queueings)
        self.serial = self._queueings >= QUEUEING_SAMPLES and self.queueing > 0.5
