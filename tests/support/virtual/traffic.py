"""Synthetic callers. Each function draws one caller's turns: (pause, messages, output tokens)."""

from itertools import accumulate
from math import log

from routing.fingerprint import Part, piece

TOKEN_BYTES = 4
DOCUMENTS = 400
POPULARITY = list(accumulate((rank + 1) ** -0.9 for rank in range(DOCUMENTS)))


class Writer:
    """Makes the messages of one run."""

    def __init__(self, draw):
        self.draw, self._shared = draw, {}

    def about(self, typical, spread=0.7):
        return typical * min(6, self.draw.lognormvariate(0, spread))

    def message(self, tokens, kind=Part.MESSAGE):
        return piece(kind, self.draw.randbytes(TOKEN_BYTES * (int(tokens) + 8)))

    def shared(self, name, tokens, kind=Part.MESSAGE):
        if name not in self._shared:
            self._shared[name] = self.message(tokens, kind)
        return self._shared[name]

    def turns(self, mean):
        return 1 + int(-log(1 - self.draw.random()) * (mean - 1))


def chat(writer):
    messages = [writer.shared(("assistant", writer.draw.randrange(5)), 1500, Part.SYSTEM)]
    if writer.draw.random() < 0.25:
        messages.append(writer.message(writer.about(7000, 1)))
    for turn in range(writer.turns(6)):
        output = writer.about(250)
        messages = [*messages, writer.message(writer.about(120, 1))]
        yield turn and writer.about(20), messages, output
        messages = [*messages, writer.message(output)]


def coding(writer):
    """An agent, whose tools mostly answer in seconds, and which starts afresh when its context is full."""
    opening = [writer.shared("tools", 12_000, Part.SYSTEM)]
    messages = [*opening, writer.message(writer.about(15_000, 1))]
    for turn in range(writer.turns(25)):
        output = writer.about(200)
        yield turn and writer.about(4 if writer.draw.random() < 0.85 else 45, 0.4), messages, output
        messages = [*messages, writer.message(output), writer.message(writer.about(900, 1.2))]
        if sum(each.size for each in messages) > 120_000 * TOKEN_BYTES:
            messages = [*opening, writer.message(writer.about(8000))]


def retrieval(writer):
    [number] = writer.draw.choices(range(DOCUMENTS), cum_weights=POPULARITY)
    document = writer.shared(("document", number), writer.about(8000))
    yield 0, [writer.shared("librarian", 600, Part.SYSTEM), document, writer.message(60)], writer.about(150)


def applications(writer):
    system = writer.shared(("application", writer.draw.randrange(200)), 4000, Part.SYSTEM)
    yield 0, [system, writer.message(writer.about(500))], writer.about(200)


def batch(writer):
    yield 0, [writer.shared("summarise", 100, Part.SYSTEM), writer.message(writer.about(10_000))], 80


# Callers a second for each engine, at which a good router begins to queue.
SCENARIOS = {
    "chat": {chat: 0.33},
    "coding": {coding: 0.018},
    "retrieval": {retrieval: 1.1},
    "applications": {applications: 3.0},
    "chat and batch": {chat: 0.18, batch: 0.2},
    "everything": {chat: 0.08, coding: 0.005, retrieval: 0.15, applications: 0.4, batch: 0.04},
}
