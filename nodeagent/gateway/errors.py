"""A refusal that either dialect can put into its own shape."""

import asyncio
import logging
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from nodeagent.model import errors

_log = logging.getLogger(__name__)

CLIENT_LEFT = 499
"""Nobody receives this status. It is for the log."""
NO_RETRY = {"x-should-retry": "false"}
"""OpenAI's SDKs obey this. They would otherwise repeat a request after a 409 or a 5xx."""

_STATUS_BY_CLASS: dict[type[BaseException], int] = {
    errors.InvalidInputError: 400,
    errors.UnsupportedError: 400,
    errors.IsDirectoryError: 400,
    errors.FileError: 400,
    errors.RefusedError: 403,
    errors.UnauthorizedError: 403,
    errors.FileAccessError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.SessionBusyError: 409,
    errors.InUseError: 409,
    errors.SandboxStateError: 409,
    errors.NodeFullError: 429,
    errors.LimitError: 429,
    errors.HaltedError: 503,
    errors.AuditError: 503,
    errors.UnavailableError: 503,
    errors.VolumeFullError: 507,
}


class HttpError(Exception):
    """This refuses a request. `code` is a word for programs, and `param` the field at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str = "",
        param: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.headers = dict(headers or {})

    def __str__(self) -> str:
        return f"{self.param}: {self.message}" if self.param else self.message


def as_http_error(error: BaseException) -> HttpError:
    """Says how to answer for any error. A fault of the gateway's own is logged, and not told."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, errors.UnreachableError):  # Its message has the nodes' addresses.
        _log.warning("no node can be reached: %r", str(error))
        return HttpError(503, "no node can be reached; retry later", code=error.reason.lower())
    if isinstance(error, errors.IncompleteError):  # So has this one's.
        _log.warning("a node did not answer: %r", str(error))
        return HttpError(503, "a node did not answer; retry later", code=error.reason.lower())
    if isinstance(error, errors.NodeagentError):
        statuses = (_STATUS_BY_CLASS.get(kind) for kind in type(error).__mro__)
        status = next(filter(None, statuses), 500)
        return HttpError(status, error.message, code=error.reason.lower(), param=error.field)
    if isinstance(error, HTTPException):
        return HttpError(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return HttpError(CLIENT_LEFT, "the client left")
    if isinstance(error, asyncio.CancelledError):
        problem = "the gateway is stopping, and has cut this request short"
        return HttpError(503, problem, code="unavailable", headers=NO_RETRY)
    _log.error("a request failed", exc_info=error)
    return HttpError(500, "the gateway failed; its log says why", code="internal")
