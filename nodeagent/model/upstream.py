"""The address of a site's own proxy, through which the node's proxy may have to connect."""

import base64
import urllib.parse
from typing import Self

from msgspec import Struct

from nodeagent.model.decode import HostPath
from nodeagent.model.hosts import normal_host, split_port


class Upstream(Struct, frozen=True):
    """An upstream is the host, port and login of a site's proxy."""

    host: str
    port: int | None
    """It is None if `host` is the path of a Unix socket."""
    login: bytes = b""
    """This is `user:password` in base64."""


class UpstreamUrl(HostPath):
    """This is a proxy's URL: `http://[USER:PASSWORD@]HOST:PORT` or `unix:[USER:PASSWORD@]PATH`."""

    @classmethod
    def resolve(cls, text: str, base: str | None) -> Self:
        try:
            login, upstream = _split(text)
            if upstream.port is None:
                text = f"unix:{login}{HostPath.resolve(upstream.host, base)}"
        except ValueError:
            # Without the text, which may hold a password.
            raise ValueError("write http://[USER:PASSWORD@]HOST:PORT or unix:PATH") from None
        return cls(text)

    def parsed(self) -> Upstream:
        return _split(self)[1]


def _split(text: str) -> tuple[str, Upstream]:
    """Returns the login as it was written, and the parsed upstream."""
    is_unix = text.startswith("unix:")
    if not is_unix and not text.lower().startswith("http://"):
        raise ValueError
    rest = text[len("unix:" if is_unix else "http://") :]
    login, at, place = ("", "", rest) if rest.startswith("/") else rest.rpartition("@")
    user, _, password = login.partition(":")
    token = base64.b64encode(urllib.parse.unquote_to_bytes(f"{user}:{password}")) if at else b""
    if is_unix:
        return login + at, Upstream(place, None, token)
    host, port = split_port(place.removesuffix("/"))
    return login + at, Upstream(normal_host(host), port or 80, token)
