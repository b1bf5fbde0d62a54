"""All that is believed of the fleet, brought up to date at each step of each request."""

from routing.flight import Flight
from routing.model.index import Node, PrefixIndex
from routing.model.lessons import NOISE_SECONDS, Counts, learn
from routing.model.placements import Placements
from routing.model.target import Target
from routing.model.traffic import Traffic
from routing.pool import Pool

MOST_POOLS = 1024
MOST_TARGETS = 4096  # past this, those that only other gateways have named make room
FRESH_MEMORY = 64  # requests
STUDIED_ONE_IN = 31  # of slight requests. A prime, so that it keeps step with no rotation
LOOSE = 0.08  # what a request that could go anywhere counts as among a target's callers
TIED = 0.12  # the warm text, as a share of a mean prefill, that makes it count as half of one
CROWD = 4


def crowd(running: int, targets: int) -> float:
    """The requests in flight past which a target is plainly worse off than the rest."""
    return 2 * running / targets + CROWD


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
            if len(self.targets) >= MOST_TARGETS:
                self.targets = {
                    each.name: each for each in self.targets.values() if each.cache.up or each.running
                }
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
        self.update(name, False, 1)
        self.restarted(name)
        del self.targets[name]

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
        """Whether it computes next to nothing there, in traffic that is all like that, and finds no queue."""
        known = flight.known if trail and target.cache in trail[-1].copies else 0
        return (
            self.traffic.slight
            and flight.size - known < self.traffic.slight_bytes
            and target.prefills.seconds < NOISE_SECONDS
            and (target.running <= CROWD or target.running <= crowd(self.running, len(self.targets) or 1))
        )

    def send(self, flight: Flight, trail: list[Node], target: Target, slight: bool, now: float) -> None:
        """Most slight requests are only noted, since planning for them would cost more than they do."""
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
        if now >= cache.slot_ends:
            cache.age(now, traffic.return_gap)
        if slight and flight.number % STUDIED_ONE_IN:
            self._placements.note(flight, trail, cache, now)
            target.callers += 1
        else:
            self._study(flight, trail, target, now)
        traffic.fresh += (size - flight.warm - traffic.fresh) / FRESH_MEMORY
        traffic.refresh_in -= 1
        if traffic.refresh_in <= 0:
            traffic.refresh(self.targets.values() or [target], now)

    def first_token(self, flight: Flight, target: Target, now: float) -> None:
        if target.serial:
            target.prefills.discard_through(flight.number, now)
        else:
            target.prefills.discard(flight.number, now)

    def finish(
        self,
        flight: Flight,
        target: Target,
        counts: Counts | None,
        called_tool: bool,
        served: bool,
        now: float,
    ) -> None:
        self.running -= 1
        target.running -= 1
        target.context -= flight.size
        cache = target.cache
        if flight.studied:
            target.prefills.discard(flight.number, now)
            if cache is flight.cache:
                if now >= cache.slot_ends:
                    cache.age(now, self.traffic.return_gap)
                self._placements.unpin(flight, cache)
                if served:
                    learn(flight, target, counts, self.traffic.speed, now)
                    target.pause(flight.awaited, called_tool, now)
        if not served:
            self._placements.withdraw(flight, cache)

    def _study(self, flight: Flight, trail: list[Node], target: Target, now: float) -> None:
        self.traffic.review()
        speed = self.traffic.speed
        flight.studied, target.due_until = True, now
        flight.ahead = target.prefills.backlog(now) / (speed.per_byte * target.slowness)
        tied = self._placements.place(flight, trail, target.cache, now)
        seconds = speed.prefill(flight.warm, flight.size) * target.slowness
        target.prefills.add(flight.number, seconds, flight.streamed, now)
        target.callers += LOOSE + tied / (tied + TIED * self.traffic.fresh + 1)
        target.taken += not (flight.next_turn and flight.known_here == flight.known)
        target.work += seconds
        target.blocking += seconds * seconds / 2
