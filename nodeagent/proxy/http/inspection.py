"""This module judges requests, and injects and masks secrets, for HTTP/1 and HTTP/2 alike."""

import re
from collections.abc import Awaitable, Callable, Iterable
from http import HTTPStatus
from typing import NoReturn, Self

from msgspec.structs import replace

from nodeagent.model.status import Verdict
from nodeagent.policy.egress import Request
from nodeagent.policy.paths import MAX_PATH
from nodeagent.proxy.credentials.masking import Masker
from nodeagent.proxy.credentials.request import RequestSecrets
from nodeagent.proxy.http.metering import Meter
from nodeagent.proxy.origin import Origin
from nodeagent.proxy.parsers.http1 import Fields, Head
from nodeagent.proxy.refusals import GatewayError, RefusalError
from nodeagent.proxy.transport import bodies
from nodeagent.proxy.transport.bodies import RequestBody

_METHOD = re.compile(rb"[A-Za-z][A-Za-z_-]{0,31}")
_TARGET = re.compile(rb"\*|/[^\x00-\x20#\x7f]*")
_METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_PATH_OVERRIDES = (b"x-original-url", b"x-rewrite-url")


class Inspection:
    """An inspection follows one request from its verdict to the end of its reply.

    `begin` raises RefusalError for a denied request. `prepare` changes the head in place. The
    caller must call `close` when the request is over.
    """

    @classmethod
    async def begin(cls, origin: Origin, head: Head, body: RequestBody) -> Self:
        request = _read_request(origin, head)
        return cls(origin, head, body, request, await origin.begin_request(request))

    def __init__(
        self, origin: Origin, head: Head, body: RequestBody, request: Request, verdict: Verdict
    ) -> None:
        self.body = body
        self.meter = Meter(origin)
        self._origin = origin
        self._head = head
        self._secrets = RequestSecrets(origin, head, body)
        self._request = request
        self._verdict = verdict

    @property
    def masker(self) -> Masker:
        return self._secrets.masker

    def close(self) -> None:
        self.meter.close()
        self.body.release()
        self._origin.end_request(self._request)

    async def prepare(self, connect: Callable[[], Awaitable[object]]) -> None:
        """Waits for any budget's leave, connects, and only then puts the secrets in."""
        origin, secrets = self._origin, self._secrets
        try:
            await self.meter.admit(self._head, self._request, self.body)
            await connect()
            await secrets.put_in()
            if self.body.data is not None or secrets.may_have_waited:  # The origin may have left.
                await connect()
        except bodies.BodyTooLargeError:
            problem = f"is over the limit of {bodies.MAX_BODY} bytes"
            self._refuse_body(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)
        except bodies.NoRoomError:
            problem = f"would take the sandbox over its limit of {bodies.MAX_HELD} bytes at once"
            self._refuse_body(HTTPStatus.SERVICE_UNAVAILABLE, problem)
        except GatewayError:
            origin.record(self._verdict)
            raise
        reason = self._verdict.reason + secrets.note
        origin.record(replace(self._verdict, reason=reason, credentials=secrets.names))

    def _refuse_body(self, status: HTTPStatus, problem: str) -> NoReturn:
        reason = f"the proxy must read this request's whole body, which {problem}"
        self._origin.record(Verdict.denial(self._origin.host, self._origin.port, reason))
        raise RefusalError(status, reason)

    def pass_reply(self, fields: Fields, *, has_body: bool) -> Fields:
        """Returns a reply's fields with secrets masked. Refuses a body that cannot be masked."""
        return self._secrets.pass_reply(fields, has_body=has_body)


def _read_request(origin: Origin, head: Head) -> Request:
    methods = [head.method]
    if origin.context.policy.is_governed(origin.host, origin.port) or origin.context.budget.terms:
        methods += (overrides := {*_values(head, _METHOD_OVERRIDES)})
        if len(overrides) > 1:
            origin.deny("its headers ask the server to use several methods")
        if _values(head, _PATH_OVERRIDES):
            origin.deny("a header asks the server to use another path")
    if not all(map(_METHOD.fullmatch, methods)) or not _TARGET.fullmatch(head.target):
        origin.deny("the request's method or target is malformed")
    if head.method.upper() == b"CONNECT":
        origin.deny("CONNECT goes to the proxy, not through it")
    # The request is kept while it lasts, and all paths that are too long have the same verdict.
    path = head.target.partition(b"?")[0].decode(errors="replace")[: MAX_PATH + 1]
    names = dict.fromkeys(map(bytes.decode, map(bytes.upper, methods)))
    return Request(tuple(names), path, bool(head.upgrade))


def _values(head: Head, names: Iterable[bytes]) -> list[bytes]:
    """Returns the values of the named fields. As CGI servers do, it reads `_` in a name as `-`."""
    return [value for name, value in head.fields if name.lower().replace(b"_", b"-") in names]
