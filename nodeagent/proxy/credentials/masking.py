"""This module hides secrets in what an origin sends back. It does no I/O."""

import base64
import functools
import itertools
import json
from collections.abc import Callable, Iterable
from urllib.parse import quote_from_bytes, quote_plus

from nodeagent.linux.syscalls import memmem

_LONG = 8192
"""In data longer than this, the C library searches twice as fast as `find`."""
_GRPC_PREFIX = 5
"""Each gRPC message starts with a flag byte and four bytes of length."""
_SHORTEST_BASE64 = 8
"""A shorter string would turn up by chance."""

Renewed = Callable[[], Iterable[bytes] | None]
"""It returns all that is to be masked from now on, or None if that has not changed."""


def spellings(secret: bytes) -> set[bytes]:
    """Returns the secret as it is, in a URL, in JSON, and in base64 at each of three alignments."""
    in_json = json.dumps(secret.decode("latin-1"))[1:-1]
    texts = [quote_from_bytes(secret, ""), quote_from_bytes(secret), quote_plus(secret), in_json]
    found = {secret, in_json.replace("/", "\\/").encode(), *map(str.encode, texts)}
    for before in range(3):
        encoded = base64.b64encode(bytes(before) + secret)
        own_part = encoded[(8 * before + 5) // 6 : 8 * (before + len(secret)) // 6]
        if len(own_part) >= _SHORTEST_BASE64:
            found |= base64_spellings(own_part)
    return found


def base64_spellings(encoded: bytes) -> set[bytes]:
    """Returns base64 as it is, and as the JSON of some servers has it."""
    return {encoded, encoded.replace(b"/", b"\\/")}


def asterisks(secret: bytes) -> bytes:
    return b"*" * len(secret)


class Masker:
    """A masker replaces secrets with masks of equal length, so that a reply's framing stays valid.

    Every secret is looked for in the bytes as they came, so hiding one cannot uncover another.
    """

    def __init__(
        self,
        secrets: Iterable[bytes],
        mask_of: Callable[[bytes], bytes] = asterisks,
        renewed: Renewed | None = None,
    ) -> None:
        self._renewed = renewed
        self._secrets = sorted(secrets, key=len)
        """The longest comes last, so that its mask covers that of any secret within it."""
        self._mask_of = mask_of
        self._tail = b""
        """This is the end of the stream so far, if a secret could begin with it."""
        self._held = b""
        """This is the part of the tail that has not been given out, masked as far as is known."""

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def whole(self, data: bytes) -> bytes:
        spans = self._spans(data)
        return self._masked(data, spans) if spans else data

    def fields(self, fields: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        if not self._spans(b"".join(itertools.chain(*fields))):
            return fields
        return [(self.whole(name), self.whole(value)) for name, value in fields]

    def feed(self, data: bytes) -> bytes:
        """Masks the next part of a stream. It holds back only an end that could begin a secret."""
        raw, given_out = self._tail + data, len(self._tail) - len(self._held)
        so_far = raw[:given_out] + self._held + data if self._tail else data
        masked, start = self._masked(so_far, self._spans(raw)), len(raw)
        for secret in self._secrets:
            if secret[0] in raw[-len(secret) :]:
                start = min(start, _start_of_unfinished(raw, secret))
        cut = max(start, given_out)
        self._tail, self._held = raw[start:], masked[cut:]
        return masked[given_out:cut]

    def flush(self) -> bytes:
        """Returns what was held back. If that did begin a secret, the rest is still masked."""
        held, self._held = self._held, b""
        return held

    def _spans(self, data: bytes) -> list[tuple[int, bytes]]:
        if self._renewed and (secrets := self._renewed()) is not None:
            self._secrets = sorted(secrets, key=len)
        spans: list[tuple[int, bytes]] = []
        if len(data) <= _LONG and max(map(data.find, self._secrets), default=-1) < 0:
            return spans
        for secret in self._secrets:
            if len(data) > _LONG and not memmem(data, secret):
                continue
            position = -1
            while (position := data.find(secret, position + 1)) >= 0:
                spans.append((position, secret))
        return spans

    def _masked(self, data: bytes, spans: list[tuple[int, bytes]]) -> bytes:
        if not spans:
            return data
        masked, mask_of = bytearray(data), functools.cache(self._mask_of)
        for start, secret in spans:
            masked[start : start + len(secret)] = mask_of(secret)
        return bytes(masked)


class MessageMasker(Masker):
    """This masker holds nothing back at a gRPC message's end, where the peer may await a reply."""

    def __init__(
        self,
        secrets: Iterable[bytes],
        mask_of: Callable[[bytes], bytes] = asterisks,
        renewed: Renewed | None = None,
    ) -> None:
        super().__init__(secrets, mask_of, renewed)
        self._prefix = b""
        self._left = 0

    def feed(self, data: bytes) -> bytes:
        position = self._left
        while position < len(data):
            wanted = _GRPC_PREFIX - len(self._prefix)
            self._prefix += data[position : position + wanted]
            position = min(position + wanted, len(data))
            if len(self._prefix) == _GRPC_PREFIX:
                position, self._prefix = position + int.from_bytes(self._prefix[1:]), b""
        self._left = position - len(data)
        return super().feed(data) + (b"" if self._left or self._prefix else self.flush())


def _start_of_unfinished(data: bytes, secret: bytes) -> int:
    position = max(len(data) - len(secret), -1)
    while (position := data.find(secret[:1], position + 1)) >= 0:
        if secret.startswith(memoryview(data)[position:]):
            return position
    return len(data)
