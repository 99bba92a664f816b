"""Hides secrets in what an origin sends back. Pure."""

import base64
import json
from collections.abc import Iterable
from urllib.parse import quote_from_bytes, quote_plus

_SHORTEST_BASE64 = 8
"""Less would turn up by chance."""


def spellings(secret: bytes) -> set[bytes]:
    """As it is, in a URL, in JSON, and within base64, where it may start at any of three places."""
    in_json = json.dumps(secret.decode("latin-1"))[1:-1]
    texts = [quote_from_bytes(secret, ""), quote_from_bytes(secret), quote_plus(secret), in_json]
    found = {secret, in_json.replace("/", "\\/").encode(), *map(str.encode, texts)}
    for before in range(3):
        encoded = base64.b64encode(bytes(before) + secret)
        own_part = encoded[(8 * before + 5) // 6 : 8 * (before + len(secret)) // 6]
        if len(own_part) >= _SHORTEST_BASE64:
            found.add(own_part)
    return found


class Masker:
    """Keeps every length, so that a reply's framing stays true."""

    def __init__(self, secrets: Iterable[bytes]) -> None:
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._held = b""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def whole(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, b"*" * len(secret))
        return data

    def fields(self, fields: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        return [(self.whole(name), self.whole(value)) for name, value in fields]

    def feed(self, data: bytes) -> bytes:
        """The next part of a stream. It holds back only an end that could begin a secret."""
        data = self.whole(self._held + data)
        cut = min((_start_of_unfinished(data, each) for each in self._secrets), default=len(data))
        self._held = data[cut:]
        return data[:cut]

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return held


def _start_of_unfinished(data: bytes, secret: bytes) -> int:
    position = max(len(data) - len(secret), -1)
    while (position := data.find(secret[:1], position + 1)) >= 0:
        if secret.startswith(data[position:]):
            return position
    return len(data)
