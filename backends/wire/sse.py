"""Server-sent events, from bytes split anywhere."""

from backends.failure import Failure, Kind

MAX_EVENT_BYTES = 16 * 2**20


class SseDecoder:
    """Stays in bytes, since a read can end inside a UTF-8 character, and scans each byte once."""

    __slots__ = ("_after_cr", "_data", "_line", "idle")

    def __init__(self) -> None:
        self.idle = True  # between events, with nothing held
        self._line = bytearray()
        self._data = bytearray()  # each line so far, and a line feed after it
        self._after_cr = False

    def feed(self, read: bytes) -> list[bytes]:
        """The data of each event that this read completes."""
        if self.idle and read[:6] == b"data: " and read[-2:] == b"\n\n":
            data = read[6:-2]
            if 10 not in data and 13 not in data and 0 < len(data) < MAX_EVENT_BYTES:
                return [data]
        events: list[bytes] = []
        for line in self._lines(read):
            if not line:
                if len(self._data) > 1:
                    events.append(bytes(self._data[:-1]))
                self._data.clear()
            elif line.startswith(b"data:"):
                self._data += b"%b\n" % line[5:].removeprefix(b" ")
            elif line.startswith(b"error:"):  # older llama.cpp
                self._data += b'{"error":%b}\n' % line[6:]
            self._check(len(self._data))
        self._check(len(self._data) + len(self._line))
        self.idle = not (self._line or self._data or self._after_cr)
        return events

    def close(self) -> list[bytes]:
        """The last event, if the stream ended without the blank line after it."""
        self._after_cr = False
        return self.feed(b"\n\n")

    def _lines(self, read: bytes) -> list[bytes]:
        if not read:
            return []
        if self._after_cr:
            read = read.removeprefix(b"\n")
        self._after_cr = read.endswith(b"\r")
        lines = read.splitlines()
        rest = lines.pop() if lines and read[-1] not in b"\r\n" else b""
        if lines and self._line:
            lines[0] = bytes(self._line + lines[0])
            self._line.clear()
        self._line += rest
        return lines

    @staticmethod
    def _check(size: int) -> None:
        if size > MAX_EVENT_BYTES:
            raise Failure(Kind.BACKEND_ERROR, f"The backend sent an event over {MAX_EVENT_BYTES >> 20} MiB.")
