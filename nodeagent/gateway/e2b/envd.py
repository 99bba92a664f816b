"""What a request to a sandbox's commands or files is given: its sandbox, its user and its paths."""

import base64
import posixpath
from dataclasses import dataclass

from starlette.requests import Request

from nodeagent.gateway.context import Gateway
from nodeagent.gateway.e2b.access import NotRunningError, Owned
from nodeagent.gateway.e2b.specs import HOME, USER
from nodeagent.gateway.errors import HttpError, as_http_error
from nodeagent.model.errors import NodeagentError, NotFoundError, SandboxStateError, quoted
from nodeagent.model.status import State

PORT = 49983

_STATUS_BY_ERRNO = {"ENOSPC": 507, "EDQUOT": 507, "EEXIST": 409, "ENOTEMPTY": 409}


@dataclass(frozen=True)
class Call:
    """A call is a request whose token and sandbox have been checked."""

    gateway: Gateway
    request: Request
    owned: Owned

    @property
    def user(self) -> str:
        return "root" if self.owned.info.isolation.root_inside else str(USER)

    def require_user(self, named: str) -> None:
        """A sandbox has one user. To act as that one when another is named would mislead."""
        if named not in ("", self.user):
            hint = "; for root, give a template `user: root`" if named == "root" else ""
            problem = f"this sandbox has only the user {self.user}, and not {quoted(named)}{hint}"
            raise HttpError(400, problem, param="user")

    async def require_running(self) -> None:
        try:
            state = (await self.owned.sandbox.info()).state
        except NotFoundError:
            state = State.ENDED
        if state in (State.STOPPING, State.ENDED, State.HIBERNATED):
            raise NotRunningError(self.owned.info.id)

    async def explained(self, error: Exception) -> HttpError:
        """A sandbox that ends during a call must not look like a missing file or process."""
        errno = error.metadata.get("errno") if isinstance(error, NodeagentError) else None
        if isinstance(error, NotFoundError | SandboxStateError) and not errno:
            try:
                await self.require_running()
            except (HttpError, NodeagentError) as cause:
                error = cause
        found = as_http_error(error)
        found.status = _STATUS_BY_ERRNO.get(errno or "", found.status)
        return found


def named_user(request: Request) -> str:
    """A Basic header only names a user. It is no login, and any password in it means nothing."""
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return ""
    try:
        return base64.b64decode(encoded.strip(), validate=True).decode().partition(":")[0]
    except ValueError:
        raise HttpError(400, "is not a user's name in Base64", param="Authorization") from None


def absolute(path: str, field: str = "path") -> str:
    """A relative path starts at the home, whatever the sandbox's working directory is."""
    if not path:
        raise HttpError(400, "is missing", param=field)
    if path == "~" or path.startswith("~/"):
        path = f".{path[1:]}"
    return posixpath.normpath("/" + posixpath.join(HOME, path).lstrip("/"))
