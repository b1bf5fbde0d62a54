"""The work of a request: wait for a slot, prefill what is not cached, then decode."""

import asyncio
import itertools
import re
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass

from backends.simulated.answers import Answer, simulated_answer
from backends.simulated.cache import PrefixCache, block_keys
from backends.simulated.profiles import PROFILES
from backends.simulated.request import TOKEN_BYTES, Request, render

PREFILL_TOKENS_PER_SECOND = 10_000
DECODE_TOKENS_PER_SECOND = 100
SLOTS = 256


@dataclass(frozen=True)
class Options:
    profile: str = "vllm"
    model: str = "sim"
    eviction: str = "lru"
    cache_tokens: int = 500_000
    context_tokens: int | None = None  # the profile's, unless given
    speed: float = 1  # divides every delay, so math.inf leaves none
    answer: Callable[[Request], Answer] = simulated_answer


class Refusal(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


@dataclass(eq=False)
class Job:
    """One request. Its cache figures are filled in by its prefill."""

    text: bytes
    salt: str
    tool: str | None
    words: list[str]  # each is one output token
    finish_reason: str
    cached_tokens: int = 0
    written_tokens: int = 0

    @property
    def prompt_tokens(self) -> int:
        return len(self.text) // TOKEN_BYTES


@dataclass
class Counters:
    finished: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


class Engine:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.profile = PROFILES[options.profile]
        self.context_tokens = options.context_tokens or self.profile.context_tokens
        blocks = options.cache_tokens // self.profile.block_tokens
        self.cache = PrefixCache(blocks, options.eviction, self.profile.idle_seconds)
        self.counters = Counters()
        self.accepted: set[Job] = set()  # waiting or running
        self.running: set[Job] = set()
        self._slots = asyncio.Semaphore(SLOTS)
        self._prefilling = asyncio.Lock()

    def accept(self, request: Request) -> Job:
        if request.n not in (None, 1):
            raise Refusal("n: a simulated engine writes only one choice.")
        text = render(request, self.profile)
        if not text:
            raise Refusal("The prompt cannot be empty.")
        room = self._room(len(text) // TOKEN_BYTES, request.output_limit or 0)
        limit = request.output_limit or room
        answer = self.options.answer(request)
        words = re.findall(r"\S+|\s+\S*", answer.text)
        if request.ignore_eos:
            words = list(itertools.islice(itertools.cycle([*words, "\n"]), limit + 1))
        finish_reason = "length" if len(words) > limit else "tool_calls" if answer.tool else "stop"
        return Job(text, request.cache_salt or "", answer.tool, words[:limit], finish_reason)

    async def run(self, job: Job) -> AsyncGenerator[str, None]:
        """Yield the reply's tokens as they fall due. Closing or cancelling it frees all it holds."""
        async with AsyncExitStack() as held:
            held.enter_context(_member(self.accepted, job))
            await held.enter_async_context(self._slots)
            # One prefill at a time, in order of arrival: a miss delays everyone behind it.
            async with self._prefilling:
                held.enter_context(_member(self.running, job))
                await self._prefill(job)
            for word in job.words:
                self.counters.output_tokens += 1
                yield word
                await self._spend(1 / DECODE_TOKENS_PER_SECOND)
            self.counters.finished += 1

    def _room(self, prompt_tokens: int, wanted: int) -> int:
        """How many tokens fit after the prompt. Overflow is worded as vLLM words it."""
        limit = self.context_tokens
        if prompt_tokens + max(wanted, 1) <= limit:
            return limit - prompt_tokens
        if wanted > limit:
            raise Refusal(f"max_tokens={wanted} cannot be greater than max_model_len={limit}.")
        # vLLM stops counting at the first token that does not fit.
        counted = min(prompt_tokens, limit - wanted + 1)
        raise Refusal(
            f"This model's maximum context length is {limit} tokens. However, you requested {wanted} output "
            f"tokens and your prompt contains at least {counted} input tokens, for a total of at least "
            f"{counted + wanted} tokens."
        )

    async def _prefill(self, job: Job) -> None:
        profile, tokens = self.profile, job.prompt_tokens
        block_bytes = profile.block_tokens * TOKEN_BYTES
        keys = block_keys(job.text, block_bytes, profile.cacheable_blocks(tokens), job.salt)
        warm = self.cache.match(keys, time.monotonic())
        reused = profile.reusable_tokens(warm, tokens)
        await self._spend((tokens - reused) / PREFILL_TOKENS_PER_SECOND)
        self.cache.store(keys, time.monotonic())
        job.cached_tokens = profile.reported_tokens(reused, tokens)
        job.written_tokens = (min(len(keys), self.cache.capacity) - warm) * profile.block_tokens
        self.counters.prompt_tokens += tokens
        self.counters.cached_tokens += reused

    async def _spend(self, seconds: float) -> None:
        await asyncio.sleep(seconds / self.options.speed)


@contextmanager
def _member(jobs: set[Job], job: Job) -> Iterator[None]:
    jobs.add(job)
    try:
        yield
    finally:
        jobs.remove(job)
