"""What callers can look up: models, and their own stored responses."""

import msgspec
from aiohttp import web

from gateway.http.reply import Reply
from gateway.state import Gateway


async def models(gw: Gateway, http: web.BaseRequest, reply: Reply, name: str | None) -> None:
    caller, anthropic = gw.keys.caller(http.headers), "anthropic-version" in http.headers
    found = gw.catalog.describe(name, caller, anthropic) if name else gw.catalog.listing(caller, anthropic)
    reply.send(msgspec.json.encode(found))


async def get_response(gw: Gateway, http: web.BaseRequest, reply: Reply, name: str | None) -> None:
    reply.send(await gw.conversations.get(gw.keys.caller(http.headers).tenant, name or ""))


async def delete_response(gw: Gateway, http: web.BaseRequest, reply: Reply, name: str | None) -> None:
    reply.send(await gw.conversations.delete(gw.keys.caller(http.headers).tenant, name or ""))


async def input_items(gw: Gateway, http: web.BaseRequest, reply: Reply, name: str | None) -> None:
    tenant = gw.keys.caller(http.headers).tenant
    reply.send(await gw.conversations.input_items(tenant, name or "", http.query))
