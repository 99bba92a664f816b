"""Turns the status of a failed gRPC call into the `NodeagentError` that it stands for."""

import grpc
from google.protobuf.unknown_fields import UnknownFieldSet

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

# The numbers of the fields of google.rpc.Status and of its details.
_STATUS_MESSAGE, _STATUS_DETAILS = 2, 3
_ANY_TYPE_URL, _ANY_VALUE = 1, 2
_INFO_REASON, _INFO_DOMAIN, _INFO_METADATA = 1, 2, 3
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
_BAD_REQUEST_VIOLATIONS = 1
_VIOLATION_FIELD, _VIOLATION_DESCRIPTION = 1, 2


class _Fields:
    """This reads a message's fields by number, without the message's generated class.

    The classes of google.rpc come in googleapis-common-protos, which demands a recent protobuf. To
    depend on it would make pip upgrade the protobuf of whoever installs the client.
    """

    def __init__(self, serialized: bytes) -> None:
        from google.protobuf.empty_pb2 import Empty  # Most commands never need it.

        self._fields: list[tuple[int, bytes]] = [
            (each.field_number, each.data)
            for each in UnknownFieldSet(Empty.FromString(serialized))  # type: ignore[attr-defined]
            if isinstance(each.data, bytes)
        ]

    def text(self, number: int) -> str:
        return dict(self._fields).get(number, b"").decode(errors="replace")

    def messages(self, number: int) -> list["_Fields"]:
        return [_Fields(data) for each, data in self._fields if each == number]


def error_from(failure: grpc.RpcError) -> NodeagentError:
    return _raised_by_node(failure) or _raised_by_grpc(failure.code(), failure.details() or "")


def _raised_by_node(failure: grpc.RpcError) -> NodeagentError | None:
    # The stubs give each entry a type that cannot be unpacked, though it is a pair.
    trailers: dict[str, bytes] = dict(iter(failure.trailing_metadata() or ()))  # type: ignore[arg-type]
    status = _Fields(trailers.get("grpc-status-details-bin", b""))
    details = {each.text(_ANY_TYPE_URL): each for each in status.messages(_STATUS_DETAILS)}

    def detail(name: str) -> list[_Fields]:
        packed = details.get(f"type.googleapis.com/google.rpc.{name}")
        return packed.messages(_ANY_VALUE) if packed else []

    for info in detail("ErrorInfo"):
        if info.text(_INFO_DOMAIN) == ERROR_DOMAIN:
            kind = error_class(info.text(_INFO_REASON))
            entries = info.messages(_INFO_METADATA)
            metadata = {each.text(_ENTRY_KEY): each.text(_ENTRY_VALUE) for each in entries}
            for fault in detail("BadRequest"):
                for violation in fault.messages(_BAD_REQUEST_VIOLATIONS):
                    field = violation.text(_VIOLATION_FIELD)
                    problem = violation.text(_VIOLATION_DESCRIPTION)
                    return kind(problem, field=field, metadata=metadata)
            return kind(status.text(_STATUS_MESSAGE), metadata=metadata)
    return None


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
