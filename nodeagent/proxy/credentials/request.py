"""This module puts the secrets into one request, and masks them in its reply."""

import base64
import functools
from typing import TYPE_CHECKING

from nodeagent.ipc.secrets import SecretValue
from nodeagent.model.plan import PlannedCredential
from nodeagent.model.secret_sources import MADE, Source
from nodeagent.proxy.credentials import aws_requests, injection, signing
from nodeagent.proxy.credentials.injection import SandboxCredentials
from nodeagent.proxy.credentials.masking import (
    Masker,
    MessageMasker,
    asterisks,
    base64_spellings,
    spellings,
)
from nodeagent.proxy.credentials.masks import MaskBook, Meaning
from nodeagent.proxy.parsers.http1 import MAX_HEAD, Fields, Head
from nodeagent.proxy.refusals import GatewayError
from nodeagent.proxy.transport.bodies import RequestBody

if TYPE_CHECKING:
    from nodeagent.proxy.origin import Origin

MAX_HEAD_WITH_SECRETS = 2 * MAX_HEAD
"""A head full of placeholders would otherwise grow to megabytes."""
_CREDENTIALS_PER_TURN = 4
_IN_MESSAGES = (b"application/grpc", b"application/connect+")
_ENCODINGS = (b"content-encoding", b"grpc-encoding")
_COMPRESSION_OFFERS = {b"accept-encoding", b"grpc-accept-encoding", b"sec-websocket-extensions"}
_NOTHING_TO_MASK = Masker(())


