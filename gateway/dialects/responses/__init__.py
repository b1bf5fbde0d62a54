"""OpenAI's Responses API."""

from gateway.dialects.base import Dialect
from gateway.dialects.errors import openai_error
from gateway.dialects.responses.call import CountCall, ResponsesCall

DIALECT = Dialect("responses", ResponsesCall, openai_error)
COUNT = Dialect("responses", CountCall, openai_error)


def count_reply(tokens: int) -> bytes:
    return b'{"object":"response.input_tokens","input_tokens":%d}' % tokens
