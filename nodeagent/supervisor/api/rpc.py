"""How an RPC is declared and served.

Around each method, this checks the caller, holds it to its limits and its share of time, refuses
unknown fields, and turns errors into statuses.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, NoReturn, TypeVar, cast

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from nodeagent.model.errors import (
    ERROR_DOMAIN,
    InvalidInputError,
    LimitError,
    NodeagentError,
    NotFoundError,
    UnauthorizedError,
    shortage,
)
from nodeagent.model.wire import refuse_unknown_fields
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.api import enums
from nodeagent.supervisor.api.authorizer import Authorizer, Call
from nodeagent.supervisor.api.call_limits import CallLimits, PacedStream
from nodeagent.supervisor.api.callers import Context
from nodeagent.supervisor.api.permissions import AnyOf
from nodeagent.supervisor.api.requests import LARGE_BYTES
from nodeagent.supervisor.api.subjects import Subject

_log = logging.getLogger(__name__)

Request = TypeVar("Request", bound=Message)
Method = TypeVar("Method", bound=Callable[..., Awaitable[Message | None]])

_CALL_SECONDS = 0.0003
"""This is about what gRPC itself spends on a call, which no task's time includes."""
_MAX_MESSAGE = 1000
"""A status travels in headers, whose size clients limit."""


class Service:
    """This is the base of the gRPC services, each of whose methods is decorated with `rpc`."""

    descriptor: ClassVar[ServiceDescriptor]


@dataclass(frozen=True)
class _Declaration(Generic[Request]):
    """A declaration is what `rpc` leaves in a service's class, in place of the method."""

    method: Callable[..., Awaitable[Message | None]]
    request: type[Request]
    needs: AnyOf
    subject: Callable[[Request], Subject]
    audits_any_refusal: bool
    is_urgent: bool
    audit_quotas: int


def rpc(
    request: type[Request],
    *,
    needs: AnyOf,
    subject: Callable[[Request], Subject],
    audits_any_refusal: bool = False,
    is_urgent: bool = False,
    audit_quotas: int = 0,
) -> Callable[[Method], Method]:
    """Declares who may call a method of a service.

    The caller must hold one of the permissions in `needs`, for the subject that `subject` finds in
    the request, or in the first request of a stream. A refusal for want of a permission is always
    audited. With `audits_any_refusal`, so is every other error that the call returns. A call that
    `is_urgent` counts against no caller's limits, and waits for no one's turn. A call that writes a
    row says with `audit_quotas` after how many of its audit quotas a team is refused it.
    """

    def declare(method: Method) -> Method:
        # The cast lets mypy go on checking the method against the generated servicer.
        flags = audits_any_refusal, is_urgent, audit_quotas
        return cast(Method, _Declaration(method, request, needs, subject, *flags))

    return declare


