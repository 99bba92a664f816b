"""This module signs a request with botocore, which is loaded only on a node that has an AWS key."""

from collections.abc import Collection
from urllib.parse import quote_from_bytes, unquote_to_bytes

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials

from nodeagent.ipc.secrets import SigningKey
from nodeagent.proxy.credentials.aws_requests import S3
from nodeagent.proxy.parsers.http1 import Fields, Head

_REPLACED = (b"authorization", b"x-amz-date", b"x-amz-security-token", b"x-amz-content-sha256")
_ALWAYS_SIGNED = (b"x-amz-", b"content-type", b"content-md5")
_NEVER_SIGNED = (b"date", b"host")
"""botocore would put its time in `Date`. The host is added apart, as HTTP/2 has no such field."""


def signed_fields(
    head: Head, host: bytes, key: SigningKey, payload: bytes, also_signed: Collection[bytes]
) -> Fields:
    """Returns the head's fields with a new signature. Raises UnicodeError for what is not UTF-8."""
    path, _, query = head.target.partition(b"?")
    if key.service in S3:  # It decodes a path, and checks the signature of its own encoding.
        path = "/".join(map(_encoded, path.split(b"/"))).encode()
    request = AWSRequest(head.method.decode(), f"https://host{path.decode()}?{_canonical(query)}")
    request.headers["host"] = host.decode()
    kept = [pair for pair in head.fields if pair[0].lower() not in _REPLACED]
    for written, value in kept:
        name = written.lower()
        if (name in also_signed or name.startswith(_ALWAYS_SIGNED)) and name not in _NEVER_SIGNED:
            request.headers[name.decode()] = value.decode()  # This adds, and replaces nothing.
    if head.values(b"x-amz-content-sha256"):
        request.headers["X-Amz-Content-SHA256"] = payload.decode()
    credentials = ReadOnlyCredentials(key.key_id, key.secret_key, key.session_token or None)
    signer = (S3SigV4Auth if key.service in S3 else SigV4Auth)(credentials, key.service, key.region)
    signer.payload = lambda _: payload.decode()  # It would want to read the body itself.
    signer.add_auth(request)
    spell = bytes if head.version == "2" else bytes.title
    added = ((name, request.headers[name.decode()]) for name in _REPLACED)
    return kept + [(spell(name), value.encode()) for name, value in added if value]


def _canonical(query: bytes) -> str:
    """Encodes a query as the service will to check it. botocore expects that to have been done."""
    pairs = (each.partition(b"=") for each in query.replace(b"+", b" ").split(b"&") if each)
    return "&".join(f"{_encoded(name)}={_encoded(value)}" for name, _, value in pairs)


def _encoded(text: bytes) -> str:
    return quote_from_bytes(unquote_to_bytes(text), "")
