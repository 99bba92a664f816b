"""Turns the status of a failed gRPC call into the `NodeagentError` that it stands for."""

import grpc

from nodeagent.model.errors import (
    ERROR_DOMAIN,
    InvalidInputError,
    NodeagentError,
    UnavailableError,
    UnreachableError,
    UnsupportedError,
    error_class,
)

# gRPC reports a call that was never sent and one that was cut off with the same code, and offers
# nothing but these words to tell them apart. If they change, a call fails and is not sent again.
_NEVER_CONNECTED = "failed to connect"


def error_from(failure: grpc.RpcError) -> NodeagentError:
    return _raised_by_node(failure) or _raised_by_grpc(failure.code(), failure.details() or "")


def _raised_by_node(failure: grpc.RpcError) -> NodeagentError | None:
    from google.rpc import error_details_pb2, status_pb2  # Most commands never need them.

    status = status_pb2.Status()
    # The stubs give each entry a type that cannot be unpacked, though it is a pair.
    trailers: dict[str, bytes] = dict(iter(failure.trailing_metadata() or ()))  # type: ignore[arg-type]
    status.ParseFromString(trailers.get("grpc-status-details-bin", b""))
    info, fault = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    for detail in status.details:
        detail.Unpack(info if detail.Is(info.DESCRIPTOR) else fault)
    if info.domain != ERROR_DOMAIN:
        return None
    for violation in fault.field_violations:
        return error_class(info.reason)(violation.description, field=violation.field)
    return error_class(info.reason)(status.message)


def _raised_by_grpc(code: grpc.StatusCode, details: str) -> NodeagentError:
    match code:
        case grpc.StatusCode.UNAVAILABLE if _NEVER_CONNECTED in details:
            return UnreachableError(f"cannot connect: {details.rpartition('last error: ')[2]}")
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
            return UnavailableError(f"lost the node: {details}")
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return UnavailableError("it took too long")
        case grpc.StatusCode.INTERNAL:  # Such as a write that failed, or a stream that was reset.
            return UnavailableError(f"the call broke: {details}")
        case (
            grpc.StatusCode.RESOURCE_EXHAUSTED
        ):  # From gRPC itself, this is about a message's size.
            return InvalidInputError(f"the request is too large: {details}")
        case grpc.StatusCode.UNIMPLEMENTED:
            return UnsupportedError(f"the node does not have this call: {details}")
    return NodeagentError(f"{code.name}: {details}")
