"""The commonest reply, in one write: aiohttp's general `Response` takes 7% of a short request's CPU."""

from collections.abc import Mapping

from aiohttp import HttpVersion11, web


class Whole(web.StreamResponse):
    """A 200 to a POST on a lasting HTTP/1.1 connection. It has only what aiohttp's server asks of a reply."""

    keep_alive = True

    def __init__(self, headers: Mapping[str, str], body: bytes) -> None:
        """The headers must be the gateway's own: nothing checks them here."""
        fields = "\r\n".join(map(": ".join, headers.items()))
        self._bytes = f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n{fields}\r\n\r\n".encode() + body

    @staticmethod
    def suits(http: web.BaseRequest) -> bool:
        return http.method == "POST" and http.keep_alive and http.version == HttpVersion11

    async def prepare(self, request: web.BaseRequest) -> None:
        transport = request.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError
        transport.write(self._bytes)
        if request.protocol.writing_paused:
            await request.writer.drain()

    async def write_eof(self, data: bytes = b"") -> None:
        """All is written."""
