"""The ledger's face to the rest of the gateway."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from gateway.ledger.outcome import Outcome
from gateway.ledger.prices import Price
from routing.comparison import Comparison
from routing.fingerprint import Fingerprint


class Ledger:
    def __init__(
        self,
        link: Any,
        prices: Mapping[str, Price],
        usage_log: str | None,
        backends: Callable[[], Any],
        scheduler: Any,
    ) -> None:
        self._total: Counter[str] = Counter(requests=0, prompt_tokens=0, cached_tokens=0)

    def configure(self, prices: Mapping[str, Price]) -> None: ...

    def record(self, outcome: Outcome) -> None:
        self._total["requests"] += outcome.answered
        if outcome.usage:
            self._total["prompt_tokens"] += outcome.usage.prompt
            self._total["cached_tokens"] += outcome.usage.cached

    def compare(self, tenant: str, reply_id: str, prompt: Fingerprint, model: str) -> Comparison:
        return Comparison("unavailable")

    async def stats(self, query: Mapping[str, str]) -> bytes:
        rate = self._total["cached_tokens"] / (self._total["prompt_tokens"] or 1)
        return msgspec.json.encode({"total": {**self._total, "hit_rate": rate}, "misses": {}})

    def metrics(self) -> bytes:
        return b""

    async def run(self) -> None:
        await asyncio.Future()

    async def close(self) -> None: ...
