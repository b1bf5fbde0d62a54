"""All that is believed of the fleet, brought up to date at each step of each request."""

from routing.flight import Flight
from routing.model.index import Node, PrefixIndex
from routing.model.lessons import Counts, learn
from routing.model.placements import Placements
from routing.model.target import Target
from routing.model.traffic import LIKELY, SLIGHT_BYTES, Traffic
from routing.pool import Pool

MOST_POOLS = 1024
FRESH_MEMORY = 64  # requests
STUDIED_ONE_IN = 17  # of slight requests. A prime, so that it keeps step with no rotation
LOOSE = 0.085  # what a request that could go anywhere counts as among a target's callers
TIED = 0.16  # the warm text, as a share of a mean prefill, that makes it count as half of one


class Fleet:
    def __init__(self, index_blocks: int) -> None:
        self.targets: dict[str, Target] = {}
        self.index = PrefixIndex(index_blocks)
        self.traffic = Traffic()
        self.running = 0
        self._placements = Placements(self.index, self.traffic)
        self._pools: dict[tuple[str, ...], Pool] = {}

    def target(self, name: str) -> Target:
        if name not in self.targets:
            self.targets[name] = Target(name)
        return self.targets[name]

    def update(self, name: str, up: bool, weight: float) -> None:
        target = self.target(name)
        target.cache.up, target.weight = up, weight
        self._pools.clear()

    def restarted(self, name: str) -> None:
        if target := self.targets.get(name):
            target.cache = target.cache.successor()
            target.paused.clear()
            self._pools.clear()

    def remove(self, name: str) -> None:
        self.restarted(name)
        self.targets.pop(name, None)

    def pool(self, names: tuple[str, ...]) -> Pool:
        """Those of them that are up. With none up it is all, so that the attempt fails and says why."""
        pool = self._pools.get(names)
        if pool is None:
            if len(self._pools) >= MOST_POOLS:
                self._pools.clear()
            named = [self.targets.get(name) or Target(name) for name in names]
            pool = self._pools[names] = Pool([target for target in named if target.cache.up] or named)
        return pool

    def is_slight(self, flight: Flight, trail: list[Node], target: Target) -> bool:
        """Whether it computes next to nothing there, in traffic that is all like that."""
        known = flight.known if trail and target.cache in trail[-1].copies else 0
        return self.traffic.slight and flight.size - known < 2 * SLIGHT_BYTES

    def send(self, flight: Flight, trail: list[Node], at: int, target: Target, now: float) -> None:
        cache, traffic, size = target.cache, self.traffic, flight.size
        flight.target, flight.on, flight.cache = target.name, target, cache
        flight.sent_at = target.sent_at = now
        self.running += 1
        target.running += 1
        if not size:
            return
        target.context += size
        flight.block_tokens = cache.block_tokens
        if trail and cache not in trail[-1].copies:
            flight.lost = not any(each.up for each in trail[-1].copies)
        if not (flight.number % STUDIED_ONE_IN and self.is_slight(flight, trail, target)):
            flight.studied = True
            flight.ahead = target.prefills.backlog(now) / (traffic.speed.per_byte * target.slowness)
            target.due_until = now

        tied = self._placements.place(flight, trail, at, cache, now)
        seconds = traffic.speed.prefill(flight.warm, size) * target.slowness
        target.prefills.add(flight.number, seconds, flight.streamed, now)
        target.callers += LOOSE + tied / (tied + TIED * traffic.fresh + 1)
        target.work += seconds
        target.blocking += seconds * seconds / 2
        traffic.fresh += (size - flight.warm - traffic.fresh) / FRESH_MEMORY
        traffic.refresh_in -= 1
        if traffic.refresh_in <= 0:
            traffic.refresh(self.targets.values() or [target], now)

    def first_token(self, flight: Flight, target: Target, now: float) -> None:
        flight.first_token_at = now
        if target.serial:
            target.prefills.discard_through(flight.number, now)
        else:
            target.prefills.discard(flight.number, now)

    def finish(self, flight: Flight, target: Target, counts: Counts | None, served: bool, now: float) -> None:
        self.running -= 1
        target.running -= 1
        target.context -= flight.size
        target.prefills.discard(flight.number, now)
        cache = target.cache
        if cache is not flight.cache:
            return
        if flight.studied:
            self._placements.unpin(flight, cache, now)
            if served:
                learn(flight, target, counts, self.traffic.speed, now)
                if (awaited := flight.awaited) and awaited.odds > LIKELY:
                    awaited.paused_at = target.due_until = now
                    target.paused.append(awaited)
        if not served:
            self._placements.withdraw(flight, cache)
