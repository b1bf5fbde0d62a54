"""A ticket, with what the router keeps of its request."""

from routing.model.cache import Cache, Slot
from routing.model.returns import Awaited
from routing.model.target import Target
from routing.ticket import Ticket


class Flight(Ticket, eq=False):
    path: bytes = b""
    size: int = 0
    key: int = 0
    least_fork: int = 0  # a shorter match leaves it to its key
    streamed: bool = False
    priority: int = 0
    number: int = 0
    pool: tuple[str, ...] = ()  # empty for another gateway's request
    arrived_at: float = 0

    on: Target | None = None  # where it is, or would go if it were not held; None once it has ended
    seconds: float = 0  # of prefill there, by forecast
    rank: float = 0  # its place among the held requests of its priority
    joined: bool = False  # it waits, or has waited, for another request to compute its prefix

    # Once it is sent.
    cache: Cache | None = None
    warm: float = 0  # the bytes believed to be cached
    slot: Slot | None = None  # that the last of them were in
    awaited: Awaited | None = None
    studied: bool = False  # its text is pinned while it runs, and its reply is learnt from
    ahead: float = 0  # the prefill sent before it, in bytes' worth, so that a change of speed leaves it true
    sent_at: float = 0
    first_token_at: float = 0
