import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.simulated.cache import EVICTIONS, PrefixCache, block_keys


def keys(text, salt=""):
    """One block a letter."""
    return block_keys(text.encode(), 1, len(text), salt)


def filled(capacity, eviction, *texts):
    cache = PrefixCache(capacity, eviction)
    for text in texts:
        cache.store(keys(text), now=0)
    return cache


def test_a_block_matches_only_after_the_same_prefix_and_salt():
    cache = filled(10, "lru", "abcd")
    assert cache.match(keys("abcdef"), 0) == 4
    assert cache.match(keys("abXd"), 0) == 2
    assert cache.match(keys("abcd", salt="other"), 0) == 0


@pytest.mark.parametrize(("eviction", "victim"), [("fifo", "a"), ("lru", "b"), ("lfu", "c")])
def test_each_policy_picks_its_own_victim(eviction, victim):
    cache = filled(3, eviction, *"abbbcaa", "d")
    assert [text for text in "abcd" if not cache.match(keys(text), 0)] == [victim]


def test_random_eviction_can_take_any_leaf():
    caches = [filled(3, "random", *"abcd") for _ in range(200)]
    assert {text for cache in caches for text in "abcd" if not cache.match(keys(text), 0)} == set("abc")


def test_an_idle_block_expires_and_use_renews_it():
    cache = PrefixCache(10, idle_seconds=300)
    cache.store(keys("abcd"), now=0)
    cache.store(keys("ab"), now=200)
    assert [cache.match(keys("abcd"), now) for now in (300, 301, 501)] == [4, 2, 0]


@given(
    st.sampled_from(list(EVICTIONS)), st.integers(0, 8), st.lists(st.text("abc", max_size=10), max_size=60)
)
def test_the_cache_is_bounded_keeps_the_last_prompt_and_strands_no_block(eviction, capacity, texts):
    cache = PrefixCache(capacity, eviction)
    for text in texts:
        cache.store(keys(text), 0)
        assert cache.match(keys(text), 0) == min(len(text), capacity)
    reachable = {key for text in texts for key in keys(text)[: cache.match(keys(text), 0)]}
    assert len(reachable) == len(cache) <= capacity
