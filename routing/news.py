"""What gateways tell each other. It holds hashes, lengths and times, and nothing of a prompt's text."""

from msgspec import Struct


class Event(Struct, array_like=True, gc=False):
    at: float  # on the sender's clock


class Sent(Event, tag=0):
    number: int
    target: str
    path: bytes
    size: int
    key: int
    least_fork: int
    streamed: bool
    priority: int


class Started(Event, tag=1):
    number: int


class Figures(Struct, array_like=True, gc=False):
    prompt: int
    cached: int
    output: int
    reported: bool


class Ended(Event, tag=2):
    number: int
    served: bool
    counts: Figures | None


class Restarted(Event, tag=3):
    target: str


class Alive(Event, tag=4):
    """The sender's requests in flight, which mends the loss of any other event."""

    numbers: list[int]


News = Sent | Started | Ended | Restarted | Alive
