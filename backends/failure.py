"""Why a request was not served. Status, retry and a backend's health all follow from one classification."""

from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    """Each kind's name in statistics, and its HTTP status."""

    INVALID_REQUEST = "invalid_request", 400
    CONTEXT_OVERFLOW = "context_overflow", 400
    UNAUTHENTICATED = "unauthenticated", 401
    FORBIDDEN = "forbidden", 403
    NOT_FOUND = "not_found", 404
    MODEL_NOT_FOUND = "model_not_found", 404
    METHOD_NOT_ALLOWED = "method_not_allowed", 405
    REQUEST_TIMEOUT = "request_timeout", 408
    TOO_LARGE = "too_large", 413
    UNSUPPORTED_ENCODING = "unsupported_encoding", 415
    RATE_LIMITED = "rate_limited", 429
    INTERNAL = "internal", 500
    UNSUPPORTED = "unsupported", 501
    BACKEND_ERROR = "backend_error", 502  # it answered, with an error or with nonsense
    UNREACHABLE = "unreachable", 502  # no connection could be made
    BROKEN = "broken", 502  # the connection or the stream ended early
    OVERLOADED = "overloaded", 503  # an engine says so
    UNAVAILABLE = "unavailable", 503  # the gateway has no backend, no room or no Redis for it
    TIMEOUT = "timeout", 504

    def __init__(self, label: str, status: int) -> None:
        self.label = label
        self.status = status


class Overflow(NamedTuple):
    """What an engine said of a request that does not fit its context; None where it did not say."""

    limit: int | None = None
    prompt_tokens: int | None = None


class Failure(Exception):
    """The message is for the caller. An engine's may quote the prompt, so it is never logged."""

    engine_status: int | None = None  # where an engine answered with it

    def __init__(
        self,
        kind: Kind,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after: float | None = None,
        overflow: Overflow | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.param = param
        self.code = code  # overrides the dialect's usual code for this kind
        self.retry_after = retry_after
        self.overflow = overflow

    @property
    def retryable(self) -> bool:
        """Whether another backend might serve the same request."""
        return self.kind.status >= 502 or self.kind is Kind.RATE_LIMITED
