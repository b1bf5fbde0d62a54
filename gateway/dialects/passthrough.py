"""Endpoints with nothing to translate."""

from backends.failure import Failure, Kind
from backends.wire.chunks import read_chunk
from backends.wire.usage import usage_of
from gateway.dialects.base import Dialect, Relay
from gateway.dialects.chat.forwarded import Completion, Forwarded
from gateway.dialects.errors import openai_error
from gateway.dialects.reading import invalid
from routing.fingerprint import Part, piece


class TextCompletion(Completion):
    path = "/v1/completions"

    def __init__(self, body: bytes, model: str | None, tenant: str = "") -> None:
        super().__init__(body, model, tenant)
        prompt = self._fields.get("prompt")
        if prompt is None:
            if "prompt_embeds" in self._fields:
                return
            raise invalid("prompt", "field required")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], (str, list)):
            prompt = prompt[0]  # a batch goes where its first prompt is warm
        if not isinstance(prompt, (str, list)):
            raise invalid("prompt", "expected a string or an array")
        text = prompt if isinstance(prompt, str) else ",".join(map(str, prompt))
        self.pieces = [piece(Part.MESSAGE, text.encode())] if text else []


class Pooling(Forwarded):
    """Embeddings and scores generate nothing, and have no prefix to route by."""

    def reply(self, body: bytes) -> bytes:
        if not body.lstrip().startswith(b"["):  # SGLang's reranker answers with a bare array
            self.usage = usage_of(read_chunk(body))
        return body

    def relay(self) -> Relay:
        raise Failure(Kind.INVALID_REQUEST, f"{self.path} does not stream.")


class Embeddings(Pooling):
    path = "/v1/embeddings"


class Rerank(Pooling):
    path = "/v1/rerank"


class Score(Pooling):
    path = "/v1/score"


COMPLETIONS = Dialect("completions", TextCompletion, openai_error)
EMBEDDINGS = Dialect("embeddings", Embeddings, openai_error)
RERANK = Dialect("rerank", Rerank, openai_error)
SCORE = Dialect("score", Score, openai_error)
