"""These are the messages by which the proxy gets a secret from the supervisor."""

from msgspec import Struct

from nodeagent.ipc.launcher import Message


class SecretRequest(Message, frozen=True):
    """The proxy sends this to ask for a secret. A `SecretValue` with the same serial answers it."""

    sandbox: str
    serial: int
    name: str
    only_to_mask: bool = False
    """With this, no source is asked or waited for, and the answer has only `hidden`."""


class SigningKey(Struct, frozen=True):
    """This is an AWS key, with the one region and service for which it may sign."""

    key_id: str
    secret_key: str
    session_token: str
    region: str
    service: str

    def __repr__(self) -> str:
        return "SigningKey(...)"


class SecretValue(Message, frozen=True):
    """This carries a secret to the proxy, with descriptors that show whether its file changes."""

    serial: int
    value: bytes | None
    """This takes a placeholder's place. It is None if there is none that the sandbox may use."""
    stamps: tuple[int, ...] | None = None
    """These are the descriptors' stamps from before the read. With None, nothing is cached."""
    failure: str = ""
    """This tells the sandbox what kind of failure left the node without the secret."""
    hidden: tuple[bytes, ...] = ()
    """These are masked in replies too. They are what the source has made that may be valid."""
    key: SigningKey | None = None
    token_endpoint: tuple[str, int, str] | None = None
    """The value never goes to this host, port and path, where it might buy another token."""
