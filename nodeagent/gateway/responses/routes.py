"""The routes beneath /v1. docs/responses.md describes each."""

import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Annotated, Literal, TypeVar

import msgspec
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from nodeagent.gateway.answering import answering_errors
from nodeagent.gateway.bodies import read_json
from nodeagent.gateway.context import Gateway
from nodeagent.gateway.errors import NO_RETRY, HttpError, as_http_error
from nodeagent.gateway.responses import ids, parameters, views
from nodeagent.gateway.responses.ids import ResponseId
from nodeagent.gateway.responses.turns import Turns
from nodeagent.gateway.streams import Stream, unless_client_leaves, with_heartbeat
from nodeagent.model.errors import NodeagentError
from nodeagent.model.sessions import Json

T = TypeVar("T", bound=msgspec.Struct)

_HEARTBEAT_SECONDS = 15


class _NoQuery(msgspec.Struct):
    """This is the query of a route that takes none."""


class _RetrieveQuery(msgspec.Struct):
    """This is the query with which a response is read, or its stream is rejoined."""

    stream: bool = False
    starting_after: Annotated[int, msgspec.Meta(ge=-1, lt=2**63 - 1)] | None = None


class _PageQuery(msgspec.Struct):
    """This is the query for a page of a response's input items."""

    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class _Answer(msgspec.Struct, forbid_unknown_fields=True):
    """This answers a harness's request to use a tool. Only a denial can have a reason."""

    approve: bool
    reason: str = ""


