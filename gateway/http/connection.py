"""aiohttp's low-level server, set up for a gateway."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from aiohttp import StreamReader, web

ANSWER_SECONDS = 0.05  # to tell a caller who has stopped sending that its body was cut

# aiohttp quotes a malformed request in its log, credentials and all.
_unlogged = logging.Logger("aiohttp.server", logging.CRITICAL + 1)


class Connection(web.RequestHandler):
    """A caller that closes its sending half has hung up, but is first told if its body was cut."""

    sent_all = False
    receiving: StreamReader | None = None

    def eof_received(self) -> bool:  # type: ignore[override]
        self.sent_all = True
        if self.receiving:
            self.receiving.set_exception(EOFError())
        if self.transport:
            asyncio.get_running_loop().call_later(ANSWER_SECONDS, self.transport.close)
        return True


class Server(web.Server):
    def __init__(
        self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], idle_seconds: float
    ) -> None:
        super().__init__(handler, handler_cancellation=True)
        self._idle_seconds = idle_seconds

    def __call__(self) -> Connection:
        return Connection(
            self,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=self._idle_seconds,
            logger=_unlogged,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
        )
