"""A fluid model of an engine: prompts are computed one at a time, and replies advance while none is."""

import heapq
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from itertools import count


@dataclass(frozen=True)
class Hardware:
    cache_tokens: int = 400_000
    tokens_per_second: float = 10_000  # of prefill, at the start of a prompt
    half_speed_tokens: int = 80_000
    token_seconds: float = 0.02  # of a reply
    stalled: float = 0.1  # the speed of replies during a prefill
    parallel: bool = False  # like a hosted API, where no request waits for another

    def prefill(self, start, end):
        return (end - start) * (1 + (start + end) / 2 / self.half_speed_tokens) / self.tokens_per_second


class Clock:
    def __init__(self):
        self.now, self._events, self._order = 1.0, [], count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run(self):
        while self._events:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)


class Engine:
    """A job has `spans`, the (identity, tokens) of its messages, `tokens`, `output`, `started` and `ended`.

    The cache holds whole messages. An identity stands for all that comes before its message too.
    """

    def __init__(self, clock, hardware):
        self.clock, self.hardware = clock, hardware
        self._cache, self._users, self._held = OrderedDict(), Counter(), 0
        self._queue, self._computing = deque(), 0
        self._replies, self._order = [], count()  # by the progress at which each ends
        self._progress, self._progress_at, self._version = 0.0, 0.0, 0

    def submit(self, job):
        self._queue.append(job)
        self._advance()

    def _advance(self, version=None):
        """Bring the replies up to now, start what can be, and wake when the next reply ends."""
        if version not in (None, self._version):
            return
        self._progress += (self.clock.now - self._progress_at) * self._pace()
        self._progress_at = self.clock.now
        while self._replies and self._replies[0][0] <= self._progress + 1e-6:
            self._end(heapq.heappop(self._replies)[2])
        while self._queue and (self.hardware.parallel or not self._computing):
            self._begin(self._queue.popleft())
        self._version += 1
        if self._replies:
            left = self._replies[0][0] - self._progress
            self.clock.after(left / self._pace(), self._advance, self._version)

    def _pace(self):
        stalled = self._computing and not self.hardware.parallel
        return (self.hardware.stalled if stalled else 1) / self.hardware.token_seconds

    def _begin(self, job):
        job.cached, hit = 0, True
        for identity, tokens in job.spans:
            hit = hit and (identity in self._cache or self._users[identity] > 0)
            job.cached += tokens * hit
            if not self._users[identity]:
                self._held += tokens - self._cache.pop(identity, 0)
            self._users[identity] += 1
        while self._cache and self._held > self.hardware.cache_tokens:
            self._held -= self._cache.popitem(last=False)[1]
        self._computing += 1
        seconds = self.hardware.token_seconds + self.hardware.prefill(job.cached, job.tokens)
        self.clock.after(seconds, self._computed, job)

    def _computed(self, job):
        self._advance()
        self._computing -= 1
        heapq.heappush(self._replies, (self._progress + job.output, next(self._order), job))
        job.started()
        self._advance()

    def _end(self, job):
        for identity, tokens in reversed(job.spans):
            self._users[identity] -= 1
            if not self._users[identity]:
                del self._users[identity]
                self._cache[identity] = tokens
        job.ended()
