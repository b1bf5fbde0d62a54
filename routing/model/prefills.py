"""The requests that one engine has been sent and has not begun to answer."""

OVERDUE = 0.5  # a prefill that is late is expected to take this share of its lateness more


class Prefills:
    """An engine computes them in the order that they came."""

    def __init__(self) -> None:
        self.pending: dict[int, tuple[float, bool]] = {}  # number -> forecast seconds, and whether streamed
        self.seconds = 0.0  # of them all
        self.since = 0.0  # when the first of them began

    def first(self) -> tuple[float, bool]:
        return next(iter(self.pending.values()))

    def add(self, number: int, seconds: float, streamed: bool, now: float) -> None:
        if not self.pending:
            self.since = now
        self.pending[number] = seconds, streamed
        self.seconds += seconds

    def discard(self, number: int, now: float) -> None:
        pending = self.pending
        if number in pending:
            if next(iter(pending)) == number:
                self.since = now
            seconds, _ = pending.pop(number)
            self.seconds = self.seconds - seconds if pending else 0

    def discard_through(self, number: int, now: float) -> None:
        """Those sent before it are computed too, though a tool-call parser may be holding their tokens."""
        while number in self.pending:
            self.discard(next(iter(self.pending)), now)

    def backlog(self, now: float) -> float:
        """The seconds of prefill that a request sent now would find ahead of it."""
        while self.pending:
            seconds, streamed = self.first()
            late = now - self.since - seconds
            if late < 0:
                return self.seconds - seconds - late
            if streamed:
                return self.seconds - seconds + OVERDUE * late
            # No first token marks the end of its prefill, so the forecast does.
            self.discard(next(iter(self.pending)), self.since + seconds)
        return 0
