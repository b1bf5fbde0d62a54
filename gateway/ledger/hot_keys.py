"""The busiest routing keys of the last minute, in bounded memory."""

from collections import deque
from collections.abc import Iterable
from heapq import nlargest

from msgspec import Struct
from msgspec.structs import replace

from gateway.ledger.outcome import Outcome
from routing.ticket import Reason

WINDOW_SECONDS = 60
SLOT_SECONDS = 5
MOST_TRACKED = 2048  # in the current slot; past this, the busiest eighth are kept
MOST_KEPT = 32  # of each past slot
MOST_SHOWN = 20
LABEL_CHARACTERS = 80
SPILL = Reason.SPILL  # an enum's members are slow to look up


class HotKey(Struct):
    id: str
    cache_key: str | None
    model: str
    tenant: str
    key: str
    rate: int = 0  # requests in the window
    spilled: int = 0  # those of them that left its home
    prompt_tokens: int = 0
    cached_tokens: int = 0
    backends: list[str] = []


class _Seen(Struct, gc=False):
    cache_key: str | None
    model: str
    tenant: str
    key: str
    backends: tuple[str, ...]
    requests: int
    spilled: int
    prompt_tokens: int
    cached_tokens: int


class HotKeys:
    def __init__(self) -> None:
        self._current: dict[int, _Seen] = {}
        self._slot = 0
        self._past: deque[tuple[int, list[HotKey]]] = deque()

    def count(self, outcome: Outcome) -> None:
        prompt, ticket, usage = outcome.prompt, outcome.ticket, outcome.usage
        if prompt is None or ticket is None or usage is None or not prompt.size:
            return
        spilled = ticket.reason is SPILL
        if seen := self._current.get(prompt.key):
            seen.requests += 1
            seen.spilled += spilled
            seen.prompt_tokens += usage.prompt
            seen.cached_tokens += usage.cached
            if outcome.backend not in seen.backends:
                seen.backends += (outcome.backend,)
            return
        if len(self._current) >= MOST_TRACKED:
            self._current = {key: self._current[key] for key in self._busiest(MOST_TRACKED // 8)}
        label = prompt.cache_key and prompt.cache_key[:LABEL_CHARACTERS]
        self._current[prompt.key] = _Seen(
            label, outcome.model, outcome.tenant, outcome.key, (outcome.backend,),
            1, spilled, usage.prompt, usage.cached,
        )  # fmt: skip

    def advance(self, now: float) -> None:
        slot = int(now // SLOT_SECONDS)
        if slot != self._slot:
            self._past.append((self._slot, self._latest()))
            self._current, self._slot = {}, slot
            while self._past and self._past[0][0] < slot - WINDOW_SECONDS // SLOT_SECONDS:
                self._past.popleft()

    def hottest(self) -> list[HotKey]:
        return merged([*(keys for _, keys in self._past), self._latest()])

    def _busiest(self, count: int) -> list[int]:
        requests = {key: seen.requests for key, seen in self._current.items()}
        return sorted(requests, key=requests.__getitem__)[-count:]

    def _latest(self) -> list[HotKey]:
        return [_hot_key(key, self._current[key]) for key in self._busiest(MOST_KEPT)]


def _hot_key(key: int, seen: _Seen) -> HotKey:
    # A header may hold bytes that are not UTF-8, and JSON half of a surrogate pair.
    label = seen.cache_key and seen.cache_key.encode(errors="replace").decode()
    counts = seen.requests, int(seen.spilled), seen.prompt_tokens, seen.cached_tokens
    return HotKey(f"{key:016x}", label, seen.model, seen.tenant, seen.key, *counts, list(seen.backends))


def merged(lists: Iterable[list[HotKey]]) -> list[HotKey]:
    """The busiest keys over several slots or gateways."""
    parts: dict[str, list[HotKey]] = {}
    for keys in lists:
        for each in keys:
            parts.setdefault(each.id, []).append(each)
    busiest = nlargest(MOST_SHOWN, sorted(parts), key=lambda id: sum([each.rate for each in parts[id]]))
    return [_sum(parts[id]) for id in busiest]


def _sum(parts: list[HotKey]) -> HotKey:
    return replace(
        parts[-1],
        rate=sum(each.rate for each in parts),
        spilled=sum(each.spilled for each in parts),
        prompt_tokens=sum(each.prompt_tokens for each in parts),
        cached_tokens=sum(each.cached_tokens for each in parts),
        backends=sorted({backend for each in parts for backend in each.backends}),
    )
