"""A client's side of mutual TLS."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nodeagent.model.errors import InvalidInputError

File = str | os.PathLike[str]
_FILES = ("cert", "key", "ca")


@dataclass(frozen=True)
class Tls:
    """PEM files. They are read for each new connection, so they may be rotated."""

    cert: File
    key: File
    ca: File
    """What the nodes' certificates are checked against."""
    server_name: str | None = None
    """The name that those must have, if it is not the one in the address."""

    @classmethod
    def from_settings(cls, **given: str | None) -> Self | None:
        """What is not given comes from NODEAGENT_TLS_CERT, _KEY, _CA and _SERVER_NAME."""
        found = {
            name: given.get(name) or os.environ.get(f"NODEAGENT_TLS_{name.upper()}") or ""
            for name in (*_FILES, "server_name")
        }
        if not any(found.values()):
            return None
        for name in (name for name in _FILES if not found[name]):
            raise InvalidInputError(f"TLS also needs --tls-{name}, or NODEAGENT_TLS_{name.upper()}")
        return cls(**found)

    def read(self, name: str) -> bytes:
        try:
            content = Path(path := getattr(self, name)).read_bytes()
        except OSError as error:
            raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
        if b"-----BEGIN" not in content:
            raise InvalidInputError(f"{path} is not in PEM form")
        return content