class RequestSecrets:
    """This knows which secrets one request carries, and what to hide in its reply."""

    def __init__(self, origin: "Origin", head: Head, body: RequestBody) -> None:
        self._origin = origin
        self._head = head
        self._body = body
        self._injected = 0
        self._hidden: dict[bytes, Meaning | None] = {}
        self._mask_of = functools.partial(_mask_of, origin.context.masks, self._hidden)
        self._renewals: _Renewals | None = None
        self._is_for_s3 = False
        self._must_read_reply = False
        self.masker = _NOTHING_TO_MASK
        self.names: tuple[str, ...] = ()
        self.may_have_waited = False
        """Whether it carries a secret whose source may have taken seconds."""
        self.note = ""
        """This is added to the reason of the request's verdict."""

    async def put_in(self) -> None:
        """Changes the head in place. Nothing may change it afterwards."""
        origin = self._origin
        bound = origin.context.credentials.bound_to(origin.host, origin.port)
        if origin.context.masks:
            await self._restore_placeholders(bound)
        as_sent, signer = self._head.fields, bound and signing.signer_for(origin, self._head)
        for count, (placeholder, credential) in enumerate(bound.items(), 1):
            if credential.source == Source.SIGV4:  # Nothing ever takes such a placeholder's place.
                await self._fetch(credential, is_needed=False)
            else:
                await self._inject(placeholder, credential, as_sent)
            if count % _CREDENTIALS_PER_TURN == 0:
                await origin.context.scheduler.enter()
        if signer and self._may_travel(signer[1]):
            await self._sign(*signer)
        elif self._must_read_reply:
            self._ask_for_no_compression()
        if origin.is_upstream and (login := origin.context.dialer.login):
            self._hidden |= dict.fromkeys(spellings(login))
        if renewed := [each for each in bound.values() if each.mask and each.source in MADE]:
            self._renewals = _Renewals(origin.context.credentials, renewed, self._hidden)
        self.masker = Masker(self._hidden, self._mask_of, self._renewals)

    def pass_reply(self, fields: Fields, *, has_body: bool) -> Fields:
        """Returns a reply's fields with secrets masked. Refuses a body that cannot be masked."""
        is_compressed = is_in_messages = is_object = False
        for name, value in fields:
            if (name := name.lower()) in _ENCODINGS:
                is_compressed |= value.lower() not in (b"identity", b"")
            elif name == b"content-type":
                is_in_messages |= value.startswith(_IN_MESSAGES)
            elif name == b"etag":
                # S3 returns an object as it was stored, and only its own words could repeat the
                # request.
                is_object = self._is_for_s3 and self._injected == 1
        if is_compressed and has_body and self._must_read_reply and not is_object:
            raise GatewayError(
                "the origin compressed its reply to a request that carried a secret, so it cannot "
                "be masked; `mask: false` on the secret would let it pass"
            )
        if self._hidden and is_in_messages:
            self.masker = MessageMasker(self._hidden, self._mask_of, self._renewals)
        return self.masker.fields(fields)

    async def _restore_placeholders(self, bound: dict[bytes, PlannedCredential]) -> None:
        head, context = self._head, self._origin.context
        for count, (placeholder, credential) in enumerate(bound.items(), 1):
            head.fields = context.masks.restore_fields(head.fields, credential, placeholder)
            head.target = context.masks.restore_query(head.target, credential, placeholder)
            if count % _CREDENTIALS_PER_TURN == 0:
                await context.scheduler.enter()

    async def _fetch(self, credential: PlannedCredential, *, is_needed: bool) -> SecretValue:
        """Even one that is not needed is masked: the origin may have it from an earlier request."""
        origin, credentials = self._origin, self._origin.context.credentials
        if credential.source not in MADE:
            answer = await credentials.value(credential.secret)
        else:
            if is_needed:
                self._body.step_aside()
            answer = await credentials.made(credential, only_to_mask=not is_needed)
        if credential.mask:
            hidden = _to_hide(credentials, credential)
            # Of two secrets with one value, a mask means the one sent.
            is_sent = is_needed and credential.source != Source.SIGV4
            self._hidden |= hidden if is_sent else hidden | self._hidden
        if is_needed and answer.failure:
            raise GatewayError(
                f"the node cannot get the secret {credential.secret}: {answer.failure}"
            )
        if is_needed and not (answer.key if credential.source == Source.SIGV4 else answer.value):
            raise GatewayError(f"the node cannot read the secret {credential.secret}")
        if is_needed and answer.token_endpoint:
            host, port, path = answer.token_endpoint
            is_there = (host, port) == (origin.host, origin.port)
            if is_there and injection.is_same_endpoint(self._head.target, path):
                origin.deny(f"the secret {credential.secret} is never sent to its own token_url")
        return answer

    def _may_travel(self, credential: PlannedCredential) -> bool:
        if not (may_travel := bool(self._origin.tls or credential.allow_plaintext)):
            self.note += (
                f"; the secret {credential.secret} was withheld, as it travels only over TLS"
            )
        return may_travel

    def _add(self, credential: PlannedCredential) -> None:
        """Counts it as sent, unless it was taken away while the request waited."""
        origin = self._origin
        if credential.source in MADE:
            bound = origin.context.credentials.bound_to(origin.host, origin.port)
            if credential not in bound.values():
                name = credential.secret
                raise GatewayError(f"the settings of the secret {name} have just changed")
            self.may_have_waited = True
        self._injected += 1
        self._must_read_reply |= credential.mask
        self.names = tuple(sorted({*self.names, credential.secret}))

    async def _sign(self, placeholder: bytes, credential: PlannedCredential) -> None:
        key = (await self._fetch(credential, is_needed=True)).key
        assert key
        request = signing.Signing(self._origin, self._head, credential.secret, key)
        await request.prepare(self._body)
        self._add(credential)
        self._is_for_s3 = key.service in aws_requests.S3
        if self._must_read_reply:
            self._ask_for_no_compression()
        signature = request.sign(placeholder, credential)
        if credential.mask:  # With it, the request could be made again from anywhere.
            self._hidden[signature] = None

    async def _inject(
        self, placeholder: bytes, credential: PlannedCredential, as_sent: Fields
    ) -> None:
        head = self._head
        holders = injection.holders(head.fields, credential, placeholder)
        in_query = injection.into_query(head.target, credential, placeholder, b"") != head.target
        is_needed = bool(holders or in_query) and self._may_travel(credential)
        secret = (await self._fetch(credential, is_needed=is_needed)).value
        if not (is_needed and secret):
            return
        fields, target = [*head.fields], head.target
        for position in holders:
            name, value = fields[position]
            fields[position] = name, injection.into_value(value, placeholder, secret)
        if in_query:
            target = injection.into_query(target, credential, placeholder, secret)
        if len(target) + sum([len(value) for _, value in fields]) > MAX_HEAD_WITH_SECRETS:
            limit = f"the limit of {MAX_HEAD_WITH_SECRETS} bytes"
            self._origin.deny(f"with its secrets put in, the head is over {limit}")
        if credential.mask and (login := injection.login_with(head.fields, placeholder)):
            forms = base64_spellings(base64.b64encode(login.replace(placeholder, secret)))
            # By now `login` may hold another secret, which must not follow this one's mask.
            sent = injection.login_with(as_sent, placeholder)
            meaning = Meaning(credential.secret, sent) if sent else None
            self._hidden |= dict.fromkeys(forms, meaning)
        self._add(credential)
        head.fields, head.target = fields, target

    def _ask_for_no_compression(self) -> None:
        head, asked = self._head, [b"Accept-Encoding"]
        kept = [pair for pair in head.fields if pair[0].lower() not in _COMPRESSION_OFFERS]
        if len(kept) < len(head.fields) and head.values(b"grpc-accept-encoding"):
            asked.append(b"Grpc-Accept-Encoding")
        for name in asked:
            kept.append((name.lower() if head.version == "2" else name, b"identity"))
        head.fields = kept


class _Renewals:
    """This has a long reply masked of the values that the sandbox has used since it began."""

    def __init__(
        self,
        credentials: SandboxCredentials,
        renewed: list[PlannedCredential],
        hidden: dict[bytes, Meaning | None],
    ) -> None:
        self._credentials = credentials
        self._renewed = renewed
        self._hidden = hidden
        self._at_first = dict(hidden)
        self._values_seen = credentials.values_seen

    def __call__(self) -> dict[bytes, Meaning | None] | None:
        if self._values_seen == self._credentials.values_seen:
            return None
        self._values_seen = self._credentials.values_seen
        self._hidden.clear()
        for credential in self._renewed:
            self._hidden |= _to_hide(self._credentials, credential)
        self._hidden |= self._at_first
        return self._hidden


def _to_hide(
    credentials: SandboxCredentials, credential: PlannedCredential
) -> dict[bytes, Meaning | None]:
    meaning = None if credential.source == Source.SIGV4 else Meaning(credential.secret)
    return dict.fromkeys(credentials.spellings(credential.secret), meaning)


def _mask_of(masks: MaskBook, hidden: dict[bytes, Meaning | None], secret: bytes) -> bytes:
    meaning = hidden[secret]
    return masks.mask_for(meaning, len(secret)) if meaning else asterisks(secret)
