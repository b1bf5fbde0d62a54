"""Routes each request, and follows it to its end."""

from collections import deque
from collections.abc import Mapping
from itertools import count
from typing import Literal

from routing import waiting
from routing.cost import best_offer, computing
from routing.fingerprint import Fingerprint
from routing.flight import Flight
from routing.gauges import Gauges
from routing.model.index import Node, PrefixIndex
from routing.model.lessons import Counts, learn
from routing.model.placements import place, renew, withdraw
from routing.model.target import Target
from routing.model.traffic import Traffic
from routing.news import Ended, Figures, News, Restarted, Sent, Started
from routing.pool import Pool
from routing.rules import Rules, least_fork
from routing.ticket import Reason
from routing.waiting import Waiting, has_room

Policy = Literal["warm", "hash", "round-robin"]

MOST_POOLS = 1024
SLIGHT_BYTES = 1024
REPLANNED = 24
STICKY = 0.5
NOTHING_PLANNED: Mapping[Target, float] = {}


class Router:
    def __init__(self, policy: Policy, spill_rpm: int, index_blocks: int) -> None:
        self.rules = Rules(spill_rpm, follows=policy == "warm")
        self.index = PrefixIndex(index_blocks)
        self.traffic = Traffic()
        self.waiting = Waiting()
        self.targets: dict[str, Target] = {}
        self.news: deque[News] | None = None  # for other gateways, if there may be any
        self._policy = policy
        self._pools: dict[tuple[str, ...], Pool] = {}
        self._numbers = count(1)
        self._running = 0

    def target(self, name: str) -> Target:
        if name not in self.targets:
            self.targets[name] = Target(name)
        return self.targets[name]

    def update(self, name: str, up: bool, weight: float) -> None:
        target = self.target(name)
        target.cache.up, target.weight = up, weight
        self._pools.clear()

    def restarted(self, name: str, now: float) -> None:
        self.forget(name)
        if self.news is not None:
            self.news.append(Restarted(now, name))

    def forget(self, name: str) -> None:
        if target := self.targets.get(name):
            target.cache = target.cache.successor()
            self._pools.clear()

    def remove(self, name: str) -> None:
        self.forget(name)
        self.targets.pop(name, None)

    def observe(self, name: str, gauges: Gauges) -> None:
        self.target(name).cache.report(gauges.cache_tokens, gauges.block_tokens)

    def route(
        self, prompt: Fingerprint, pool: tuple[str, ...], priority: int, streamed: bool, now: float
    ) -> Flight:
        """A flight that is `held` gets its target from a later `release`."""
        flight = Flight(
            pool[0],
            Reason.HOME,
            path=prompt.path,
            size=prompt.size,
            key=prompt.key,
            least_fork=least_fork(prompt),
            streamed=streamed,
            priority=priority,
            pool=pool,
            number=next(self._numbers),
            arrived_at=now,
        )
        self.traffic.arrived(self.targets.values(), now)
        if not self._decide(flight, None, now):
            self.waiting.add(flight)
        return flight

    def release(self, now: float) -> list[Flight]:
        """The held flights that may go now."""
        released = []
        while flight := self.waiting.overdue(now):
            self.waiting.remove(flight)
            self._decide(flight, NOTHING_PLANNED, now, forced=True)
            released.append(flight)
        planned: dict[Target, float] = {}
        stayed = 0
        for flight in self.waiting.flights.copy():
            if self._decide(flight, planned, now):
                self.waiting.remove(flight)
                released.append(flight)
            elif flight.on:
                planned[flight.on] = planned.get(flight.on, 0) + flight.seconds
                if (stayed := stayed + 1) >= REPLANNED:
                    break
        return released

    def pause(self, now: float) -> float:
        """The seconds until `release` is due, if no request starts or ends before then."""
        step = self.traffic.speed.step
        pause = waiting.ALLOWANCE * step
        for flight in self.waiting.flights[:REPLANNED]:
            if flight.on and flight.on.prefills:
                seconds, streamed = next(iter(flight.on.prefills.values()))
                if not streamed:
                    pause = min(pause, flight.on.since + seconds - now)
        return min(max(pause, 0.002), 0.25)

    def first_token(self, flight: Flight, now: float) -> None:
        if flight.on and not flight.first_token_at:
            flight.first_token_at = now
            flight.on.dequeue(flight.number, now, computed=True)
            if self.news is not None and flight.pool:
                self.news.append(Started(now, flight.number))

    def finish(self, flight: Flight, counts: Counts | None, served: bool, now: float) -> None:
        target, cache = flight.on, flight.cache
        flight.on = None
        if flight.held:
            self.waiting.remove(flight)
        if not (target and cache):
            return
        self._running -= 1
        target.running -= 1
        target.context -= flight.size
        target.dequeue(flight.number, now, computed=False)
        if cache is target.cache and flight.size:
            if served:
                if counts and counts.prompt:
                    learn(flight, target, counts, self.traffic.speed, now)
                renew(flight, cache, self.index, self.traffic, now)
            else:
                withdraw(flight, cache, self.index)
        if self.news is not None and flight.pool:
            figures = (
                Figures(counts.prompt, counts.cached, counts.output, counts.reported) if counts else None
            )
            self.news.append(Ended(now, flight.number, served, figures))

    def adopt(self, sent: Sent, now: float) -> Flight:
        """Record a request that another gateway has sent."""
        flight = Flight(
            sent.target,
            Reason.HOME,
            path=sent.path,
            size=sent.size,
            key=sent.key,
            least_fork=sent.least_fork,
            streamed=sent.streamed,
            priority=sent.priority,
            number=next(self._numbers),
        )
        target = self.target(sent.target)
        self.traffic.arrived(self.targets.values(), now)
        trail, at = self.index.match(flight.path)
        self._send(flight, trail, at, self.rules.classify(flight, trail, now), target, now)
        return flight

    def _pool(self, names: tuple[str, ...]) -> Pool:
        if len(self._pools) >= MOST_POOLS:
            self._pools.clear()
        # With none up, the attempt fails and says why.
        known = [self.targets.get(name) or Target(name) for name in names]
        pool = self._pools[names] = Pool([target for target in known if target.cache.up] or known)
        return pool

    def _decide(
        self, flight: Flight, planned: Mapping[Target, float] | None, now: float, forced: bool = False
    ) -> bool:
        """Send it, or note where it would go and return False."""
        pool = self._pools.get(flight.pool) or self._pool(flight.pool)
        trail, at = self.index.match(flight.path)
        fork = self.rules.classify(flight, trail, now)
        target: Target | None
        if self._policy == "round-robin":
            target, flight.reason = pool.next_in_turn(), Reason.ROUND_ROBIN
        elif not flight.size:
            target, flight.reason = pool.least_loaded(), Reason.LEAST_LOADED
        else:
            target = self.rules.choose(flight, fork, pool)
            if not target or (self._policy == "warm" and self._in_doubt(flight, trail, target, pool)):
                target, ready = self._weigh(flight, trail, pool, target, planned, now)
                if not (ready or forced):
                    return False
        self._send(flight, trail, at, fork, target, now)
        return True

    def _in_doubt(self, flight: Flight, trail: list[Node], ruled: Target, pool: Pool) -> bool:
        """Whether the rules' choice has to be weighed against the others."""
        if flight.held or flight.joined:
            return True
        if (
            self.traffic.fresh < SLIGHT_BYTES
            and flight.size - (flight.known if trail and ruled.cache in trail[-1].copies else 0)
            < 2 * SLIGHT_BYTES
            and ruled.running <= 2 * self._running / len(self.targets) + 4
        ):
            return False
        return any(target.running for target in pool.targets)

    def _weigh(
        self,
        flight: Flight,
        trail: list[Node],
        pool: Pool,
        ruled: Target | None,
        planned: Mapping[Target, float] | None,
        now: float,
    ) -> tuple[Target, bool]:
        speed = self.traffic.speed
        for each in pool.targets:
            each.backlog(now)
        if planned is None:
            planned = self._planned_before(flight, trail, pool, now)
        if not flight.joined and trail:
            busiest = max(trail, key=lambda node: node.size)
            holders = [pool.by_cache[cache] for cache in busiest.copies if cache in pool.by_cache]
            flight.joined = bool(holders) and all(computing(trail, target) for target in holders)
        offer = best_offer(flight, trail, pool, None if flight.joined else ruled, planned, self.traffic, now)
        target = flight.on = offer.target
        flight.seconds = offer.seconds
        if target is not ruled:
            flight.reason = Reason.FAILOVER if not ruled else Reason.YIELD
            if trail and target.cache in trail[-1].copies and flight.known >= flight.least_fork:
                flight.reason = Reason.FOLLOW if flight.next_turn else Reason.FORK
        if flight.joined and computing(trail, target):
            return target, now - target.since > waiting.PATIENCE * (target.queued + speed.step)
        return target, has_room(target, offer.seconds, planned.get(target, 0), speed.step, now)

    def _planned_before(
        self, flight: Flight, trail: list[Node], pool: Pool, now: float
    ) -> dict[Target, float]:
        """Rank a new arrival, and sum up the held work that outranks it."""
        warm = sum(
            node.size
            for node in trail
            if any(copy.slot.kept and cache in pool.by_cache for cache, copy in node.copies.items())
        )
        flight.rank = now + waiting.AGEING * self.traffic.speed.prefill(warm, flight.size)
        planned: dict[Target, float] = {}
        for each in self.waiting.ahead_of(flight):
            if each.on:
                planned[each.on] = planned.get(each.on, 0) + each.seconds
        return planned

    def _send(
        self, flight: Flight, trail: list[Node], at: int, fork: Node | None, target: Target, now: float
    ) -> None:
        cache, traffic = target.cache, self.traffic
        flight.target, flight.on, flight.cache, flight.sent_at = target.name, target, cache, now
        self._running += 1
        target.running += 1
        target.context += flight.size
        if flight.size:
            flight.block_tokens = cache.block_tokens
            if trail and cache not in trail[-1].copies:
                flight.lost = not any(each.up for each in trail[-1].copies)
            self.rules.count(flight, fork, target)
            place(flight, trail, at, cache, self.index, traffic, now)
            seconds = flight.seconds = traffic.speed.prefill(flight.warm, flight.size) * target.slowness
            flight.ahead = target.backlog(now) / (traffic.speed.per_byte * target.slowness)
            target.enqueue(flight.number, seconds, flight.streamed, now)
            target.callers += 1 - STICKY + STICKY * flight.warm / flight.size
            target.blocking += seconds * seconds / 2
            traffic.fresh += (flight.size - flight.warm - traffic.fresh) / 64
        if self.news is not None and flight.pool:
            self.news.append(
                Sent(
                    now, flight.number, target.name, flight.path, flight.size, flight.key,
                    flight.least_fork, flight.streamed, flight.priority,
                )
            )  # fmt: skip
