"""Gateways, engines and callers, wired together as `gateway.scheduler` and Redis wire them."""

import random
import statistics
from collections import deque
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from backends.wire.usage import Usage
from routing.fingerprint import fingerprint
from routing.peers import Peers
from routing.router import Router
from tests.support.virtual.engine import Clock, Engine
from tests.support.virtual.traffic import TOKEN_BYTES, Writer

NETWORK_SECONDS = 0.001
NEWS_SECONDS = 0.02


class Gateway:
    def __init__(self, site, policy):
        self.site, self.router = site, Router(policy, 15, 2_000_000)
        self.peers, self.held, self._looks = Peers(self.router), {}, 0

    def route(self, job):
        site = self.site
        job.flight = self.router.route(job.prompt, site.pool, job.priority, site.streamed, site.clock.now)
        if job.flight.held:
            self.held[job.flight] = job
        else:
            site.send(job)
        self.look()

    def look(self, looks=None):
        """Release what may go, and pass on the news."""
        clock, router = self.site.clock, self.router
        if self.held and looks in (None, self._looks):
            for flight in router.release(clock.now):
                self.site.send(self.held.pop(flight))
            self._looks += 1
            clock.after(router.waiting.pause(clock.now), self.look, self._looks)
        if router.news:
            for other in self.site.gateways:
                if other is not self:
                    clock.after(NEWS_SECONDS, other.hear, str(id(self)), list(router.news))
            router.news.clear()

    def hear(self, sender, news):
        self.peers.hear(sender, news, 0)
        self.look()


@dataclass(eq=False)
class Job:
    gateway: Gateway
    messages: list
    output: int
    priority: int
    then: Any
    flight: Any = None
    cached: int = 0
    first_token: float = 0  # seconds
    seconds: float = 0

    def __post_init__(self):
        self.prompt, self.site = fingerprint(self.messages, "m"), self.gateway.site
        identities = accumulate((each.digest for each in self.messages), lambda *pair: hash(pair))
        self.spans = list(zip(identities, (each.size // TOKEN_BYTES for each in self.messages), strict=True))
        self.tokens, self.sent_at = self.prompt.size // TOKEN_BYTES, self.site.clock.now

    def started(self):
        self.first_token = self.site.clock.now - self.sent_at
        if self.site.streamed:
            self.gateway.router.first_token(self.flight, self.site.clock.now)
            self.gateway.look()

    def ended(self):
        site, reported = self.site, self.site.reports != "nothing"
        self.seconds = site.clock.now - self.sent_at
        usage = Usage(self.tokens, self.output, self.cached * reported, reported=reported)
        self.gateway.router.finish(self.flight, usage, True, site.clock.now)
        site.jobs.append(self)
        self.gateway.look()
        self.then()


class Site:
    """`reports` is what its engines tell: "metrics" and usage, "usage" alone, or "nothing"."""

    def __init__(self, hardware, policy="warm", gateways=1, reports="metrics", streamed=True, seed=1):
        self.clock, self.reports, self.streamed, self.jobs = Clock(), reports, streamed, []
        self.engines = {f"b{number}": Engine(self.clock, each) for number, each in enumerate(hardware)}
        self.pool = tuple(self.engines)
        self.gateways = [Gateway(self, policy) for _ in range(gateways)]
        self.fleet = self.gateways[0].router.fleet
        self._seed, self._balancer, self._ends = seed, random.Random(seed), 0
        for router in (gateway.router for gateway in self.gateways):
            router.news = deque() if gateways > 1 else None
            for name, engine in self.engines.items():
                router.fleet.update(name, True, 1)
                if reports == "metrics":
                    router.fleet.target(name).cache.report(engine.hardware.cache_tokens, 16)

    def send(self, job):
        self.clock.after(NETWORK_SECONDS, self.engines[job.flight.target].submit, job)

    def offer(self, callers, seconds, load=1, priority=0):
        """The same seed brings the same callers at the same times, whatever the policy."""
        self._ends = self.clock.now + seconds
        for caller, rate in callers.items():
            writer, at = Writer(random.Random(f"{self._seed} {caller.__name__} {priority}")), 0
            while (at := at + writer.draw.expovariate(rate * load * len(self.engines))) < seconds:
                self.clock.after(at, self._go_on, deque(caller(writer)), priority)
        return self

    def run(self):
        """Returns the jobs that began after the first third of the time."""
        warm_at = self.clock.now + (self._ends - self.clock.now) / 3
        self.clock.run()
        return [job for job in self.jobs if job.sent_at >= warm_at]

    def _go_on(self, turns, priority):
        if turns and self.clock.now + turns[0][0] < self._ends:
            pause, messages, output = turns.popleft()
            self.clock.after(pause, self._ask, messages, output, turns, priority)

    def _ask(self, messages, output, turns, priority):
        gateway = self._balancer.choice(self.gateways)
        gateway.route(Job(gateway, messages, int(output) + 1, priority, lambda: self._go_on(turns, priority)))


@dataclass
class Figures:
    hit_rate: float
    first_token: float
    p99: float
    end_to_end: float

    @classmethod
    def of(cls, jobs):
        waits = [job.first_token for job in jobs]
        return cls(
            sum(job.cached for job in jobs) / sum(job.tokens for job in jobs),
            statistics.fmean(waits),
            statistics.quantiles(waits, n=100)[98],
            statistics.fmean(job.seconds for job in jobs),
        )
