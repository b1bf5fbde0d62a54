"""Why text that the fleet had been sent before was not a hit."""

from math import gcd

from routing.misses.causes import Cause, Miss
from routing.ticket import Reason, Ticket

SLACK_TOKENS = 48  # a chat template's own tokens, and a small block's remainder
WORTH_NAMING_TOKENS = 256  # less is a block's remainder, or a prefix too short to be routed by
USUAL_MINIMUM_TOKENS = 1024  # of engines that have a minimum; assumed until a shorter hit is seen
LARGEST_BLOCK_TOKENS = 4096


class Habits:
    """What one backend's replies have shown of its cache."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.minimum = USUAL_MINIMUM_TOKENS
        self.step = 0  # all its hits are multiples of this
        self._reports: bool | None = None

    def learn(self, cached: int) -> None:
        self._reports = True
        self.step = gcd(self.step, cached)
        if 0 < cached < self.minimum:
            self.minimum = cached

    def keeps_silent(self, misses: list[Miss]) -> bool:
        """Whether a reply with no figure for cached tokens may hide a hit, given its misses if it does not.

        Some engines leave out a zero. So no figure means none, until a backend that has never given one
        passes over a prefix that it was sent.
        """
        if self._reports is None and any(
            miss.cause in (Cause.EVICTED, Cause.BELOW_MINIMUM) for miss in misses
        ):
            self._reports = False
        return self._reports is False


def sent_here(ticket: Ticket, habits: Habits, cached: int, known: int, doubt: int) -> Miss | None:
    """The backend had been sent the first `known` tokens, or up to `doubt` fewer, and read `cached`."""
    gap = known - cached
    if cached and gap < WORTH_NAMING_TOKENS:
        return None
    if ticket.lost:
        return Miss(Cause.BACKEND_DOWN, "", gap)
    if cached:
        block = ticket.block_tokens or min(habits.step, LARGEST_BLOCK_TOKENS)
        too_short = gap < block + SLACK_TOKENS + doubt
    else:
        too_short = gap < max(ticket.block_tokens, habits.minimum)
    return Miss(Cause.BELOW_MINIMUM if too_short else Cause.EVICTED, habits.backend, gap)


def sent_elsewhere(ticket: Ticket, has_cache_key: bool, tokens: int) -> Miss | None:
    """Another backend had been sent `tokens` more of the prompt than this one."""
    if tokens < WORTH_NAMING_TOKENS:
        return None
    if ticket.lost or ticket.reason is Reason.FAILOVER:
        return Miss(Cause.BACKEND_DOWN, "", tokens)
    if not ticket.next_turn:
        if ticket.reason is Reason.SPILL or ticket.spread > 1:
            return Miss(Cause.SPILLED, "", tokens)
        if ticket.reason is Reason.HOME and has_cache_key:
            return None  # the caller's key asked for a home of its own, where this text is new
    return Miss(Cause.REROUTED, str(ticket.reason), tokens)
