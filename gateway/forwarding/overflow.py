"""What is left of an engine's context, once it has refused a request as too long."""

import contextlib

import msgspec
from msgspec import Raw

from backends.backend import Backend
from backends.failure import Failure, Overflow
from gateway.dialects.base import Call

FEWEST_BYTES_PER_TOKEN = 3  # a cautious guess, used only to choose an output limit


async def room_left(failure: Failure, call: Call, body: bytes, backend: Backend, model: str) -> int | None:
    """The output limit to send the call again with, if that can cure it.

    Also completes the failure's figures from the tokenizer: clients shorten their history by them.
    """
    if not call.fits_output:
        return None
    limit, prompt = failure.overflow or Overflow()
    limit = limit or backend.models.get(model)
    if prompt is None:
        with contextlib.suppress(Failure):
            request = msgspec.json.decode(body, type=dict[str, Raw])
            prompt = (await backend.kind.tokenize(backend.endpoint, request)).count
    failure.overflow = Overflow(limit, prompt)
    if limit is None or call.max_tokens is None:
        return None
    room = limit - (prompt or len(body) // FEWEST_BYTES_PER_TOKEN)
    return room if 0 < room < call.max_tokens else None
