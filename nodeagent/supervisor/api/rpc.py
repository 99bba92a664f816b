"""How an RPC is declared and served.

Around each method, this checks the caller, refuses unknown fields, and turns errors into statuses.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NoReturn, TypeVar, cast

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from nodeagent.model.errors import ERROR_DOMAIN, NodeagentError, shortage
from nodeagent.model.wire import refuse_unknown_fields
from nodeagent.supervisor.api import enums
from nodeagent.supervisor.api.authorizer import Authorizer, Call
from nodeagent.supervisor.api.callers import Context
from nodeagent.supervisor.api.permissions import AnyOf
from nodeagent.supervisor.api.subjects import Subject

_log = logging.getLogger(__name__)

Request = TypeVar("Request", bound=Message)
Method = TypeVar("Method", bound=Callable[..., Awaitable[Message | None]])

_MAX_MESSAGE = 1000
"""A status travels in headers, whose size clients limit."""

# The key says whether the requests are a stream, and whether the responses are.
_HANDLER_FACTORIES: dict[tuple[bool, bool], Callable[..., "grpc.RpcMethodHandler[Any, Any]"]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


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


def rpc(
    request: type[Request],
    *,
    needs: AnyOf,
    subject: Callable[[Request], Subject],
    audits_any_refusal: bool = False,
) -> Callable[[Method], Method]:
    """Declares who may call a method of a service.

    The caller must hold one of the permissions in `needs`, for the subject that `subject` finds in
    the request, or in the first request of a stream. A refusal for want of a permission is always
    audited. With `audits_any_refusal`, so is every other error that the call returns.
    """

    def declare(method: Method) -> Method:
        # The cast lets mypy go on checking the method against the generated servicer.
        return cast(Method, _Declaration(method, request, needs, subject, audits_any_refusal))

    return declare


def add_service(server: grpc.aio.Server, service: Service, authorizer: Authorizer) -> None:
    """Serves each RPC that the proto gives the service. Raises TypeError if one is undeclared."""
    name = service.descriptor.full_name
    handlers = {
        method.name: _handler(service, method, authorizer) for method in service.descriptor.methods
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
    server.add_registered_method_handlers(name, handlers)


def _handler(
    service: Service, method: MethodDescriptor, authorizer: Authorizer
) -> "grpc.RpcMethodHandler[Any, Any]":
    declared = vars(type(service)).get(method.name)
    if not isinstance(declared, _Declaration):
        raise TypeError(f"{method.full_name} declares no permission; decorate it with `rpc`")
    if declared.request is not GetMessageClass(method.input_type):
        raise TypeError(f"{method.full_name} must declare {method.input_type.name} as its request")
    name = method.name

    async def serve(request: Message | AsyncIterator[Message], context: Context) -> Message | None:
        try:
            first = request if isinstance(request, Message) else await anext(request, None)
            subject = declared.subject(declared.request() if first is None else first)
            call = Call(name, declared.needs, subject, declared.audits_any_refusal)
            with authorizer.authorized(call, context):
                enums.note_metadata(context.invocation_metadata() or ())
                if isinstance(request, Message):
                    refuse_unknown_fields(request)
                else:
                    request = _checked(first, request)
                return await declared.method(service, request, context)
        except NodeagentError as error:
            await _abort(context, error)
        except Exception as error:
            if context.done() or isinstance(error, grpc.aio.BaseError):
                raise asyncio.CancelledError from None  # The caller has gone.
            if not (lack := shortage(error)):
                _log.exception("%s failed", name)
            await _abort(context, lack or NodeagentError(f"internal error: {error!r}"))

    return _HANDLER_FACTORIES[method.client_streaming, method.server_streaming](
        serve,
        declared.request.FromString,
        enums.serializer_for(GetMessageClass(method.output_type), enums.STAND_INS),
    )


async def _checked(request: Message | None, rest: AsyncIterator[Message]) -> AsyncIterator[Message]:
    """Yields a stream's requests, from the first, and refuses one that has an unknown field."""
    while request is not None:
        refuse_unknown_fields(request)
        yield request
        request = await anext(rest, None)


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
