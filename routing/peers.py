"""Applies other gateways' news, so that their requests count here as if this one had sent them."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from routing.flight import Flight
from routing.news import Alive, Ended, News, Restarted, Sent, Started
from routing.router import Router

SILENCE_SECONDS = 3.0  # after which a gateway's requests are taken to have died with it


class _Peer(Struct):
    heard_at: float
    flights: dict[int, Flight] = {}  # by their numbers there


class Peers:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._peers: dict[str, _Peer] = {}

    def hear(self, sender: str, events: Iterable[News], offset: float, past: bool = False) -> None:
        """`offset` turns the sender's times into ours. `past` news is from before this gateway began."""
        router = self._router
        peer = self._peers.setdefault(sender, _Peer(0))
        for event in events:
            now = peer.heard_at = event.at + offset
            match event:
                case Sent() if event.number not in peer.flights:
                    peer.flights[event.number] = router.adopt(event, now)
                case Started() if flight := peer.flights.get(event.number):
                    router.first_token(flight, now)
                case Ended() if flight := peer.flights.pop(event.number, None):
                    router.finish(flight, event.counts, event.served, now, event.called_tool)
                case Restarted() if past:  # a running gateway sees a restart for itself
                    router.fleet.restarted(event.target)
                case Alive():
                    self._end(peer, peer.flights.keys() - event.numbers, now)

    def expire(self, now: float) -> None:
        for sender, peer in list(self._peers.items()):
            if now - peer.heard_at > SILENCE_SECONDS:
                self._end(peer, list(peer.flights), now)
                del self._peers[sender]

    def _end(self, peer: _Peer, numbers: Collection[int], now: float) -> None:
        for number in numbers:
            self._router.finish(peer.flights.pop(number), None, True, now)
