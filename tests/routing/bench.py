"""A router with a clock that the test moves."""

import random

from backends.wire.usage import Usage
from routing.fingerprint import Part, fingerprint, piece
from routing.router import Router


def text(seed, size, kind=Part.MESSAGE):
    return piece(kind, random.Random(seed).randbytes(size))


SYSTEM = text("system", 8000, Part.SYSTEM)


class Bench:
    def __init__(self, backends=4, policy="warm", index_blocks=2_000_000):
        self.router, self.now = Router(policy, 15, index_blocks), 1.0
        self.fleet, self.pool = self.router.fleet, tuple(f"b{number}" for number in range(backends))
        for name in self.pool:
            self.fleet.update(name, True, 1)

    def route(self, *pieces, cache_key=None, priority=0, pool=None):
        self.now += 0.001
        prompt = fingerprint(pieces, "m", cache_key=cache_key)
        return self.router.route(prompt, pool or self.pool, priority, True, self.now)

    def answer(self, flight, seconds=0.01, cached=None, called_tool=False):
        self.now += seconds
        self.router.first_token(flight, self.now)
        usage = Usage(
            flight.size // 4, 1, flight.known_here // 4 if cached is None else cached, reported=True
        )
        self.router.finish(flight, usage, True, self.now, called_tool)
        return flight

    def ask(self, *pieces, **options):
        return self.answer(self.route(*pieces, **options))

    def show_queueing(self):
        """Each backend computes prompts of 40 KB one after another, in a second each."""
        for name in self.pool:
            for turn in range(3):
                flights = [
                    self.route(text((name, turn, n).__repr__(), 40_000), pool=(name,)) for n in range(3)
                ]
                for flight in flights:
                    self.router.release(self.now)
                    self.answer(flight, 1)
            assert self.fleet.targets[name].serial
