"""A ticket, with what the router keeps of its request."""

from routing.model.cache import Cache, Slot
from routing.model.returns import Habit
from routing.model.target import Target
from routing.ticket import Ticket


class Flight(Ticket, eq=False):
    path: bytes = b""
    size: int = 0
    key: int = 0
    least_fork: int = 0  # a match that is shorter leaves it to its key
    streamed: bool = False
    priority: int = 0
    pool: tuple[str, ...] = ()
    number: int = 0
    arrived_at: float = 0

    # While it is held.
    rank: float = 0  # its place among those of its priority
    joined: bool = False  # it has waited for another to compute its prefix

    # Once it has a target.
    on: Target | None = None
    cache: Cache | None = None
    seconds: float = 0  # of prefill, by forecast
    warm: float = 0  # the bytes believed to be cached
    slot: Slot | None = None  # that the last of them were in
    habit: Habit | None = None
    ahead: float = 0  # the prefill before it, in bytes' worth
    sent_at: float = 0
    first_token_at: float = 0