def add_service(
    server: grpc.aio.Server,
    service: Service,
    authorizer: Authorizer,
    limits: Mapping[str, CallLimits],
) -> None:
    """Serves each RPC that the proto gives the service. Raises TypeError if one is undeclared.

    `limits` has an entry for any account's name.
    """
    name = service.descriptor.full_name
    handlers = {
        method.name: _handler(service, method, authorizer, limits)
        for method in service.descriptor.methods
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
    server.add_registered_method_handlers(name, handlers)


def _handler(
    service: Service,
    method: MethodDescriptor,
    authorizer: Authorizer,
    limits: Mapping[str, CallLimits],
) -> "grpc.RpcMethodHandler[Any, Any]":
    declared = vars(type(service)).get(method.name)
    if not isinstance(declared, _Declaration):
        raise TypeError(f"{method.full_name} declares no permission; decorate it with `rpc`")
    if declared.request is not GetMessageClass(method.input_type):
        raise TypeError(f"{method.full_name} must declare {method.input_type.name} as its request")
    name, kind = method.name, declared.request
    flags = declared.audits_any_refusal, declared.is_urgent, declared.audit_quotas

    async def answer(
        first: "_Received | None", rest: AsyncIterator[bytes] | None, context: Context
    ) -> Message | None:
        own = limits[fair_share.current_account()]
        with own.call(first.size if first else 0):
            fair_share.begin_call(_CALL_SECONDS)
            if not declared.is_urgent:
                await fair_share.turn()
            if method.server_streaming:
                context = cast(Context, PacedStream(context, None if rest else own))
            request = _stream(kind, first, rest) if rest else first and await first.checked()
            return await declared.method(service, request, context)

    async def serve(requests: AsyncIterator[bytes], context: Context) -> Message | None:
        size, rest = 0, requests if method.client_streaming else None
        try:
            with limits[f"silent calls of {authorizer.name_of(context)}"].call(0):
                first = _receive(kind, await anext(requests, None))
            if not (first or rest):
                raise InvalidInputError("the call has no request")
            size = first.size if first else 0
            subject = declared.subject(first.message if first else kind())
            call = Call(name, declared.needs, subject, *flags)
            async with authorizer.authorized(call, context):
                enums.note_metadata(context.invocation_metadata() or ())
                return await fair_share.metered(answer(first, rest, context))
        except NodeagentError as error:
            if isinstance(error, UnauthorizedError | NotFoundError | LimitError):
                await _pace_refusal(authorizer, context, limits, size)
            await _abort(context, error)
        except Exception as error:
            if context.done() or isinstance(error, grpc.aio.BaseError):
                raise asyncio.CancelledError from None  # The caller has gone.
            if not (lack := shortage(error)):
                _log.exception("%s failed", name)
            await _abort(context, lack or NodeagentError(f"internal error: {error!r}"))

    # Requests arrive as bytes, since gRPC would answer one that it cannot parse with INTERNAL. They
    # always arrive as a stream, or gRPC would hold any number of calls that never send theirs.
    serializer = enums.serializer_for(GetMessageClass(method.output_type), enums.STAND_INS)
    handler: Callable[..., grpc.RpcMethodHandler[Any, Any]] = grpc.stream_unary_rpc_method_handler
    if method.server_streaming:
        handler = grpc.stream_stream_rpc_method_handler
    return handler(serve, None, serializer)


class _Received(NamedTuple):
    """This is a request, and its size on the wire."""

    message: Message
    size: int

    async def checked(self) -> Message:
        """Returns the request, and refuses it if it has an unknown field."""
        is_large = self.size > LARGE_BYTES and not all(
            isinstance(value, bytes | bool) for _, value in self.message.ListFields()
        )
        await fair_share.run_if(is_large, refuse_unknown_fields, self.message)
        return self.message


def _receive(kind: type[Message], data: bytes | None) -> _Received | None:
    try:
        return None if data is None else _Received(kind.FromString(data), len(data))
    except (DecodeError, UnicodeDecodeError):
        problem = f"the request is no valid {kind.__name__}; is all of its text UTF-8?"
        raise InvalidInputError(problem) from None


async def _stream(
    kind: type[Message], request: _Received | None, rest: AsyncIterator[bytes]
) -> AsyncIterator[Message]:
    """Yields a stream's requests, from the first."""
    while request:
        yield await request.checked()
        await fair_share.turn()
        request = _receive(kind, await anext(rest, None))


async def _pace_refusal(
    authorizer: Authorizer, context: Context, limits: Mapping[str, CallLimits], size: int
) -> None:
    """Has a flood of calls that are refused before they have an account give way to others."""
    with contextlib.suppress(LimitError, UnauthorizedError):
        account = f"refusals of {authorizer.name_of(context)}"
        with limits[account].call(size), fair_share.charged_to(account, is_metered=True):
            fair_share.begin_call(2 * _CALL_SECONDS)
            await fair_share.turn()


async def _abort(context: Context, error: NodeagentError) -> NoReturn:
    message, field = error.message[:_MAX_MESSAGE], error.field[:_MAX_MESSAGE]
    status = status_pb2.Status(
        code=grpc.StatusCode[error.status].value[0],
        message=f"{field}: {message}" if field else message,
    )
    info = {"reason": error.reason, "domain": ERROR_DOMAIN, "metadata": error.metadata}
    status.details.add().Pack(error_details_pb2.ErrorInfo(**info))
    if field:
        violation = error_details_pb2.BadRequest.FieldViolation(field=field, description=message)
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    rich = rpc_status.to_status(status)
    await context.abort(rich.code, rich.details, rich.trailing_metadata)
