"""Reads a request's body, within bounds on its size and on how slowly it may come."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator
from typing import TypeVar

import msgspec
from starlette.requests import Request

from nodeagent.gateway.config import Limits
from nodeagent.gateway.errors import HttpError
from nodeagent.model.units import Duration, Size

T = TypeVar("T")

_SLOWEST_BYTES_PER_SECOND = 4096
_MAX_VALUES = 150_000


async def pieces(request: Request, most: int, stall: float) -> AsyncGenerator[bytes]:
    """Yields the body as it comes. It raises if that is too large, stalls, or is cut short."""
    too_large = HttpError(413, f"the body is over the limit of {Size(most)}", code="too_large")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    size, patience = 0, stall
    async with contextlib.aclosing(request.stream()) as stream:
        while True:
            began = time.monotonic()
            try:
                async with asyncio.timeout(patience):
                    piece = await anext(stream, None)
            except TimeoutError:
                problem = f"the body stalled for {Duration(stall)}, or comes too slowly"
                raise HttpError(408, problem, headers={"connection": "close"}) from None
            if piece is None:
                return
            if (size := size + len(piece)) > most:
                raise too_large
            # Only data earns more time, so a byte now and then does not keep a request open.
            earned = len(piece) / _SLOWEST_BYTES_PER_SECOND
            patience = min(patience - (time.monotonic() - began) + earned, stall)
            if piece:
                yield piece


async def read_body(request: Request, limits: Limits) -> bytes:
    return b"".join([piece async for piece in pieces(request, limits.body, limits.stall)])


def decode_json(body: bytes, kind: type[T]) -> T:
    if _has_too_many_values(body):
        problem = f"the body is over the limit of {_MAX_VALUES:,} JSON values"
        raise HttpError(413, problem, code="too_large")
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise HttpError(
            400, f"the body is not as expected: {error}", code="invalid_input"
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HttpError(400, f"the body is not JSON: {error}", code="invalid_json") from None


def _has_too_many_values(body: bytes) -> bool:
    """Counts without decoding, since a few megabytes of tiny values would stall every key."""
    if len(body) <= _MAX_VALUES:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * _MAX_VALUES:  # A value and its name have two each.
        return True
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return sum(map(outside_strings.count, b",[{")) > _MAX_VALUES


async def read_json(request: Request, limits: Limits, kind: type[T]) -> T:
    """An empty body counts as an empty object."""
    return decode_json(await read_body(request, limits) or b"{}", kind)
