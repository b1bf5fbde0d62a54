"""Chat Completions. The engine speaks it too, so a request keeps every field that it came with."""

from gateway.dialects.base import Dialect
from gateway.dialects.chat.request import ChatCall
from gateway.dialects.errors import openai_error

DIALECT = Dialect("chat", ChatCall, openai_error)
