"""Decides which headers pass between a client and a sandbox. Nothing here does any I/O."""

import re
from collections.abc import Callable, Iterable

from nodeagent.gateway.e2b.ports.connection import bad_gateway

Header = tuple[bytes, bytes]

TOKEN_HEADER = "e2b-traffic-access-token"

_OF_ONE_HOP = {
    b"connection",
    b"expect",
    b"http2-settings",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"sec-websocket-accept",
    b"sec-websocket-extensions",
    b"sec-websocket-key",
    b"sec-websocket-protocol",
    b"sec-websocket-version",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
}
_FOR_THE_GATEWAY = {TOKEN_HEADER.encode(), b"e2b-sandbox-id", b"e2b-sandbox-port"}
_OF_CREDENTIALS = {b"authorization", b"x-api-key", b"x-access-token"}
"""An application may have uses of its own for these, so they go only if they hold our secrets."""

_NEVER_FROM_A_SANDBOX = {
    b"date",  # The gateway adds its own.
    # These reach beyond the response: to the whole host, or to the domain above it.
    b"alt-svc",
    b"clear-site-data",
    b"nel",
    b"report-to",
    b"strict-transport-security",
    # A web server in front of the gateway would act on these.
    b"x-accel-expires",
    b"x-accel-redirect",
    b"x-sendfile",
}
_ON_THE_SHARED_HOST = {
    b"content-security-policy": b"sandbox; default-src 'none'",
    b"x-content-type-options": b"nosniff",
    b"cache-control": b"no-store",
}
"""On the gateway's own host, a response must not run as a page, or be stored under a URL."""
_NOT_ON_THE_SHARED_HOST = {b"set-cookie", b"service-worker-allowed", b"surrogate-control"}
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


def for_the_sandbox(
    headers: Iterable[Header], is_secret: Callable[[str], bool], *, has_own_host: bool
) -> list[Header]:
    """Without a host of its own, the sandbox would get the cookies of the gateway's."""

    def passes(name: bytes, value: bytes) -> bool:
        if name in _OF_CREDENTIALS:
            return not is_secret(b"".join(value.split()[-1:]).decode("latin-1"))
        return name not in _FOR_THE_GATEWAY and (has_own_host or name != b"cookie")

    return [header for header in _end_to_end(headers) if passes(*header)]


def for_the_client(headers: Iterable[Header], *, has_own_host: bool) -> list[Header]:
    kept = [each for each in _end_to_end(headers) if each[0] not in _NEVER_FROM_A_SANDBOX]
    if any(_CONTROL.search(value) for _, value in kept):
        raise bad_gateway("the server sent a header with a control character")
    if has_own_host:
        # A cache must not give the response to someone who has no token.
        return [*map(_for_this_host_alone, kept), (b"vary", TOKEN_HEADER.encode())]
    dropped = _NOT_ON_THE_SHARED_HOST | _ON_THE_SHARED_HOST.keys()
    kept = [each for each in kept if not (each[0] in dropped or each[0].endswith(b"cache-control"))]
    return [*kept, *_ON_THE_SHARED_HOST.items()]


def _end_to_end(headers: Iterable[Header]) -> list[Header]:
    """Drops what concerns one connection. A length stays if it is what framed the message."""
    lowered = [(name.lower(), value) for name, value in headers]
    named = {
        token.strip().lower()
        for name, value in lowered
        if name == b"connection"
        for token in value.split(b",")
    }
    dropped = _OF_ONE_HOP | (named - {b"content-length"})
    if any(name == b"transfer-encoding" for name, _ in lowered):
        dropped.add(b"content-length")
    return [each for each in lowered if each[0] not in dropped]


def _for_this_host_alone(header: Header) -> Header:
    """A cookie with a `Domain` would also go to the gateway, and to other sandboxes."""
    name, value = header
    if name != b"set-cookie":
        return header
    cookie, *attributes = value.split(b";")
    kept = (each for each in attributes if each.partition(b"=")[0].strip().lower() != b"domain")
    return name, b";".join([cookie, *kept]).strip()
