"""The config's sections for secrets that the node makes. docs/minted-credentials.md has each."""

import enum
import re
from collections.abc import Mapping, Sequence
from typing import Self

from nodeagent.model.decode import HostPath
from nodeagent.model.errors import InvalidInputError, quoted
from nodeagent.model.hosts import as_address, normal_host, split_port
from nodeagent.model.spec import Section


class Source(enum.StrEnum):
    """A source is where a secret comes from. Each is a key of the secret's entry."""

    FILE = "file"
    ENV = "env"
    OAUTH = "oauth"
    SIGV4 = "sigv4"
    COMMAND = "command"


MADE = frozenset((Source.OAUTH, Source.SIGV4, Source.COMMAND))
"""These sources may be slow or down, so nothing waits for one unless it needs the value."""

_URL = re.compile(r"(https?)://([^/?#@\s]+)([/?][!-\"$-~]*)?")


class TokenUrl(str):
    """This is the URL of an OAuth server's token endpoint."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not _URL.fullmatch(text):
            # Without the text, which may hold a password.
            raise ValueError("write a URL like https://login.example.com/token, with no login")
        (url := cls(text)).split_up()
        return url

    def split_up(self) -> tuple[str, int, str]:
        """Returns its host, its port, and its path with any query."""
        parts = _URL.fullmatch(self)
        assert parts
        (host, port), target = split_port(parts[2]), parts[3] or ""
        port = port or (443 if self.is_secure else 80)
        return normal_host(host), port, target if target.startswith("/") else f"/{target}"

    @property
    def is_secure(self) -> bool:
        return self.startswith("https:")

    def loopback_addresses(self, pinned: Mapping[str, Sequence[str]]) -> Sequence[str]:
        """Returns its host's addresses if they are known to be the node's loopback, or none."""
        host = self.split_up()[0]
        places = pinned.get(host) or (("127.0.0.1", "::1") if host == "localhost" else (host,))
        return places if all(each and each.is_loopback for each in map(as_address, places)) else ()


class ClientLogin(enum.StrEnum):
    """This says how the node shows a token server its client id and secret (RFC 6749, 2.3.1)."""

    BASIC = "basic"
    FORM = "form"


class OAuth(Section, frozen=True):
    """These settings get tokens by OAuth's client credentials grant."""

    token_url: TokenUrl
    client_id: str
    client_secret_file: HostPath
    scopes: tuple[str, ...] = ()
    audience: str | None = None
    resource: str | None = None
    login: ClientLogin = ClientLogin.BASIC

    def __post_init__(self) -> None:
        if not self.client_id:
            raise InvalidInputError("is empty; give the client's id", field="client_id")


class AwsName(str):
    """This is the name of a region or a service, as it stands in a signature's scope."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9._-]{0,63}", text):
            raise ValueError(f"{quoted(text)} is not one name, like eu-west-1 or s3")
        return cls(text)


class SigV4(Section, frozen=True):
    """These settings have requests signed with AWS's Signature Version 4."""

    credentials_file: HostPath
    region: AwsName
    service: AwsName
    profile: str | None = None