class _Routes:
    """Each method answers one route, for a key that has been checked."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def create(self, request: Request, turns: Turns) -> ASGIApp:
        _query(request, _NoQuery)
        asked = parameters.read(await read_json(request, self._gateway.limits, Json))
        # The node starts the turn even if the client leaves, so this waits to learn its id.
        which = await turns.start(asked, request.headers.get("idempotency-key", ""))

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            if asked.stream:
                response = _event_stream(turns.events(which))
            elif asked.background:
                response = _json(views.response((await turns.record(which)).response))
            else:
                ended = await unless_client_leaves(receive, turns.wait(which))
                response = _json(views.response(ended))
            await response(scope, receive, send)

        async def respond_or_cancel(scope: Scope, receive: Receive, send: Send) -> None:
            guard = turns.cancelled_if_cut_short(which)
            try:
                async with contextlib.nullcontext() if asked.background else guard:
                    await respond(scope, receive, send)
            except NodeagentError as error:  # A retry would run the turn a second time.
                problem = f"{which} was started, but cannot be read now: {as_http_error(error)}"
                raise HttpError(503, problem, code="unavailable", headers=NO_RETRY) from None

        return respond_or_cancel

    async def retrieve(self, request: Request, turns: Turns) -> ASGIApp:
        query, which = _query(request, _RetrieveQuery), _named(request)
        if query.stream:
            await turns.record(which)  # So that a wrong id is answered with its status.
            after = None if query.starting_after == -1 else query.starting_after
            return _event_stream(turns.events(which, after), after)
        if query.starting_after is not None:
            raise HttpError(400, "needs stream=true", param="starting_after")
        return _json(views.response((await turns.record(which)).response))

    async def cancel(self, request: Request, turns: Turns) -> ASGIApp:
        _query(request, _NoQuery)
        return _json(views.response(await turns.cancel(_named(request))))

    async def input_items(self, request: Request, turns: Turns) -> ASGIApp:
        query = _query(request, _PageQuery)
        items = (await turns.record(_named(request))).input
        in_order = items if query.order == "asc" else items[::-1]
        return _json(views.page(in_order, query.after, query.limit))

    async def answer(self, request: Request, turns: Turns) -> ASGIApp:
        _query(request, _NoQuery)
        given = await read_json(request, self._gateway.limits, _Answer)
        if given.approve and given.reason:
            raise parameters.unsupported("reason", "only a denial has one")
        approval = request.path_params["approval"]
        await turns.answer(_named(request), approval, allow=given.approve, reason=given.reason)
        return _json({"id": approval, "object": "approval", "approve": given.approve})

    async def create_conversation(self, request: Request, turns: Turns) -> ASGIApp:
        _query(request, _NoQuery)
        for name, value in (await read_json(request, self._gateway.limits, Json)).items():
            if value:
                raise parameters.unsupported(name, "nothing is stored before the first response")
        made = ids.new_conversation(turns.agent)
        return _json(
            {"id": made, "object": "conversation", "created_at": int(time.time()), "metadata": {}}
        )

    async def models(self, request: Request, turns: Turns) -> ASGIApp:
        _query(request, _NoQuery)
        return _json({"object": "list", "data": [*map(views.model, await turns.models())]})

    async def model(self, request: Request, turns: Turns) -> ASGIApp:
        _query(request, _NoQuery)
        await turns.require_model(name := request.path_params["name"])
        return _json(views.model(name))

    async def other(self, request: Request, _: Turns) -> ASGIApp:
        problem = (
            f"{request.method} {request.url.path[:200]} is not supported; this gateway serves "
            "/v1/responses and /v1/models"
        )
        raise HttpError(404, problem, code="unsupported_route")


def application(gateway: Gateway) -> ASGIApp:
    def route(
        methods: str, path: str, handle: Callable[[Request, Turns], Awaitable[ASGIApp]]
    ) -> Route:
        async def endpoint(request: Request) -> ASGIApp:
            scheme, _, presented = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not (key := gateway.keys.find(presented.strip())):
                problem = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
                challenge = {"www-authenticate": "Bearer"}
                raise HttpError(401, problem, code="invalid_api_key", headers=challenge)
            gateway.admit(request, key)
            return await handle(request, Turns(gateway.node, key))

        return Route(f"/v1{path}", endpoint, methods=methods.split())

    routes = _Routes(gateway)
    router = Router(
        [
            route("POST", "/responses", routes.create),
            route("GET", "/responses/{id}", routes.retrieve),
            route("POST", "/responses/{id}/cancel", routes.cancel),
            route("GET", "/responses/{id}/input_items", routes.input_items),
            route("POST", "/responses/{id}/approvals/{approval}", routes.answer),
            route("POST", "/conversations", routes.create_conversation),
            route("GET", "/models", routes.models),
            route("GET", "/models/{name}", routes.model),
            route("GET POST PUT PATCH DELETE", "{rest:path}", routes.other),
        ]
    )
    # A page of any origin may call, as a chat front end does. Without a key it can do nothing.
    everything = ["*"]
    answering = answering_errors(router, _refusal)
    return CORSMiddleware(answering, everything, everything, everything, expose_headers=[*NO_RETRY])


def _refusal(_: HTTPConnection, error: HttpError) -> Response:
    is_final = error.status == 409 and error.code != "session_busy"
    return _json({"error": views.error(error)}, error.status, NO_RETRY if is_final else None)


def _json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def _event_stream(events: AsyncGenerator[Json], after: int | None = None) -> Response:
    async def encoded() -> AsyncGenerator[bytes]:
        number = -1 if after is None else after
        async with contextlib.aclosing(events):
            yield b""  # The head need not wait for an event.
            try:
                async for event in events:
                    number = event["sequence_number"]
                    yield views.event(event)
            except (NodeagentError, HttpError) as error:
                shown = views.error(as_http_error(error))
                # OpenAI's schema has these fields at the top, but its SDKs look in `error`.
                # It repeats the last number, so that a client who rejoins after it misses nothing.
                last = shown | {"type": "error", "sequence_number": number, "error": shown}
                yield views.event(last)
                raise

    headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
    pieces = with_heartbeat(encoded(), b": waiting\n\n", _HEARTBEAT_SECONDS)
    return Stream(pieces, "text/event-stream", headers)


def _named(request: Request) -> ResponseId:
    return ResponseId.parse(request.path_params["id"])


def _query(request: Request, kind: type[T]) -> T:
    fields = {each.name: each.type for each in msgspec.structs.fields(kind)}
    given = {}
    for name, text in request.query_params.items():
        if (name, text) == ("include_obfuscation", "false"):
            continue
        if name not in fields:
            raise parameters.unsupported(name.removesuffix("[]"), "this route does not take it")
        try:
            given[name] = msgspec.convert(text, fields[name], strict=False)
        except msgspec.ValidationError as error:
            raise HttpError(400, str(error), code="invalid_type", param=name) from None
    return kind(**given)
