"""A client's side of mutual TLS."""

import os
from dataclasses import dataclass
from typing import Self

from nodeagent.model.errors import InvalidInputError

File = str | os.PathLike[str]
_FILES = ("cert", "key", "ca")


@dataclass(frozen=True)
class Tls:
    """This names the PEM files with which a client reaches nodes over TCP.

    The files are read for each new connection, so they may be rotated.
    """

    cert: File
    """The client's certificate, which names the caller."""
    key: File
    """The private key of that certificate."""
    ca: File
    """The authority against which the nodes' certificates are checked."""
    server_name: str | None = None
    """The name that the nodes' certificates must have, if it is not the host in the address."""

    @classmethod
    def from_settings(cls, **given: str | None) -> Self | None:
        """Fills in what is not given from the environment, and returns None if nothing is set.

        The variables are `NODEAGENT_TLS_CERT`, `NODEAGENT_TLS_KEY`, `NODEAGENT_TLS_CA` and
        `NODEAGENT_TLS_SERVER_NAME`.
        """
        found = {
            name: given.get(name) or os.environ.get(f"NODEAGENT_TLS_{name.upper()}") or ""
            for name in (*_FILES, "server_name")
        }
        if not any(found.values()):
            return None
        for name in (name for name in _FILES if not found[name]):
            raise InvalidInputError(f"TLS also needs --tls-{name}, or NODEAGENT_TLS_{name.upper()}")
        return cls(**found)


def read_pem(path: File) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    if b"-----BEGIN" not in content:
        raise InvalidInputError(f"{path} is not in PEM form")
    return content
