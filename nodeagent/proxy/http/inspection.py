"""This module judges requests, and injects and masks secrets, for HTTP/1 and HTTP/2 alike."""

import base64
import functools
import re
from collections.abc import Iterable
from typing import Self

from msgspec.structs import replace

from nodeagent.model.plan import PlannedCredential
from nodeagent.model.status import Verdict
from nodeagent.policy.egress import Request
from nodeagent.policy.paths import MAX_PATH
from nodeagent.proxy.credentials import injection
from nodeagent.proxy.credentials.masking import (
    Masker,
    MessageMasker,
    asterisks,
    base64_spellings,
    spellings,
)
from nodeagent.proxy.credentials.masks import MaskBook, Meaning
from nodeagent.proxy.origin import Origin
from nodeagent.proxy.parsers.http1 import MAX_HEAD, Fields, Head
from nodeagent.proxy.refusals import GatewayError
from nodeagent.proxy.transport.connection import Connection

MAX_HEAD_WITH_SECRETS = 2 * MAX_HEAD
"""A head full of placeholders would otherwise grow to megabytes."""
_CREDENTIALS_PER_TURN = 4
_METHOD = re.compile(rb"[A-Za-z][A-Za-z_-]{0,31}")
_TARGET = re.compile(rb"\*|/[^\x00-\x20#\x7f]*")
_METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_PATH_OVERRIDES = (b"x-original-url", b"x-rewrite-url")
_IN_MESSAGES = (b"application/grpc", b"application/connect+")
_ENCODINGS = (b"content-encoding", b"grpc-encoding")


