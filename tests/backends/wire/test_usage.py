import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.wire.usage import Counted, Usage, read_usage, usage_of

COUNTS = {"prompt_tokens": 100, "completion_tokens": 7}
TIMINGS = {"cache_n": 60, "prompt_n": 40, "predicted_n": 7, "prompt_ms": 1.5}


def details(**figures):
    return {"usage": {**COUNTS, "prompt_tokens_details": figures}}


@pytest.mark.parametrize(
    ("reply", "usage"),
    [
        ({}, None),
        ({"usage": None}, None),
        ({"usage": COUNTS}, Usage(100, 7)),
        (details(cached_tokens=0), Usage(100, 7, reported=True)),
        (details(cached_tokens=60.0, created_cache_tokens=30), Usage(100, 7, 60, 30, 0, True, True)),
        (details(cached_tokens=60, cache_creation_tokens=90), Usage(100, 7, 60, 40, 0, True, True)),
        (details(cache_creation_tokens=0), Usage(100, 7, reports_writes=True)),
        ({"usage": {**COUNTS, "prompt_cache_hit_tokens": 60}}, Usage(100, 7, 60, reported=True)),
        ({"usage": {**COUNTS, "reasoning_tokens": 3}}, Usage(100, 7, reasoning=3)),
        ({"usage": COUNTS, "timings": TIMINGS}, Usage(100, 7, 60, reported=True)),
        ({"timings": TIMINGS}, Usage(100, 7, 60, reported=True)),
        ({"usage": {"total_tokens": 12}}, Usage(12)),
    ],
)
def test_every_spelling(reply, usage):
    assert read_usage(json.dumps(reply).encode()) == usage


@pytest.mark.parametrize("cache", [{"timings": TIMINGS}, details(cached_tokens=60)])
@pytest.mark.parametrize("step", [1, -1])
def test_a_streams_figures_may_come_in_different_chunks(cache, step):
    usage = None
    for chunk in [cache, {"usage": COUNTS}][::step]:
        usage = usage_of(msgspec.convert(chunk, Counted), usage)
    assert usage == Usage(100, 7, 60, reported=True)


@given(st.lists(st.none() | st.integers(-5, 200) | st.integers(), min_size=5, max_size=5))
def test_any_figures_are_clamped(figures):
    prompt, output, cached, written, reasoning = figures
    counts = {"prompt_tokens": prompt, "completion_tokens": output, "reasoning_tokens": reasoning}
    counts["prompt_tokens_details"] = {"cached_tokens": cached, "cache_write_tokens": written}
    usage = read_usage(json.dumps({"usage": counts}).encode())
    assert 0 <= usage.cached <= usage.cached + usage.written <= usage.prompt <= 2**31
    assert 0 <= usage.reasoning <= usage.output <= 2**31
