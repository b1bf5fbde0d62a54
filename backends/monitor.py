"""Keeps one backend's health, models and readings current."""

import asyncio
import time
from typing import Protocol

from backends import probes
from backends.backend import Backend
from backends.failure import Failure, Kind
from backends.scrape import Reading, total
from routing.gauges import Gauges

FAILED_PROBES = 2  # in a row, before a backend that still accepts connections is down
LONGEST_PAUSE = 8  # in intervals, between trials of an ejected backend


class Observer(Protocol):
    """Whoever routes to the fleet's targets."""

    def update(self, target: str, *, up: bool, weight: float) -> None: ...
    def restarted(self, target: str) -> None: ...
    def remove(self, target: str) -> None: ...
    def observe(self, target: str, gauges: Gauges) -> None: ...


class Timing(Protocol):
    @property
    def health_interval(self) -> float: ...
    @property
    def stall_timeout(self) -> float: ...


class Monitor:
    def __init__(self, backend: Backend, observer: Observer, timing: Timing) -> None:
        self.backend, self.observer, self.timing = backend, observer, timing
        self._failed = 0
        self._was_up = False

    async def run(self) -> None:
        # Apart, since llama.cpp blocks /metrics during a prefill, and a trial may wait as long.
        await asyncio.gather(self._keep_probing(), self._keep_scraping(), self._keep_trying())

    async def _keep_probing(self) -> None:
        backend = self.backend
        while True:
            await self._probe()
            if not backend.probed:
                backend.probed = True
                backend.changed()
            for _ in range(4):
                await asyncio.sleep(self.timing.health_interval / 4)
                if backend.health != "up" or self._failed:
                    break

    async def _probe(self) -> None:
        backend, began = self.backend, time.monotonic()
        try:
            await probes.probe(backend)
        except Failure as failure:
            if failure.kind is Kind.TIMEOUT and backend.progress_at > began:
                return  # busy, not sick
            self._failed += 1
            if self._failed >= FAILED_PROBES or failure.kind is Kind.UNREACHABLE or backend.health != "up":
                backend.stalled = failure.kind is Kind.TIMEOUT
                backend.set_health("loading" if failure.kind is Kind.OVERLOADED else "down", failure.message)
            return
        self._failed = 0
        if backend.health != "up":
            await probes.scrape(backend)  # its ranks must be known before it takes work
            if self._was_up:
                self._restarted()
            self._was_up, backend.stalled = True, False
            backend.set_health("up")
            self._report()

    async def _keep_scraping(self) -> None:
        backend = self.backend
        while True:
            await asyncio.sleep(self.timing.health_interval / 2)
            before = backend.readings.values()
            if backend.health != "up" or not await probes.scrape(backend):
                await asyncio.sleep(self.timing.health_interval * 2)
                continue
            after = backend.readings.values()
            if (total(after, "work") or 0) > (total(before, "work") or 0):
                backend.progress_at = time.monotonic()
            if any(_fell(total(before, name), total(after, name)) for name in ("kv_queries", "work")):
                self._restarted()
            self._report()

    async def _keep_trying(self) -> None:
        """Ejects a backend that has stalled, and brings back an ejected one once it generates."""
        backend, pause, ejected_at = self.backend, 1, 0.0
        while True:
            await asyncio.sleep(self.timing.health_interval * (pause if backend.ejected else 0.25))
            if backend.health != "up" or not (backend.ejected or backend.suspect):
                if time.monotonic() - ejected_at > self.timing.health_interval * LONGEST_PAUSE * 4:
                    pause = 1
                continue
            began, was_ejected = time.monotonic(), backend.ejected
            if was_ejected:
                pause, ejected_at = min(pause * 2, LONGEST_PAUSE), began
            if await probes.generates(backend, self.timing.stall_timeout / 2):
                backend.progress_at, backend.stalled = time.monotonic(), False
                if was_ejected:
                    backend.set_ejected(False)
            elif backend.suspect and backend.progress_at < began:
                backend.stalled = True
                backend.set_ejected(True, "None of its requests makes progress.")
            backend.suspect = False

    def _restarted(self) -> None:
        for target in self.backend.targets():
            self.observer.restarted(target.name)

    def _report(self) -> None:
        readings = self.backend.readings
        for target in self.backend.targets():
            mine = [each for rank, each in readings.items() if target.rank in (None, rank)]
            if mine:
                self.observer.observe(target.name, _gauges(mine))


def _fell(before: int | None, after: int | None) -> bool:
    return before is not None and after is not None and after < before


def _gauges(readings: list[Reading]) -> Gauges:
    return Gauges(
        running=total(readings, "running"),
        waiting=total(readings, "waiting"),
        kv_usage=max((each.kv_usage for each in readings if each.kv_usage is not None), default=None),
        cache_tokens=total(readings, "cache_tokens"),
        block_tokens=max((int(each.block_tokens) for each in readings if each.block_tokens), default=None),
    )
