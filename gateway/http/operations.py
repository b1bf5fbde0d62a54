"""What operators, balancers and Prometheus ask of a gateway."""

import msgspec
from aiohttp import web

from backends.failure import Failure, Kind
from gateway.dashboard import ASSETS
from gateway.http.reply import Reply
from gateway.state import Gateway

PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def live(gw: Gateway, http: web.BaseRequest, reply: Reply, _: str | None) -> None:
    reply.send(b'{"status":"ok"}')


async def health(gw: Gateway, http: web.BaseRequest, reply: Reply, _: str | None) -> None:
    status = "shutting down" if gw.leaving else "ok" if gw.fleet.ready else "no backend is up"
    reply.send(msgspec.json.encode({"status": status}), 200 if status == "ok" else 503)


async def stats(gw: Gateway, http: web.BaseRequest, reply: Reply, _: str | None) -> None:
    _require_admin(gw, http, reply)
    reply.send(await gw.ledger.stats(http.query))


async def metrics(gw: Gateway, http: web.BaseRequest, reply: Reply, _: str | None) -> None:
    _require_admin(gw, http, reply)
    reply.headers["Content-Type"] = "text/plain; version=0.0.4; charset=utf-8"
    reply.send(gw.ledger.metrics())


async def dashboard(gw: Gateway, http: web.BaseRequest, reply: Reply, _: str | None) -> None:
    _require_admin(gw, http, reply)
    body, reply.headers["Content-Type"] = ASSETS[http.path]
    reply.headers |= PAGE_HEADERS
    reply.send(body)


async def drain(gw: Gateway, http: web.BaseRequest, reply: Reply, name: str | None) -> None:
    """PUT drains a backend, DELETE undoes that, and GET says how far it has come."""
    _require_admin(gw, http, reply)
    backend = gw.fleet.backends.get(name or "")
    if backend is None:
        raise Failure(Kind.NOT_FOUND, f"No backend has that name. Known: {', '.join(gw.fleet.backends)}.")
    shared = http.method == "GET" or await gw.drains.order(backend.name, http.method == "PUT")
    targets = [target.name for target in backend.targets() if target.name in gw.fleet.targets]
    in_flight = max(backend.in_flight, sum(gw.scheduler.in_flight(target) for target in targets))
    report = {"name": backend.name, "state": backend.state, "in_flight": in_flight, "shared": shared}
    reply.send(msgspec.json.encode(report))


def _require_admin(gw: Gateway, http: web.BaseRequest, reply: Reply) -> None:
    try:
        gw.keys.require_admin(http.headers)
    except Failure:
        reply.headers["WWW-Authenticate"] = 'Basic realm="warmgate: any user name, and the admin key"'
        raise
