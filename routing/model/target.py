"""One engine, or one data-parallel rank of one: its load and what has been learnt of it."""

from math import exp

from routing.model.cache import Cache

OVERDUE = 0.5  # a prefill that is late is expected to take this share of its lateness more
QUEUEING_GAIN = 0.1
QUEUEING_SAMPLES = 3


class Target:
    def __init__(self, name: str) -> None:
        self.name = name
        self.weight = 1.0
        self.cache = Cache(name)
        self.running = 0  # requests, through all gateways
        self.context = 0  # their bytes
        self.prefills: dict[int, tuple[float, bool]] = {}  # number -> seconds, streamed; oldest first
        self.queued = 0.0  # the sum of those seconds
        self.since = 0.0  # when the first of them began
        self.slowness = 1.0
        self.queueing = 1.0  # the share of the prefill ahead of it that a request really waits for
        self._timings = self._queueings = 0
        # Sums over the recent past, which `fade` keeps recent.
        self.callers = 0.0  # requests that a long prefill here would have delayed
        self.blocking = 0.0  # Σ seconds² ÷ 2 of its prefills: over a time, an arrival's mean wait

    @property
    def serial(self) -> bool:
        """Whether prefills have been seen to wait for each other. At a hosted API they do not."""
        return self._queueings >= QUEUEING_SAMPLES and self.queueing > 0.4

    def enqueue(self, number: int, seconds: float, streamed: bool, now: float) -> None:
        if not self.prefills:
            self.since, self.queued = now, 0
        self.prefills[number] = seconds, streamed
        self.queued += seconds

    def dequeue(self, number: int, now: float, computed: bool) -> None:
        prefills = self.prefills
        if number not in prefills:
            return
        if next(iter(prefills)) == number:
            self.since = now
        elif computed and self.serial:
            # Those sent before it are done too, though their engine may be holding their tokens back.
            while (first := next(iter(prefills))) != number:
                self.queued -= prefills.pop(first)[0]
            self.since = now
        self.queued -= prefills.pop(number)[0]

    def backlog(self, now: float) -> float:
        """The seconds of prefill that a request sent now would find ahead of it."""
        while self.prefills:
            number, (seconds, streamed) = next(iter(self.prefills.items()))
            late = now - self.since - seconds
            if late < 0:
                return self.queued - seconds - late
            if streamed:
                return self.queued - seconds + OVERDUE * late
            # No first token marks the end of its prefill, so the forecast does.
            self.dequeue(number, self.since + seconds, computed=False)
        return 0

    def fade(self, share: float) -> None:
        self.callers *= share
        self.blocking *= share
        self.slowness **= share**0.1  # or one that was slow once would never be tried again

    def timed(self, error: float, gain: float) -> None:
        self._timings += 1
        self.slowness *= exp(error * max(gain, 1 / (self._timings + 2)))

    def waited(self, share: float) -> None:
        self._queueings += 1
        self.queueing += (min(max(share, 0), 1.5) - self.queueing) * max(QUEUEING_GAIN, 1 / self._queueings)
