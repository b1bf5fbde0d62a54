"""Starts a gateway in the running loop, and stops it without losing a stream or a count."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from functools import partial

from aiohttp import web

from backends.failure import Failure, Kind
from gateway.commands import UsageError
from gateway.http.connection import Server
from gateway.http.routes import answer
from gateway.settings import Settings
from gateway.state import Gateway, Service

log = logging.getLogger("warmgate.server")

BACKLOG = 4096
LAST_WORDS_SECONDS = 5.0  # for what has been written to reach the callers


@contextlib.asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[Gateway]:
    """Leaving the block cuts off what is still in progress; `wind_down` first lets it finish."""
    gw = Gateway(settings)
    runner = web.ServerRunner(
        Server(partial(answer, gw), settings.caller_timeout), shutdown_timeout=LAST_WORDS_SECONDS
    )
    await runner.setup()
    tasks: list[asyncio.Task[None]] = []
    try:
        await asyncio.gather(gw.scheduler.start(), gw.drains.start(), gw.shared_limits.start())
        gw.url = await _listen(runner, settings.host, settings.port)
        tasks = [asyncio.create_task(_keep_running(service)) for service in gw.services]
        yield gw
    finally:
        gw.leaving = gw.aborting = gw.capacity.closed = True
        gw.watchdog.abort_all(Failure(Kind.UNAVAILABLE, "This gateway is shutting down."))
        await runner.cleanup()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(service.close() for service in gw.services))
        if gw.link:
            await gw.link.close()


async def wind_down(gw: Gateway, delay: float) -> None:
    """Fail /health, take requests for `delay` seconds more, then wait for those in progress."""
    gw.leaving = True
    log.info("shutting down", extra={"fields": {"in_progress": gw.capacity.requests}})
    await asyncio.sleep(delay)
    gw.capacity.closed = True
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(gw.settings.shutdown_timeout):
            while gw.capacity.requests:
                await asyncio.sleep(0.05)


async def _listen(runner: web.BaseRunner, host: str, port: int) -> str:
    try:
        await web.TCPSite(runner, host, port, backlog=BACKLOG).start()
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UsageError(f"cannot listen on {host}:{port}: {why}") from None
    return f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"


async def _keep_running(service: Service) -> None:
    """A fault in background work must not end that work for the life of the process."""
    task = asyncio.current_task()
    while not (task and task.cancelling()):  # an error raised on the way out hides the cancellation
        try:
            await service.run()
            return
        except Exception:
            log.exception("background work crashed", extra={"fields": {"part": type(service).__name__}})
            await asyncio.sleep(1)
