"""What the supervisor and the token client say to each other."""

from nodeagent.ipc.launcher import Message
from nodeagent.ipc.proxy import Configure


class TokenRequest(Message, frozen=True):
    """This asks for one token. A `Token` or a `NoToken` answers it."""

    network: Configure
    url: str
    client_id: str
    client_secret: bytes
    is_basic: bool
    parameters: dict[str, str]


class Token(Message, frozen=True):
    """This is an access token, with its life in seconds if the server gave one."""

    value: bytes
    life: float | None
    asked_at: float
    """By `boot_seconds`. The token's life cannot have begun before this."""


class NoToken(Message, frozen=True):
    """This has the two parts of a `SourceError`."""

    kind: str
    detail: str


Answer = Token | NoToken
