"""Gives each uncached token of a reply its cause.

Past what the engine read from cache, a prompt has three stretches: what this backend had been sent before,
what only another had, and what none had. `placement` explains the first two. In the third, text that a
related prompt held in another place is put down to the first difference between the two; the rest is new.
"""

from collections.abc import Sequence

from routing.fingerprint import BLOCK_BYTES, Fingerprint, Piece
from routing.misses.causes import Miss
from routing.misses.changes import common_start, first_change, repeated, shared_prefix
from routing.misses.placement import SLACK_TOKENS, Habits, sent_elsewhere, sent_here
from routing.misses.relatives import Relatives, akin
from routing.misses.shape import Shape
from routing.ticket import Ticket

# Unrelated prompts share a greeting or a stock question, which is no reason to blame their callers.
CHANCE_BYTES = 64
CHANCE_SHARE = 0.2
SURE_BYTES = 2048

Suspect = tuple[Shape, int]  # an earlier prompt, and how many of the new one's pieces to look for in it


class Diagnoser:
    def __init__(self) -> None:
        self._relatives = Relatives()

    def explain(
        self, new: Shape, prompt: Fingerprint, ticket: Ticket, cached: int, habits: Habits
    ) -> tuple[list[Miss], Shape | None]:
        """The misses other than `first_seen`, which is the rest; and the conversation's previous turn."""
        pieces, known = prompt.pieces, ticket.known
        parent, cousins = self._relatives.by_messages(new, pieces, ticket)
        previous = parent if parent and not parent.continued and parent.size < new.size else None
        misses = _misplaced(new, prompt, ticket, cached, habits, parent)

        if previous or ticket.next_turn:
            # It follows its own conversation. Others that run the same script are no evidence of a change.
            length = len(pieces) - new.first_message
            suspects = [_by_start(old, new) for old, _ in cousins if len(old.messages) < length]
        else:
            suspects = cousins
            if known < new.opening_size:
                suspects += [_by_start(old, new) for old in self._relatives.by_opening(new) if akin(old, new)]

        if suspects:
            accounted = cached + sum([miss.tokens for miss in misses])
            if found := _changed(new, pieces, suspects, known, accounted):
                miss, (old, upto) = found
                misses.append(miss)
                if not old.continued and upto < len(pieces) and old.digests[-1] == new.digests[upto - 1]:
                    previous = old
        if previous:
            previous.continued = True
        self._relatives.remember(new)
        return misses, previous


def _misplaced(
    new: Shape, prompt: Fingerprint, ticket: Ticket, cached: int, habits: Habits, parent: Shape | None
) -> list[Miss]:
    misses = []
    here, doubt = _tokens_in(ticket.known_here, new, parent)
    if here - cached > SLACK_TOKENS + doubt and (miss := sent_here(ticket, habits, cached, here, doubt)):
        misses.append(miss)
    if ticket.known > ticket.known_here:
        anywhere, _ = _tokens_in(ticket.known, new, parent)
        if miss := sent_elsewhere(ticket, prompt.cache_key is not None, anywhere - max(here, cached)):
            misses.append(miss)
    return misses


def _tokens_in(prefix: int, new: Shape, parent: Shape | None) -> tuple[int, int]:
    """The tokens in a prompt's first bytes, and by how many that may be too high."""
    if prefix >= new.size:
        return new.tokens, 0
    if parent and prefix and abs(parent.size - prefix) < BLOCK_BYTES and parent.tokens <= new.tokens:
        return parent.tokens * min(prefix, parent.size) // parent.size, 0
    # Text is uneven: code, digits and pictures have far more or fewer tokens to the byte than prose.
    tokens = new.tokens * prefix // new.size
    return tokens, min(tokens // 2, max(new.tokens - tokens, (new.size - prefix) // 4))


def _by_start(old: Shape, new: Shape) -> Suspect:
    return old, new.first_message + common_start(old.messages, new.messages)


def _changed(
    new: Shape, pieces: Sequence[Piece], suspects: list[Suspect], known: int, accounted: int
) -> tuple[Miss, Suspect] | None:
    """The change that lost the most, if it lost more than chance explains."""
    start = max(known, new.size * accounted // new.tokens)

    def lost(old: Shape, upto: int) -> int:
        if old.seed != new.seed and old.model == new.model:
            return 0  # the caller's own salt keeps them apart
        return repeated(old, new, pieces[:upto], max(start, shared_prefix(old, new, pieces)))

    most, suspect = max(((lost(*each), each) for each in suspects), key=lambda pair: pair[0])
    if most < min(SURE_BYTES, max(CHANCE_BYTES, CHANCE_SHARE * (new.size - start))):
        return None
    change = first_change(suspect[0], new)
    tokens = min(new.tokens * most // new.size, new.tokens - accounted)
    return (Miss(*change, tokens), suspect) if change and tokens else None
