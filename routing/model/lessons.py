"""Rule 6: what one reply teaches of its target."""

from typing import Protocol

from routing.flight import Flight
from routing.model.cache import Cache
from routing.model.speed import TARGET_GAIN, Speed
from routing.model.target import Target

DOUBT_BYTES = 2048  # a chat template, and a block of ours that only partly matched
DOUBT_SHARE = 0.15  # text is uneven in tokens to the byte
ALONE = 0.2  # a request with less than this share of its own time ahead of it waited for nothing


class Counts(Protocol):
    @property
    def prompt(self) -> int: ...
    @property
    def cached(self) -> int: ...
    @property
    def output(self) -> int: ...
    @property
    def reported(self) -> bool: ...


def learn(flight: Flight, target: Target, counts: Counts, speed: Speed, now: float) -> None:
    cache, size = target.cache, flight.size
    cache.count(size, counts.prompt, counts.cached)
    output = 0 if flight.first_token_at else counts.output
    seconds = (flight.first_token_at or now) - flight.sent_at
    floor = (speed.step + speed.per_token * output) * target.slowness
    ahead = flight.ahead * speed.per_byte * target.slowness

    if counts.reported:
        cached: float | None = size * counts.cached / counts.prompt
    elif flight.first_token_at:
        cached = _cached_by_time(flight, seconds - floor - ahead, floor + ahead, target, speed)
    else:
        cached = None
    if cached is None:
        cached = flight.warm
    else:
        _correct(flight, cached, cache)

    own = floor + speed.prefill(cached, size) * target.slowness
    if ahead < ALONE * own or (target.queueing < ALONE and not target.serial):
        target.timed(speed.learn(cached, size, output, seconds, target.slowness), TARGET_GAIN)
    if speed.samples and ahead > own / 2 and ahead > 2 * floor:
        target.waited((seconds - own) / ahead)


def _correct(flight: Flight, cached: float, cache: Cache) -> None:
    doubt = DOUBT_BYTES + DOUBT_SHARE * flight.known_here + cache.block_tokens * cache.bytes_per_token
    if flight.slot and cached < flight.warm - doubt:
        cache.missed(flight.slot)
    elif min(cached, flight.known_here) > flight.warm + doubt:
        cache.outlived()


def _cached_by_time(
    flight: Flight, seconds: float, noise: float, target: Target, speed: Speed
) -> float | None:
    """For an engine that reports nothing: the bytes that its time suggests were cached, if that is plain."""
    hit, miss = (speed.prefill(start, flight.size) * target.slowness for start in (flight.known_here, 0))
    if miss - hit < 2 * noise + hit or not speed.samples:
        return None
    return flight.known_here * min(max((miss - seconds) / (miss - hit), 0), 1)
