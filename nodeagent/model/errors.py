"""The errors that a user can act on. Each crosses the API and arrives as the same class."""

import errno
from collections.abc import Mapping
from typing import Any, ClassVar

ERROR_DOMAIN = "nodeagent"
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM)


class NodeagentError(Exception):
    """This is the base of every error that nodeagent raises.

    It has a `message` with the cause and its fix, often the `field` that is at fault, and sometimes
    the `source` of that field, which is a file or a flag. As text it is those three on one line.
    Its `metadata` has facts for a program to act on, such as the `node` at which to ask.
    """

    status: ClassVar[str] = "INTERNAL"
    """The name of its gRPC status code."""
    reason: ClassVar[str] = "INTERNAL"
    """Its reason in google.rpc.ErrorInfo."""

    def __init__(
        self,
        message: str,
        *,
        field: str = "",
        source: str = "",
        metadata: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.field = field
        self.source = source
        self.metadata = dict(metadata or {})

    def __str__(self) -> str:
        return ": ".join(part for part in (self.source, self.field, self.message) if part)


class InvalidInputError(NodeagentError):
    """A file, flag or request is malformed."""

    status = "INVALID_ARGUMENT"
    reason = "INVALID_INPUT"


class UnsupportedError(NodeagentError):
    """A field asks for a feature that this version lacks."""

    status = "UNIMPLEMENTED"
    reason = "UNSUPPORTED"

    @classmethod
    def of(cls, field: str) -> "UnsupportedError":
        return cls("not supported by this version of nodeagent; remove it", field=field)


class RefusedError(NodeagentError):
    """A request asks for more than the node allows. A retry does not help."""

    status = "PERMISSION_DENIED"
    reason = "REFUSED"


class UnauthorizedError(NodeagentError):
    """The caller lacks a permission."""

    status = "PERMISSION_DENIED"
    reason = "UNAUTHORIZED"


class HaltedError(NodeagentError):
    """An emergency halt is in force."""

    status = "FAILED_PRECONDITION"
    reason = "HALTED"


class AuditError(NodeagentError):
    """The audit trail cannot be written."""

    status = "FAILED_PRECONDITION"
    reason = "AUDIT_FAILED"


class HostError(NodeagentError):
    """The host cannot give a boundary that was asked for."""

    status = "FAILED_PRECONDITION"
    reason = "HOST_UNFIT"


class NodeFullError(NodeagentError):
    """The node has no room now. The call is worth a retry."""

    status = "RESOURCE_EXHAUSTED"
    reason = "NODE_FULL"


class LimitError(NodeagentError):
    """A caller or a sandbox has as much of something at once as it may. The message names it."""

    status = "RESOURCE_EXHAUSTED"
    reason = "LIMIT_REACHED"


class SessionBusyError(NodeagentError):
    """Another sandbox holds the session."""

    status = "ABORTED"
    reason = "SESSION_BUSY"


class InUseError(NodeagentError):
    """A sandbox uses the image, the snapshot, the workspace or the agent."""

    status = "FAILED_PRECONDITION"
    reason = "IN_USE"


class VolumeError(NodeagentError):
    """The volume cannot do this in its present state."""

    status = "FAILED_PRECONDITION"
    reason = "VOLUME_UNFIT"


class VolumeFullError(NodeagentError):
    """The volume has no room now."""

    status = "RESOURCE_EXHAUSTED"
    reason = "VOLUME_FULL"


class RegistryError(NodeagentError):
    """A registry cannot be reached, is too slow, refuses the login, or sends something wrong."""

    status = "FAILED_PRECONDITION"
    reason = "REGISTRY_FAILED"


class FellBehindError(NodeagentError):
    """A watcher read too slowly and missed events."""

    status = "RESOURCE_EXHAUSTED"
    reason = "FELL_BEHIND"


class NotFoundError(NodeagentError):
    """There is no such sandbox, file, process, session, turn, policy, image or snapshot."""

    status = "NOT_FOUND"
    reason = "NOT_FOUND"


class FileAccessError(NodeagentError):
    """A file's mode, or a read-only mount, forbids a file call."""

    status = "PERMISSION_DENIED"
    reason = "FILE_ACCESS"


class IsDirectoryError(NodeagentError):
    """A file call needs a file, and the path is a directory."""

    status = "FAILED_PRECONDITION"
    reason = "IS_DIRECTORY"


class FileError(NodeagentError):
    """A file call failed in some other way, which `metadata["errno"]` names."""

    status = "FAILED_PRECONDITION"
    reason = "FILE_FAILED"


class ConflictError(NodeagentError):
    """A name is taken, a request id was used for another request, or another change came first."""

    status = "ALREADY_EXISTS"
    reason = "CONFLICT"


class SandboxStateError(NodeagentError):
    """The sandbox cannot do this in its present state."""

    status = "FAILED_PRECONDITION"
    reason = "SANDBOX_STATE"


class UnavailableError(NodeagentError):
    """The node does not answer, or was lost during the call."""

    status = "UNAVAILABLE"
    reason = "UNAVAILABLE"


class DrainingError(UnavailableError):
    """The node is shutting down or is cordoned, and started nothing."""

    reason = "DRAINING"


class UnreachableError(UnavailableError):
    """The call never reached the node. Only a client raises it."""


class IncompleteError(UnavailableError):
    """Some of the nodes did not answer a call to all of them. Only a client raises it.

    `silent` says why, by each node's address. `partial` is what the call would have returned from
    the answers of the others.
    """

    def __init__(self, silent: dict[str, str], partial: Any) -> None:
        super().__init__("; ".join(f"{node} did not answer: {why}" for node, why in silent.items()))
        self.silent = silent
        self.partial = partial


def error_class(reason: str) -> type[NodeagentError]:
    kinds: list[type[NodeagentError]] = [*NodeagentError.__subclasses__(), DrainingError]
    known = {kind.reason: kind for kind in kinds}
    return known.get(reason, NodeagentError)


def shortage(error: BaseException) -> NodeFullError | None:
    """Returns a `NodeFullError` if the error says that the machine has run out of something."""
    if isinstance(error, OSError) and error.errno in SHORTAGES:
        return NodeFullError(f"the node is short of resources: {error.strerror}")
    return None


def quoted(value: object) -> str:
    """Makes untrusted text short and safe for a one-line message."""
    text = str(value)
    return repr(text if len(text) <= 80 else text[:77] + "...")


def child_field(field: str, key: object) -> str:
    name = key if isinstance(key, str) and key.isprintable() and 0 < len(key) < 80 else quoted(key)
    return f"{field}.{name}" if field else name


def printable(text: str) -> str:
    """Escapes control codes, so that text from a sandbox cannot drive a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
