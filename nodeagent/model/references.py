"""References to images in registries, as Docker writes them, and always with their host."""

import re
from typing import NamedTuple, Self

from nodeagent.model.errors import quoted
from nodeagent.model.hosts import join_port, normal_host, split_port

MAX_LENGTH = 255

_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_HOST = re.compile(rf"{_LABEL}(?:\.{_LABEL})*(?::[0-9]+)?")
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_IN_REGISTRY = re.compile(
    rf"({_COMPONENT}(?:/{_COMPONENT})*)(?::(\w[\w.-]{{0,127}}))?(?:@(sha256:[0-9a-f]{{64}}))?",
    re.ASCII,
)


class RegistryHost(str):
    """This is a registry's `HOST` or `HOST:PORT`."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if not _HOST.fullmatch(text := text.strip()):
            # Without the text, which may hold a password.
            raise ValueError("write HOST or HOST:PORT alone, like registry.example.com")
        host, port = split_port(text)
        if not _is_host(written := join_port(normal_host(host), port)):
            raise ValueError(f"a reference would take {written} for a path; write {written}:443")
        return cls(written)

    def is_same(self, other: str) -> bool:
        return self.removesuffix(":443") == other.removesuffix(":443")


class Reference(NamedTuple):
    """A reference names an image in a registry, by a tag or by the digest of its manifest."""

    registry: RegistryHost
    repository: str
    tag: str
    digest: str

    @classmethod
    def parse(cls, text: str) -> Self:
        host, _, path = text.partition("/")
        found = _IN_REGISTRY.fullmatch(path) if len(text) <= MAX_LENGTH else None
        if not (found and _is_host(host) and _HOST.fullmatch(host)):
            shown = "text with a login" if "/" in text.partition("@")[2] else quoted(text)
            raise ValueError(
                f"{shown} is not a reference; write HOST/PATH:TAG or HOST/PATH@sha256:DIGEST, "
                f"with the path in lower case, in up to {MAX_LENGTH} characters"
            )
        repository, tag, digest = found.groups("")
        return cls(RegistryHost.parse(host), repository, tag or "latest", digest)

    @classmethod
    def in_name(cls, name: str) -> Self | None:
        """Returns the reference that an image's name spells, if any."""
        try:
            return cls.parse(name)
        except ValueError:
            return None

    def __str__(self) -> str:
        """A digest decides alone, so a tag beside it is left out."""
        version = f"@{self.digest}" if self.digest else f":{self.tag}"
        return f"{self.registry}/{self.repository}{version}"


def _is_host(first_component: str) -> bool:
    return "." in first_component or ":" in first_component or first_component == "localhost"
