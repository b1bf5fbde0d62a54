"""Rule 6: what one reply teaches of its target."""

from typing import Protocol

from routing.flight import Flight
from routing.model.cache import Cache
from routing.model.speed import Speed
from routing.model.target import Target

DOUBT_BYTES = 2048  # a chat template, and a block of ours that only partly matched
DOUBT_SHARE = 0.2  # text is uneven in tokens to the byte
ALONE = 0.2  # a request with less than this share of its own time ahead of it waited for nothing
NOISE_SECONDS = 0.01  # a wait this short may be the gateway's own


class Counts(Protocol):
    """A reply's tokens."""

    @property
    def prompt(self) -> int: ...
    @property
    def cached(self) -> int: ...
    @property
    def output(self) -> int: ...
    @property
    def reported(self) -> bool: ...


def learn(flight: Flight, target: Target, counts: Counts | None, speed: Speed, now: float) -> None:
    cache, size = target.cache, flight.size
    output = counts.output if counts and not flight.first_token_at else 0
    seconds = (flight.first_token_at or now) - flight.sent_at
    floor = (speed.step + speed.per_token * output) * target.slowness
    ahead = flight.ahead * speed.per_byte * target.slowness

    cached = None
    if counts and counts.prompt:
        cache.count(size, counts.prompt, counts.cached)
        if counts.reported:
            cached = size * counts.cached / counts.prompt
    if cached is None and flight.first_token_at and speed.samples:
        cached = _cached_by_time(flight, seconds, floor + ahead, speed, target.slowness)
    if cached is None:
        cached = flight.warm
    else:
        _correct(flight, cached, cache)

    if not (flight.first_token_at or output):
        return
    own = floor + speed.prefill(cached, size) * target.slowness
    target.quickest = min(target.quickest * 1.01, seconds)
    queued = target.serial and not output  # the time of a whole reply says too little of its wait
    if queued or ahead < ALONE * own or target.queueing < ALONE:
        waited_for = flight.ahead if queued else 0
        target.timed(speed.learn(cached, size, waited_for, output, seconds, target.slowness))
    if speed.samples and ahead > max(own / 2, 2 * floor, NOISE_SECONDS):
        # Going by its quickest reply too, an engine that always takes the same time never seems to queue.
        target.waited((seconds - max(own, target.quickest)) / ahead)


def _correct(flight: Flight, cached: float, cache: Cache) -> None:
    doubt = DOUBT_BYTES + DOUBT_SHARE * flight.known_here + cache.block_tokens * cache.bytes_per_token
    if cached < flight.warm - doubt:
        if flight.depth:
            cache.missed(flight.depth)
    elif min(cached, flight.known_here) > flight.warm + doubt:
        cache.outlived()
    elif flight.warm > doubt:
        cache.confirmed(flight.depth)


def _cached_by_time(
    flight: Flight, seconds: float, rest: float, speed: Speed, slowness: float
) -> float | None:
    """For an engine that reports nothing: a hit or a miss, if its time leaves no doubt."""
    hit, miss = (rest + speed.prefill(start, flight.size) * slowness for start in (flight.known_here, 0))
    if miss < 2.5 * hit:
        return None
    if seconds < (2 * hit + miss) / 3:
        return flight.known_here
    return 0 if 0.8 * miss < seconds < 1.4 * miss else None
