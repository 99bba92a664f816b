"""Writes the request of the client credentials grant (RFC 6749, 4.4), and reads its reply."""

import base64
import json
import math
from urllib.parse import quote_plus, urlencode

from nodeagent.model.hosts import join_port
from nodeagent.model.secret_sources import TokenUrl
from nodeagent.proxy.parsers import http1
from nodeagent.supervisor.egress.sources import values
from nodeagent.supervisor.egress.sources.failures import SourceError
from nodeagent.supervisor.egress.sources.token_client.messages import TokenRequest

_ERRORS = (
    *("invalid_request", "invalid_client", "invalid_grant", "invalid_scope", "invalid_target"),
    *("unauthorized_client", "unsupported_grant_type", "access_denied"),
)
"""Only these words of a server's are repeated, since any others might hold the client secret."""
_LONGEST_LIFE = 86400


def request_bytes(request: TokenRequest) -> bytes:
    host, port, target = (url := TokenUrl(request.url)).split_up()
    form: dict[str, str | bytes] = {"grant_type": "client_credentials", **request.parameters}
    fields = [
        (
            b"Host",
            join_port(host, None if port == (443 if url.is_secure else 80) else port).encode(),
        ),
        (b"User-Agent", b"nodeagent"),
        (b"Accept", b"application/json"),
        (b"Accept-Encoding", b"identity"),
        (b"Connection", b"close"),
        (b"Content-Type", b"application/x-www-form-urlencoded"),
    ]
    if request.is_basic:
        login = f"{quote_plus(request.client_id)}:{quote_plus(request.client_secret)}"
        fields.append((b"Authorization", b"Basic " + base64.b64encode(login.encode())))
    else:
        form |= {"client_id": request.client_id, "client_secret": request.client_secret}
    body = urlencode(form).encode()
    fields.append((b"Content-Length", b"%d" % len(body)))
    return http1.request_head(b"POST", target.encode(), fields) + body


def token_in(status: int, body: bytes) -> tuple[bytes, float | None]:
    """Returns the token and its life, or raises SourceError."""
    try:
        said = json.loads(body)
    except (ValueError, RecursionError):
        said = None
    said = said if isinstance(said, dict) else {}
    token, error = said.get("access_token"), said.get("error")
    named = f" ({error})" if error in _ERRORS else ""
    if 300 <= status < 400:
        raise SourceError(f"its token server answered {status}, and no redirect is followed")
    if not 200 <= status < 300:
        hint = "check client_id, the client secret, and oauth.login" if status == 401 else ""
        raise SourceError(f"its token server answered {status}{named}", hint)
    value = isinstance(token, str) and token.isascii() and values.one_line(token.encode())
    if not value:
        raise SourceError(f"its token server's reply has no valid access_token{named}")
    return value, _life(said.get("expires_in"))


def _life(written: object) -> float | None:
    """Some servers write it as a string, and some write 0 for a token that never expires."""
    try:
        life = float(written) if type(written) in (int, float, str) else 0  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        return None
    return min(life, _LONGEST_LIFE) if math.isfinite(life) and life > 0 else None
