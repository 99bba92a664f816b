"""What every RPC does: check its caller, refuse unknown fields, and give rich statuses."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from nodeagent.model.config import Permission
from nodeagent.model.errors import ERROR_DOMAIN, NodeagentError, shortage
from nodeagent.model.wire import refuse_unknown_fields
from nodeagent.supervisor.api import callers
from nodeagent.supervisor.api.gate import Gate
from nodeagent.supervisor.node.node import Node

_log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

_MAX_MESSAGE = 1000
"""A status travels in headers, which clients bound."""


class Service:
    def __init__(self, node: Node, gate: Gate) -> None:
        self.node = node
        self.gate = gate


def actor() -> str:
    return callers.current.get().name


def may_see(agent: str, any_of: tuple[Permission, ...]) -> bool:
    return callers.current.get().may(*any_of, agent=agent)


def rpc(handler: Handler) -> Handler:
    @functools.wraps(handler)
    async def guarded(service: Service, request: Any, context: Context) -> Any:
        try:
            first = request if isinstance(request, Message) else await anext(request, None)
            with service.gate.passing(handler.__name__, first, context):
                if isinstance(request, Message):
                    refuse_unknown_fields(request)
                else:
                    request = _checked(first, request)
                return await handler(service, request, context)
        except NodeagentError as error:
            await _abort(context, error)
        except Exception as error:
            if context.done() or isinstance(error, grpc.aio.BaseError):
                raise asyncio.CancelledError from None  # The caller has gone.
            if not (lack := shortage(error)):
                _log.exception("%s failed", handler.__name__)
            await _abort(context, lack or NodeagentError(f"internal error: {error!r}"))

    return cast(Handler, guarded)


async def _checked(request: Message | None, rest: AsyncIterator[Message]) -> AsyncIterator[Message]:
    while request is not None:
        refuse_unknown_fields(request)
        yield request
        request = await anext(rest, None)


async def _abort(context: Context, error: NodeagentError) -> None:
    message, field = error.message[:_MAX_MESSAGE], error.field[:_MAX_MESSAGE]
    status = status_pb2.Status(
        code=grpc.StatusCode[error.status].value[0],
        message=f"{field}: {message}" if field else message,
    )
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=ERROR_DOMAIN))
    if field:
        violation = error_details_pb2.BadRequest.FieldViolation(field=field, description=message)
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    rich = rpc_status.to_status(status)
    await context.abort(rich.code, rich.details, rich.trailing_metadata)