class Inspection:
    """An inspection follows one request from its verdict to the end of its reply.

    `begin` raises RefusalError for a denied request. `prepare` changes the head in place. The
    caller must call `close` when the request is over.
    """

    @classmethod
    async def begin(cls, origin: Origin, head: Head) -> Self:
        request = _read_request(origin, head)
        return cls(origin, head, request, await origin.begin_request(request))

    def __init__(self, origin: Origin, head: Head, request: Request, verdict: Verdict) -> None:
        self._origin = origin
        self._head = head
        self._injected: list[PlannedCredential] = []
        self._hidden: dict[bytes, Meaning | None] = {}
        self._mask_of = functools.partial(_mask_of, origin.context.masks, self._hidden)
        self.masker = Masker(())
        self._request = request
        self._verdict = verdict

    def close(self) -> None:
        self._origin.end_request(self._request)

    async def prepare(self, *, may_forward: bool = False, connected: bool = False) -> Connection:
        """Connects, unless the caller has, and only then puts the secrets in."""
        origin = self._origin
        try:
            connection = origin.connection if connected else None
            connection = connection or await origin.connect(may_forward=may_forward)
            bound = origin.context.credentials.bound_to(origin.host, origin.port)
            if origin.context.masks:
                await self._restore_placeholders(bound)
            as_sent = self._head.fields
            for count, (placeholder, credential) in enumerate(bound.items(), 1):
                await self._inject(placeholder, credential, as_sent)
                if count % _CREDENTIALS_PER_TURN == 0:
                    await origin.context.scheduler.enter()
        except GatewayError:
            origin.record(self._verdict)
            raise
        names = tuple(sorted({credential.secret for credential in self._injected}))
        origin.record(replace(self._verdict, credentials=names))
        if origin.is_upstream and (login := origin.context.dialer.login):
            self._hidden |= dict.fromkeys(spellings(login))
        self.masker = Masker(self._hidden, self._mask_of)
        if self._must_read_reply:
            self._ask_for_no_compression()
        return connection

    def pass_reply(self, fields: Fields, *, has_body: bool) -> Fields:
        """Returns a reply's fields with secrets masked. Refuses a body that cannot be masked."""
        codings = (value.lower() for name, value in fields if name.lower() in _ENCODINGS)
        if has_body and self._must_read_reply and set(codings) - {b"identity", b""}:
            raise GatewayError(
                "the origin compressed its reply to a request that carried a secret, so it cannot "
                "be masked; `mask: false` on the secret would let it pass"
            )
        kinds = (value for name, value in fields if name.lower() == b"content-type")
        if self._hidden and any(kind.startswith(_IN_MESSAGES) for kind in kinds):
            self.masker = MessageMasker(self._hidden, self._mask_of)
        return self.masker.fields(fields)

    @property
    def _must_read_reply(self) -> bool:
        return any(credential.mask for credential in self._injected)

    async def _restore_placeholders(self, bound: dict[bytes, PlannedCredential]) -> None:
        head, context = self._head, self._origin.context
        for count, (placeholder, credential) in enumerate(bound.items(), 1):
            head.fields = context.masks.restore_fields(head.fields, credential, placeholder)
            head.target = context.masks.restore_query(head.target, credential, placeholder)
            if count % _CREDENTIALS_PER_TURN == 0:
                await context.scheduler.enter()

    async def _inject(
        self, placeholder: bytes, credential: PlannedCredential, as_sent: Fields
    ) -> None:
        head, credentials = self._head, self._origin.context.credentials
        secret = await credentials.value(credential.secret)
        hidden = dict.fromkeys(credentials.spellings(credential.secret), Meaning(credential.secret))
        if credential.mask:  # The origin may have kept the secret from an earlier request.
            self._hidden |= {key: each for key, each in hidden.items() if key not in self._hidden}
        fields = injection.into_fields(head.fields, credential, placeholder, secret or b"")
        target = injection.into_query(head.target, credential, placeholder, secret or b"")
        if (fields, target) == (head.fields, head.target):
            return
        if not (self._origin.tls or credential.allow_plaintext):
            note = f"; the secret {credential.secret} was withheld, as it travels only over TLS"
            self._verdict = replace(self._verdict, reason=self._verdict.reason + note)
            return
        if not secret:
            raise GatewayError(f"the node cannot read the secret {credential.secret}")
        if len(target) + sum(len(value) for _, value in fields) > MAX_HEAD_WITH_SECRETS:
            limit = f"the limit of {MAX_HEAD_WITH_SECRETS} bytes"
            self._origin.deny(f"with its secrets put in, the head is over {limit}")
        if credential.mask:
            self._hidden |= hidden  # Of two secrets with one value, a mask means the one sent.
            if login := injection.login_with(head.fields, placeholder):
                forms = base64_spellings(base64.b64encode(login.replace(placeholder, secret)))
                # By now `login` may hold another secret, which must not follow this one's mask.
                sent = injection.login_with(as_sent, placeholder)
                meaning = Meaning(credential.secret, sent) if sent else None
                self._hidden |= dict.fromkeys(forms, meaning)
        head.fields, head.target = fields, target
        self._injected.append(credential)

    def _ask_for_no_compression(self) -> None:
        asked = [b"accept-encoding"]
        if self._head.values(b"grpc-accept-encoding"):
            asked.append(b"grpc-accept-encoding")
        dropped = {*asked, b"sec-websocket-extensions"}
        kept = [pair for pair in self._head.fields if pair[0].lower() not in dropped]
        spell = bytes if self._head.version == "2" else bytes.title
        self._head.fields = kept + [(spell(name), b"identity") for name in asked]


def _mask_of(masks: MaskBook, hidden: dict[bytes, Meaning | None], secret: bytes) -> bytes:
    meaning = hidden[secret]
    return masks.mask_for(meaning, len(secret)) if meaning else asterisks(secret)


def _read_request(origin: Origin, head: Head) -> Request:
    methods = [head.method]
    if origin.context.policy.is_governed(origin.host, origin.port):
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
    names = dict.fromkeys(method.decode().upper() for method in methods)
    return Request(tuple(names), path, websocket=bool(head.upgrade))


def _values(head: Head, names: Iterable[bytes]) -> list[bytes]:
    """Returns the values of the named fields. As CGI servers do, it reads `_` in a name as `-`."""
    return [value for name, value in head.fields if name.lower().replace(b"_", b"-") in names]
