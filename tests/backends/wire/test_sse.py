import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.failure import Failure
from backends.wire import sse
from backends.wire.sse import SseDecoder

ATOMS = [
    b"data:",
    b"data: ",
    b"event: x",
    b":",
    b" ",
    b"\n",
    b"\n\n",
    b"\r",
    b"\r\n",
    b"{}",
    b"\xe9\x9b",
    b"\x0b",
]


def decoded(*reads):
    decoder = SseDecoder()
    return [event for read in reads for event in decoder.feed(read)] + decoder.close()


def plainly(stream):
    """The format's rules, with no regard for speed."""
    events, data = [], []
    for line in [*re.split(rb"\r\n|\r|\n", stream), b""]:
        if line.startswith(b"data:"):
            data.append(line[5:].removeprefix(b" "))
        elif not line:
            events.append(b"\n".join(data))
            data = []
    return list(filter(None, events))


@given(st.lists(st.lists(st.sampled_from(ATOMS) | st.binary(max_size=2), max_size=6).map(b"".join)))
def test_any_bytes_split_anywhere_give_the_events_that_the_format_defines(reads):
    stream = b"".join(reads)
    assert (
        decoded(*reads) == decoded(stream) == decoded(*(bytes([byte]) for byte in stream)) == plainly(stream)
    )


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_an_event_is_given_as_soon_as_its_blank_line_comes(end):
    assert SseDecoder().feed(
        end.join([b": hi", b"", b"id: 1", b"data:a", b": data: no", b"data: b", b"", b""])
    ) == [b"a\nb"]


def test_older_llama_cpp_sends_an_error_as_a_field_of_its_own():
    assert decoded(b'error: {"code":500}\n\n') == [b'{"error": {"code":500}}']


@pytest.mark.parametrize("reads", [[b"data: " + b"x" * 200 + b"\n\n"], [b"x"] * 200, [b"data: x\n"] * 200])
def test_an_event_has_a_largest_size(reads, monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 100)
    assert len(decoded(b"data: x\n\n" * 200)) == 200
    with pytest.raises(Failure, match="event over"):
        decoded(*reads)
