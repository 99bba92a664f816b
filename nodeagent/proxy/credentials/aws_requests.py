"""This module reads what an AWS client asks for, and says what must not be signed. No I/O."""

import re
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from nodeagent.ipc.secrets import SigningKey
from nodeagent.proxy.parsers.http1 import Head

S3 = ("s3", "s3express", "s3-outposts", "s3-object-lambda")
"""These encode a path only once, and always want the payload's hash in a header."""
MAX_FORM = 256 * 1024

_CLAIM = re.compile(
    rb"(AWS4-[A-Z0-9-]+) +Credential=([^/, ]*)/([^, ]*)(?:, *SignedHeaders=([^, ]*))?"
)
_PRESIGNED = re.compile(rb"[?&](?:X-Amz-Credential|AWSAccessKeyId)=([^&%/]*)", re.IGNORECASE)
_PAYLOAD = re.compile(rb"[0-9a-f]{64}|UNSIGNED-PAYLOAD|STREAMING-UNSIGNED-PAYLOAD-TRAILER")

_STS_CALLS = re.compile(
    rb"Action=(GetCallerIdentity|GetAccessKeyInfo|DecodeAuthorizationMessage)\b"
)
_MINTING = {
    "sts": rb"Assume|Get\w{0,24}Token|Action=(?!GetCallerIdentity|GetAccessKeyInfo|DecodeAuth)\w",
    "iam": rb"CreateAccessKey|(Create|Reset)ServiceSpecificCredential|(Create|Update)LoginProfile",
    "s3": rb"^/v20180820/accessgrantsinstance/dataaccess",
    "s3express": rb"[?&]session\b",
    "ecr": rb"GetAuthorizationToken",
    "ecr-public": rb"GetAuthorizationToken",
    "codeartifact": rb"/authorization-token",
    "cognito-identity": rb"GetCredentialsForIdentity|GetOpenIdToken",
    "eks-auth": rb"/assume-role-for-pod-identity",
    "lakeformation": rb"/GetTemporary\w*Credentials|/AssumeDecoratedRole",
    "redshift": rb"GetClusterCredentials",
    "redshift-serverless": rb"GetCredentials",
    "sso-oauth": rb"^/token",
}
"""For each service, this finds the calls that answer with credentials, which cannot be masked."""
_CALL_IN_BODY = ("sts", "iam", "redshift")


class Claim(NamedTuple):
    """A claim is what a client's `Authorization` header says about its own signature."""

    algorithm: bytes
    key_id: bytes
    scope: list[bytes]
    headers: frozenset[bytes]


def claim_of(head: Head) -> Claim | None:
    for value in head.values(b"authorization"):
        if found := _CLAIM.match(value):
            signed = frozenset((found[4] or b"").lower().split(b";"))
            return Claim(found[1], found[2], found[3].split(b"/"), signed)
    return None


def presigned_key_id(head: Head) -> bytes | None:
    found = _PRESIGNED.search(head.target)
    return found[1] if found else None


def declared_payload(head: Head) -> bytes | None:
    """Returns what the client says of its body's hash. The service checks that against the body."""
    return b",".join(head.values(b"x-amz-content-sha256")) or None


def why_not_signed(head: Head, key: SigningKey) -> str:
    """Says what is wrong with the way in which the client signed, or returns ""."""
    if claim := claim_of(head):
        if claim.algorithm != b"AWS4-HMAC-SHA256":
            return "it signs only with AWS4-HMAC-SHA256, and not for several regions at once"
        if claim.scope[1:3] != [key.region.encode(), key.service.encode()]:
            asked = b" in ".join(claim.scope[2:0:-1])[:140].decode(errors="replace")
            return f"it signs only for {key.service} in {key.region}, and not for {asked}"
    if (payload := declared_payload(head)) and not _PAYLOAD.fullmatch(payload):
        return (
            "it cannot sign each chunk or event of a body; have the client send a whole body's "
            "hash or an unsigned payload"
        )
    return ""


def has_call_in_body(service: str) -> bool:
    return service.lower() in _CALL_IN_BODY


def would_mint(service: str, head: Head, body: bytes) -> bool:
    """Whether the call could answer with new credentials. `body` counts if `has_call_in_body`."""
    if not (minting := _MINTING.get(service.lower())):
        return False
    is_unreadable = len(body) > MAX_FORM or head.values(b"content-encoding")
    if has_call_in_body(service) and is_unreadable:
        return True
    parts = (head.target, *head.values(b"x-amz-target"), body)
    said = b"\n".join(map(unquote_to_bytes, parts))
    is_unknown = service.lower() == "sts" and not _STS_CALLS.search(said)
    return is_unknown or bool(re.search(minting, said, re.IGNORECASE))
