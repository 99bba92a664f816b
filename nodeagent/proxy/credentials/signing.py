"""This module replaces the signature that a sandbox made with a placeholder by a real one."""

import hashlib
import importlib
import sys
from typing import TYPE_CHECKING, NoReturn

from nodeagent.ipc.secrets import SigningKey
from nodeagent.model.plan import PlannedCredential
from nodeagent.model.secret_sources import Source
from nodeagent.proxy.credentials import aws_requests
from nodeagent.proxy.parsers.http1 import Head
from nodeagent.proxy.refusals import GatewayError
from nodeagent.proxy.transport.bodies import RequestBody

if TYPE_CHECKING:
    from nodeagent.proxy.origin import Origin

_LIBRARY = "nodeagent.proxy.credentials.sigv4"
_HASHED_PER_TURN = 256 * 1024


def load_library() -> None:
    """Call this before privileges are dropped, after which the library may be unreadable."""
    importlib.import_module(_LIBRARY)


def signer_for(origin: "Origin", head: Head) -> tuple[bytes, PlannedCredential] | None:
    """Returns the placeholder in the request, and the credential that is to sign it, if any.

    SDKs take one key for all services. So where a key id's own secret is not bound, another of the
    sandbox's AWS secrets signs, if that is.
    """
    credentials = origin.context.credentials
    bound = credentials.bound_to(origin.host, origin.port)
    if not (signers := {key: each for key, each in bound.items() if each.source == Source.SIGV4}):
        return None
    claim, presigned = aws_requests.claim_of(head), aws_requests.presigned_key_id(head)
    if (key_id := claim.key_id if claim else presigned) and credentials.is_aws_key(key_id):
        return key_id, signers.get(key_id) or next(iter(signers.values()))
    for placeholder, credential in signers.items():  # A client that cannot sign sends it as a key.
        if any(_carries(credential, placeholder, *pair) for pair in head.fields):
            return placeholder, credential
    return None


class Signing:
    """This signs one request: `prepare` may wait for its body, and `sign` ends its changes."""

    def __init__(self, origin: "Origin", head: Head, name: str, key: SigningKey) -> None:
        self._origin = origin
        self._head = head
        self._name = name
        self._key = key
        self._payload = b""
        claim = aws_requests.claim_of(head)
        self._signed_by_client = claim.headers if claim else frozenset()

    async def prepare(self, body: RequestBody) -> None:
        """Refuses what must not be signed, and settles the hash of the body."""
        head, service = self._head, self._key.service
        if aws_requests.presigned_key_id(head) is not None:
            self._refuse("a presigned URL needs the real key; make the call with the SDK instead")
        if problem := aws_requests.why_not_signed(head, self._key):
            self._refuse(problem)
        declared, was_read = aws_requests.declared_payload(head), body.data is not None
        form = b""
        if aws_requests.has_call_in_body(service):
            form = bytes((await body.read())[: aws_requests.MAX_FORM + 1])
        if aws_requests.would_mint(service, head, form):
            self._refuse("this call could give the sandbox credentials of its own")
        # One who has read the body before may have changed it.
        if declared and not (was_read and len(declared) == 64):
            self._payload = declared
        elif service in aws_requests.S3 and self._origin.tls and not (was_read or body.is_empty):
            self._payload = b"UNSIGNED-PAYLOAD"
        else:
            self._payload = await self._hash_of(b"" if body.is_empty else await body.read())

    def sign(self, placeholder: bytes, credential: PlannedCredential) -> bytes:
        """Changes the head, and returns the signature."""
        if _LIBRARY not in sys.modules:  # The proxy is about to be restarted with it.
            raise GatewayError(f"the node cannot sign with the secret {self._name} yet")
        from nodeagent.proxy.credentials import sigv4

        head = self._head
        host = head.authority or head.values(b"host")[0]
        head.fields = [pair for pair in head.fields if not _carries(credential, placeholder, *pair)]
        try:
            fields = sigv4.signed_fields(
                head, host, self._key, self._payload, self._signed_by_client
            )
        except ValueError:
            self._refuse("its path or a signed header is not UTF-8")
        head.fields = fields
        return head.values(b"authorization")[0].rpartition(b"=")[2]

    async def _hash_of(self, data: bytes | bytearray) -> bytes:
        digest = hashlib.sha256()
        for start in range(0, len(data), _HASHED_PER_TURN):
            if start:
                await self._origin.context.scheduler.enter()
            digest.update(data[start : start + _HASHED_PER_TURN])
        return digest.hexdigest().encode()

    def _refuse(self, problem: str) -> NoReturn:
        self._origin.deny(f"the secret {self._name} does not sign this request: {problem}")


def _carries(credential: PlannedCredential, placeholder: bytes, name: bytes, value: bytes) -> bool:
    return placeholder in value and name.lower().decode("latin-1") in credential.headers
