"""These are the messages by which the proxy gets a secret from the supervisor."""

from nodeagent.ipc.launcher import Message


class SecretRequest(Message, frozen=True):
    """The proxy sends this to ask for a secret. A `SecretValue` with the same serial answers it."""

    sandbox: str
    serial: int
    name: str


class SecretValue(Message, frozen=True):
    """This carries a secret to the proxy, with descriptors that show whether its file changes."""

    serial: int
    value: bytes | None
    """It is None if the secret cannot be read, or the sandbox may not use it."""
    stamps: tuple[int, ...] | None = None
    """These are the descriptors' stamps from before the read. With None, nothing is cached."""
