"""This module puts the secrets into one request, and masks them in its reply."""

import base64
import functools

from nodeagent.model.plan import PlannedCredential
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

MAX_HEAD_WITH_SECRETS = 2 * MAX_HEAD
"""A head full of placeholders would otherwise grow to megabytes."""
_CREDENTIALS_PER_TURN = 4
_IN_MESSAGES = (b"application/grpc", b"application/connect+")
_ENCODINGS = (b"content-encoding", b"grpc-encoding")


class RequestSecrets:
    """This knows which secrets one request carries, and what to hide in its reply."""

    def __init__(self, origin: Origin, head: Head) -> None:
        self._origin = origin
        self._head = head
        self._injected: list[PlannedCredential] = []
        self._hidden: dict[bytes, Meaning | None] = {}
        self._mask_of = functools.partial(_mask_of, origin.context.masks, self._hidden)
        self.masker = Masker(())
        self.note = ""
        """This is added to the reason of the request's verdict."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(sorted({credential.secret for credential in self._injected}))

    async def put_in(self) -> None:
        """Changes the head in place. Nothing may change it afterwards."""
        origin = self._origin
        bound = origin.context.credentials.bound_to(origin.host, origin.port)
        if origin.context.masks:
            await self._restore_placeholders(bound)
        as_sent = self._head.fields
        for count, (placeholder, credential) in enumerate(bound.items(), 1):
            await self._inject(placeholder, credential, as_sent)
            if count % _CREDENTIALS_PER_TURN == 0:
                await origin.context.scheduler.enter()
        if origin.is_upstream and (login := origin.context.dialer.login):
            self._hidden |= dict.fromkeys(spellings(login))
        self.masker = Masker(self._hidden, self._mask_of)
        if self._must_read_reply:
            self._ask_for_no_compression()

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
            self.note += (
                f"; the secret {credential.secret} was withheld, as it travels only over TLS"
            )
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
