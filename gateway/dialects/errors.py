"""Failures in OpenAI's envelope, which Chat, Responses and the pass-through endpoints share."""

from msgspec import json

from backends.failure import Failure, Kind

_CODES = {
    Kind.CONTEXT_OVERFLOW: "context_length_exceeded",
    Kind.UNAUTHENTICATED: "invalid_api_key",
    Kind.MODEL_NOT_FOUND: "model_not_found",
    Kind.TOO_LARGE: "request_too_large",
    Kind.RATE_LIMITED: "rate_limit_exceeded",
    Kind.OVERLOADED: "server_is_overloaded",
    Kind.UNAVAILABLE: "server_is_overloaded",
}


def openai_fields(failure: Failure) -> dict[str, str | None]:
    status = failure.kind.status
    family = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else None
    code = failure.code or _CODES.get(failure.kind) or family
    kind = family or "invalid_request_error"
    return {"message": failure.message, "type": kind, "param": failure.param, "code": code}


def openai_error(failure: Failure, request_id: str) -> tuple[int, bytes]:
    return failure.kind.status, json.encode({"error": openai_fields(failure)})
