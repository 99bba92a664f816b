"""The Connect protocol with JSON, in which E2B's SDK calls a sandbox.

A call with one request and one answer has plain bodies, and an error has an HTTP status. In a call
that streams either way, each message is in an envelope, and the last envelope has any error.
"""

import asyncio
import contextlib
import re
import struct
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from nodeagent.gateway.bodies import decode_json, read_body
from nodeagent.gateway.e2b.envd import Call, named_user
from nodeagent.gateway.e2b.messages import Json, answer, as_text
from nodeagent.gateway.errors import CLIENT_LEFT, HttpError
from nodeagent.gateway.streams import Stream, unless_client_leaves
from nodeagent.model.units import Duration, Size

T = TypeVar("T")
R = TypeVar("R")

Handler = Callable[[Call], Awaitable[Response]]

_UNARY, _STREAMING = "application/json", "application/connect+json"
_ENVELOPE = struct.Struct(">BI")
_MESSAGE, _END = 0, 2
_STALLS_BETWEEN_MESSAGES = 4
"""The SDK keeps an idle stream of input open with a message every 50 s."""

# For each status of an HttpError: Connect's code, and the status to send with it. The SDK takes
# `resource_exhausted` for a rate limit, and says to retry, so only a 429 has that.
_CODES = {
    400: ("invalid_argument", 400),
    401: ("unauthenticated", 401),
    403: ("permission_denied", 403),
    404: ("not_found", 404),
    408: ("deadline_exceeded", 504),
    409: ("failed_precondition", 400),
    413: ("invalid_argument", 413),
    429: ("resource_exhausted", 429),
    CLIENT_LEFT: ("canceled", CLIENT_LEFT),
    501: ("unimplemented", 501),
    502: ("unavailable", 503),
    503: ("unavailable", 503),
    504: ("deadline_exceeded", 504),
    507: ("failed_precondition", 400),
}


class RpcError(HttpError):
    """This has one of Connect's codes that no HTTP status stands for."""


def unary(kind: type[T], handle: Callable[[Call, T], Awaitable[Json]]) -> Handler:
    async def serve(call: Call) -> Response:
        _require_type(call.request, _UNARY)
        try:
            _check_headers(call)
            body = await read_body(call.request, call.gateway.limits)
            return answer(await handle(call, decode_json(body, kind)))
        except Exception as error:
            return _failure(await call.explained(error))

    return serve


def server_stream(kind: type[T], handle: Callable[[Call, T], AsyncGenerator[bytes]]) -> Handler:
    """`handle` yields envelopes."""

    async def serve(call: Call) -> Response:
        _require_type(call.request, _STREAMING)
        body = await read_body(call.request, call.gateway.limits)

        async def answers() -> AsyncGenerator[bytes]:
            try:
                _check_headers(call)
                data = bytearray(body)
                if (message := _take_message(data, call.gateway.limits.body)) is None or data:
                    raise HttpError(400, "the body is not one whole message in an envelope")
                async with contextlib.aclosing(handle(call, decode_json(message, kind))) as each:
                    async for piece in each:
                        yield piece
            except Exception as error:
                yield _end(await call.explained(error))
            else:
                yield _end(None)

        return Stream(answers(), _STREAMING, {"x-accel-buffering": "no"})

    return serve


def client_stream(
    kind: type[T], handle: Callable[[Call, AsyncGenerator[T]], Awaitable[Json]]
) -> Handler:
    async def serve(call: Call) -> Response:
        _require_type(call.request, _STREAMING)
        try:
            _check_headers(call)
            async with deadline(call), contextlib.aclosing(_messages(call, kind)) as messages:
                body = envelope(await handle(call, messages)) + _end(None)
        except Exception as error:
            body = _end(await call.explained(error))
        return Response(body, media_type=_STREAMING)

    return serve


def refusal(request: Request, error: HttpError) -> Response:
    """Refuses a call of either kind, without reading it."""
    if _type_of(request) == _STREAMING:
        return Response(_end(error), media_type=_STREAMING)
    return _failure(error)


def envelope(message: Json, flags: int = _MESSAGE) -> bytes:
    encoded = msgspec.json.encode(message)
    return _ENVELOPE.pack(flags, len(encoded)) + encoded


def timeout_of(request: Request) -> float | None:
    text = request.headers.get("connect-timeout-ms", "0")
    if not re.fullmatch("[0-9]{1,10}", text):
        raise HttpError(400, "is not a number of up to 10 digits", param="Connect-Timeout-Ms")
    return int(text) / 1000 or None


def patience_of(call: Call) -> float:
    """Says how long a stream of input may stand still."""
    return _STALLS_BETWEEN_MESSAGES * call.gateway.limits.stall


@contextlib.asynccontextmanager
async def within(seconds: float | None, problem: str) -> AsyncGenerator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise HttpError(504, problem) from None


def deadline(call: Call) -> contextlib.AbstractAsyncContextManager[None]:
    return within(timeout_of(call.request), "the call's timeout has passed")


async def while_wanted(call: Call, work: Coroutine[Any, Any, R]) -> R:
    """Is for work that may wait long, and that does no harm if it is cut short."""
    async with deadline(call):
        return await unless_client_leaves(call.request.receive, work)


async def _messages(call: Call, kind: type[T]) -> AsyncGenerator[T]:
    data, patience = bytearray(), patience_of(call)
    async with contextlib.aclosing(call.request.stream()) as pieces:
        while True:
            async with within(patience, f"no whole message came for {Duration(patience)}"):
                while (message := _take_message(data, call.gateway.limits.body)) is None:
                    if (piece := await anext(pieces, None)) is None:
                        if data:
                            raise HttpError(400, "the body ends within a message")
                        return
                    data += piece
            yield decode_json(message, kind)
            await asyncio.sleep(0)  # One piece may hold thousands of messages.


def _take_message(data: bytearray, most: int) -> bytes | None:
    """Removes the first message from the data, if that has all of it."""
    if len(data) < _ENVELOPE.size:
        return None
    flags, size = _ENVELOPE.unpack_from(data)
    if flags != _MESSAGE:
        raise HttpError(400, "an envelope has flags, and only plain messages are taken")
    if size > most:
        raise HttpError(413, f"a message is over the limit of {Size(most)}")
    if len(data) < (end := _ENVELOPE.size + size):
        return None
    message = bytes(data[_ENVELOPE.size : end])
    del data[:end]
    return message


def _type_of(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _require_type(request: Request, wanted: str) -> None:
    if _type_of(request) != wanted:
        raise HttpError(415, f"must be {wanted}", param="Content-Type")


def _check_headers(call: Call) -> None:
    timeout_of(call.request)
    call.require_user(named_user(call.request))
    for name in ("Content-Encoding", "Connect-Content-Encoding"):
        if call.request.headers.get(name, "identity") != "identity":
            raise HttpError(501, "is not supported; send the messages as they are", param=name)


def _described(error: HttpError) -> tuple[Json, int]:
    code, status = _CODES.get(error.status, ("internal", 500))
    if isinstance(error, RpcError):
        code, status = error.code, error.status
    return {"code": code, "message": as_text(str(error))}, status


def _failure(error: HttpError) -> Response:
    return answer(*_described(error), error.headers)


def _end(error: HttpError | None) -> bytes:
    return envelope({"error": _described(error)[0]} if error else {}, _END)
