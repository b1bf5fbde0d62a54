"""What every relay does with a backend's stream, whatever it writes for the caller."""

from abc import abstractmethod

from msgspec import DecodeError, Raw, json

from backends.failure import Failure, Kind
from backends.wire.chunks import DONE
from backends.wire.sse import SseDecoder
from gateway.dialects.base import Relay


class EventRelay(Relay):
    """Subclasses append to `_out`, and the bytes of one read leave together."""

    def __init__(self) -> None:
        self._out: list[bytes] = []
        self.restart()

    def restart(self) -> None:
        self._sse = SseDecoder()
        self._out.clear()
        self.failure = None

    def feed(self, data: bytes) -> bytes:
        return self._run(data)

    def close(self) -> bytes:
        return self._run(None)

    def _run(self, data: bytes | None) -> bytes:
        if self.failure is not None:
            raise self.failure
        if self.finished:
            return b""
        try:
            for event in self._unterminated() if data is None else self._sse.feed(data):
                if event.strip() == DONE:
                    self._end()
                    break
                self._take(event)
            else:
                if data is None:
                    self._end()
        except Failure as failure:
            self.failure = failure
            # What came before the error leaves first, as it would have in a read of its own.
            if not self._out or data is None:
                raise
        return self._flush()

    def _unterminated(self) -> list[bytes]:
        """A last event with no blank line after it counts only if it is whole."""
        events = self._sse.close()
        try:
            return [event for event in events if event.strip() == DONE or json.decode(event, type=Raw)]
        except (DecodeError, RecursionError):
            return []

    def _end(self) -> None:
        if not self._complete():
            raise Failure(Kind.BROKEN, "The backend's stream ended before its reply did.")
        self._finish()
        self.finished = True

    def _flush(self) -> bytes:
        out = b"".join(self._out)
        self._out.clear()
        return out

    @abstractmethod
    def _take(self, event: bytes) -> None: ...

    @abstractmethod
    def _complete(self) -> bool:
        """Whether the backend has given a reason for finishing."""

    @abstractmethod
    def _finish(self) -> None:
        """Write the closing events."""
