"""Every path that is served, and what all requests go through on their way to one."""

import logging
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aiohttp import web

from backends.failure import Failure, Kind
from gateway.dashboard import ASSETS
from gateway.dialects import chat, messages, passthrough, responses
from gateway.dialects.base import Dialect
from gateway.handler import infer
from gateway.http import operations, resources, tokens
from gateway.http.reply import Reply
from gateway.state import Gateway

log = logging.getLogger("warmgate.request")


class Route(NamedTuple):
    handler: Callable[[Gateway, web.BaseRequest, Reply, str | None], Awaitable[None]]  # given the path's name
    dialect: Dialect | None = None  # None: whichever the caller's headers suggest


_COMPLETIONS = {
    "chat/completions": chat.DIALECT,
    "completions": passthrough.COMPLETIONS,
    "embeddings": passthrough.EMBEDDINGS,
}

PATHS: dict[str, dict[str, Route]] = {
    **{f"/v1/{path}": {"POST": Route(infer, dialect)} for path, dialect in _COMPLETIONS.items()},
    "/v1/responses": {"POST": Route(infer, responses.DIALECT)},
    "/v1/responses/compact": {"POST": Route(infer, responses.COMPACT)},
    "/v1/messages": {"POST": Route(infer, messages.DIALECT)},
    "/v1/rerank": {"POST": Route(infer, passthrough.RERANK)},
    "/v1/score": {"POST": Route(infer, passthrough.SCORE)},
    "/v1/tokenize": {"POST": Route(tokens.tokenize)},
    "/v1/messages/count_tokens": {"POST": Route(tokens.count, messages.COUNT)},
    "/v1/responses/input_tokens": {"POST": Route(tokens.count, responses.COUNT)},
    "/v1/models": {"GET": Route(resources.models)},
    "/health": {"GET": Route(operations.health)},
    "/live": {"GET": Route(operations.live)},
    "/stats": {"GET": Route(operations.stats)},
    "/metrics": {"GET": Route(operations.metrics)},
    **{path: {"GET": Route(operations.dashboard)} for path in ASSETS},
}

# Paths that hold a name.
PATTERNS: dict[str, dict[str, Route]] = {
    **{f"/v1/deployments/(.+?)/{path}": {"POST": Route(infer, each)} for path, each in _COMPLETIONS.items()},
    "/v1/models/(.+)": {"GET": Route(resources.models)},
    "/v1/responses/([^/]+)": {
        "GET": Route(resources.get_response),
        "DELETE": Route(resources.delete_response),
    },
    "/v1/responses/([^/]+)/input_items": {"GET": Route(resources.input_items)},
    "/admin/drains/(.+)": dict.fromkeys(("GET", "PUT", "DELETE"), Route(operations.drain)),
}

_AZURE = re.compile(r"^/openai(/v1)?(?=/)")


async def answer(gw: Gateway, http: web.BaseRequest) -> web.StreamResponse:
    methods, name = PATHS.get(http.path), None
    if methods is None:
        methods, name = _match(http.path)
    route = methods.get(http.method) or _other_method(methods, http.method)
    anthropic = route.dialect is None and "anthropic-version" in http.headers
    reply = Reply(http, route.dialect or (messages.DIALECT if anthropic else chat.DIALECT))
    try:
        if origin := gw.origins.check(http.headers):
            reply.headers |= {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*"}
        await route.handler(gw, http, reply, name)
    except Failure as failure:
        await reply.fail(failure)
    except ConnectionError:
        raise  # the caller's; aiohttp cleans up
    except Exception:
        log.exception("request crashed", extra={"fields": {"request_id": reply.id}})
        await reply.fail(Failure(Kind.INTERNAL, "The gateway failed. Its log has this request's id."))
    return reply.response(last=gw.leaving)


def _match(path: str) -> tuple[dict[str, Route], str | None]:
    path = _AZURE.sub("/v1", path.removesuffix("/"))
    if path.startswith("/v1/") and path in PATHS:
        return PATHS[path], None
    for pattern, methods in PATTERNS.items():
        if found := re.fullmatch(pattern, path):
            return methods, found[1]
    return {}, None


def _other_method(methods: dict[str, Route], method: str) -> Route:
    if method == "HEAD" and "GET" in methods:
        return methods["GET"]

    async def refuse(gw: Gateway, http: web.BaseRequest, reply: Reply, _: str | None) -> None:
        if not methods:
            raise _not_found(method, http.raw_path[:200].partition("?")[0])
        reply.headers["Allow"] = reply.headers["Access-Control-Allow-Methods"] = allowed = ", ".join(methods)
        if method != "OPTIONS":
            raise Failure(Kind.METHOD_NOT_ALLOWED, f"This path takes {allowed}.")
        reply.headers["Access-Control-Allow-Headers"] = "authorization, *"
        reply.send(b"", 204)

    return Route(refuse, next((route.dialect for route in methods.values()), None))


def _not_found(method: str, path: str) -> Failure:
    meant = "/v1" + path.removeprefix("/v1/v1")
    hint = f" For {meant}, check the client's base URL." if meant in PATHS else ""
    return Failure(Kind.NOT_FOUND, f"Nothing is served at {method} {path}.{hint}")
