"""The top-level fields of an engine's request."""

from typing import Any

from msgspec import json

from gateway.dialects.base import Rendering

_encode = json.Encoder().encode


def render(fields: dict[str, Any], rendering: Rendering) -> bytes:
    """The caller's fields under the gateway's. Each name comes once, so no parser can prefer the caller's."""
    fields = {**fields, "model": rendering.model}
    if rendering.cache_salt is None:
        fields.pop("cache_salt", None)
    else:
        fields["cache_salt"] = rendering.cache_salt
    if rendering.max_tokens is not None:
        fields["max_tokens"] = rendering.max_tokens
    if rendering.extra:
        fields.update(rendering.extra)
    return _encode(fields)
