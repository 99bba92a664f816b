"""Sends each request to the REST API, to a sandbox's commands and files, or to one of its ports."""

import logging
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from nodeagent.gateway.answering import answering_errors
from nodeagent.gateway.context import Gateway
from nodeagent.gateway.e2b import (
    access,
    connect,
    envd,
    filesystem,
    lifecycle,
    listing,
    ports,
    processes,
    specs,
    transfers,
    unsupported,
)
from nodeagent.gateway.e2b.messages import refusal
from nodeagent.gateway.e2b.signatures import Signatures
from nodeagent.gateway.errors import HttpError
from nodeagent.gateway.keys import Key

_log = logging.getLogger(__name__)

_ApiHandler = Callable[[Gateway, Request, Key], Awaitable[Response]]

_ANY_METHOD = ["GET", "POST", "PUT", "PATCH", "DELETE"]
_SANDBOX_HOST = re.compile(rf"([0-9]{{1,5}})-({access.ID})(?:[.:]|$)")
_ENVD_PATHS = ("/health", "/files", "/process.Process/", "/filesystem.Filesystem/")


async def _health(_: envd.Call) -> Response:
    return Response(status_code=204)


API_ROUTES: dict[str, _ApiHandler] = {
    "POST /sandboxes": lifecycle.create,
    "POST /v2/sandboxes": lifecycle.create,
    "GET /sandboxes": listing.list_running,
    "GET /v2/sandboxes": listing.list_page,
    **{
        f"{method} {version}/sandboxes/{{id}}{rest}": handle
        for version in ("", "/v2")
        for method, rest, handle in (
            ("GET", "", lifecycle.get),
            ("DELETE", "", lifecycle.kill),
            ("POST", "/timeout", lifecycle.set_timeout),
            ("POST", "/refreshes", lifecycle.refresh),
            ("POST", "/connect", lifecycle.connect),
            ("POST", "/resume", lifecycle.connect),
            ("POST", "/pause", lifecycle.pause),
            ("PUT", "/network", lifecycle.update_network),
        )
    },
}
ENVD_ROUTES: dict[str, connect.Handler] = {
    "GET /health": _health,
    "GET /files": transfers.download,
    "POST /files": transfers.upload,
    **{f"POST /process.Process/{name}": each for name, each in processes.METHODS.items()},
    **{f"POST /filesystem.Filesystem/{name}": each for name, each in filesystem.METHODS.items()},
}


class Target(NamedTuple):
    """A target is the sandbox and the port that a request names. Neither has been checked."""

    sandbox_id: str
    port: str


def target_of(scope: Scope) -> Target | None:
    """Goes by a Host of the form PORT-ID.DOMAIN, or else by the headers that the SDK sends."""
    headers = Headers(scope=scope)
    if found := _SANDBOX_HOST.match(headers.get("host", "").lower()):
        return Target(found[2], found[1])
    if sandbox_id := headers.get("e2b-sandbox-id"):
        return Target(sandbox_id, headers.get("e2b-sandbox-port", str(envd.PORT)))
    return None


def application(gateway: Gateway) -> ASGIApp:
    for name, template in gateway.templates.items():
        if fields := ", ".join(specs.fields_without_effect(template)):
            _log.warning("the template %s cannot give a sandbox its %s", name, fields)
    api, of_sandbox = _api(gateway), _envd(gateway)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        target = target_of(scope)
        if target and (port := _port(target.port)) != envd.PORT:
            await ports.forward(gateway, target.sandbox_id, port, scope, receive, send)
            return
        is_for_envd = target or scope["path"].startswith(_ENVD_PATHS)
        await (of_sandbox if is_for_envd else api)(scope, receive, send)

    return answering_errors(dispatch, refusal)


def _api(gateway: Gateway) -> ASGIApp:
    def route(name: str, handle: _ApiHandler) -> Route:
        async def endpoint(request: Request) -> Response:
            return await handle(gateway, request, access.key_of(gateway, request))

        return _route(name, endpoint)

    def refusing(feature: unsupported.Feature) -> _ApiHandler:
        async def refuse(*_: object) -> Response:
            raise feature.refusal()

        return refuse

    # These come first, or `/sandboxes/metrics` would pass for a sandbox.
    refused = [route(name, refusing(each)) for each, name in _routes_of(unsupported.OF_API)]
    return Router([*refused, *(route(*each) for each in API_ROUTES.items())], False)


def _envd(gateway: Gateway) -> ASGIApp:
    signatures = Signatures(gateway)

    def route(name: str, handle: connect.Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            sandbox_id = target.sandbox_id if (target := target_of(request.scope)) else ""
            if name.endswith(" /files") and "signature" in request.query_params:
                owned = await signatures.check(request, sandbox_id)
            else:
                owned = await access.by_token(gateway, request, sandbox_id, access.ENVD)
            return await handle(envd.Call(gateway, request, owned))

        return _route(name, endpoint)

    def refusing(feature: unsupported.Feature) -> connect.Handler:
        async def refuse(call: envd.Call) -> Response:
            return connect.refusal(call.request, feature.refusal())

        return refuse

    refused = [route(name, refusing(each)) for each, name in _routes_of(unsupported.OF_ENVD)]
    return Router([*(route(*each) for each in ENVD_ROUTES.items()), *refused], False)


def _routes_of(
    features: Iterable[unsupported.Feature],
) -> Iterator[tuple[unsupported.Feature, str]]:
    return ((feature, name) for feature in features for name in feature.routes)


def _route(name: str, endpoint: Callable[[Request], Awaitable[Response]]) -> Route:
    method, path = name.split()
    methods = _ANY_METHOD if method == "*" else [method]
    return Route(path.replace("**", "{rest:path}"), endpoint, methods=methods)


def _port(text: str) -> int:
    if not re.fullmatch("[0-9]{1,5}", text) or not 0 < int(text) < 2**16:
        raise HttpError(400, "the sandbox's port is not a number from 1 to 65535")
    return int(text)
