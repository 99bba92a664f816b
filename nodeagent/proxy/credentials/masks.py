"""This module remembers the masks that a sandbox was given, so that it can send one back.

A git LFS server, for one, repeats `Authorization` in its reply, for the client to use next. Such a
mask is turned into the placeholder, and never straight into the secret. So it can do nothing that
the placeholder could not.
"""

import base64
import binascii
import itertools
import math
import re
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from nodeagent.model.plan import PlannedCredential
from nodeagent.proxy.credentials.injection import basic_login, is_parameter_of
from nodeagent.proxy.parsers.http1 import Fields

MAX_MASKS = 64
_MASK = re.compile(rb"\*(?:[0-9]+\*)?\**")


class Meaning(NamedTuple):
    """A meaning is what a mask hides: a secret, by its name, or a Basic login that holds it."""

    secret: str
    login: bytes = b""
    """The login has the placeholder in it, as the sandbox sent it."""


class MaskBook:
    """A mask book gives one sandbox its masks, and knows the latest of them again."""

    def __init__(self) -> None:
        self._masks: dict[tuple[Meaning, int], bytes] = {}
        """The least recently given comes first."""
        self._meanings: dict[bytes, Meaning] = {}
        self._serials = itertools.count(2)

    def mask_for(self, meaning: Meaning, length: int) -> bytes:
        """Returns asterisks, with a number among them if that many already mean something else."""
        if not (mask := self._masks.pop((meaning, length), None)):
            if (mask := b"*" * length) in self._meanings:
                mask = (b"*%d*" % next(self._serials)).ljust(length, b"*")
            if len(mask) > length:  # It cannot be told from the other, so neither may come back.
                self._meanings[b"*" * length] = Meaning("")
                return b"*" * length
            self._meanings[mask] = meaning
        self._masks[meaning, length] = mask
        if len(self._masks) > MAX_MASKS:
            del self._meanings[self._masks.pop(next(iter(self._masks)))]
        return mask

    def __bool__(self) -> bool:
        return bool(self._meanings)

    def restore_fields(
        self, fields: Fields, credential: PlannedCredential, placeholder: bytes
    ) -> Fields:
        """Puts the placeholder back in the credential's headers."""
        own = Meaning(credential.secret)

        def in_text(text: bytes) -> bytes:
            # One is enough for a header, and more would let a head grow without bound.
            mask = _MASK.search(text)
            if mask and self._meanings.get(mask[0]) == own:
                return text[: mask.start()] + placeholder + text[mask.end() :]
            return text

        def restored(value: bytes) -> bytes:
            scheme, _, token = value.partition(b" ")
            if scheme.lower() != b"basic":
                return in_text(value)
            if not (mask := _MASK.search(token)):  # The client may have encoded a mask itself.
                login = basic_login(value) or b""
                return value if in_text(login) == login else _basic(in_text(login))
            meaning = self._meanings.get(mask[0])
            if meaning and placeholder in meaning.login and mask[0] == token:
                return _basic(meaning.login)
            if meaning == own and (around := _around(mask)):
                return _basic(placeholder.join(around))
            return in_text(value)

        return [
            (name, restored(text) if name.lower().decode("latin-1") in credential.headers else text)
            for name, text in fields
        ]

    def restore_query(
        self, target: bytes, credential: PlannedCredential, placeholder: bytes
    ) -> bytes:
        """Puts the placeholder back where a mask is the whole value of one of its parameters."""

        def restored(parameter: bytes) -> bytes:
            name, _, value = parameter.partition(b"=")
            is_mask = self._meanings.get(unquote_to_bytes(value)) == Meaning(credential.secret)
            if is_mask and is_parameter_of(credential, name):
                return name + b"=" + placeholder
            return parameter

        if not credential.query:
            return target
        path, mark, query = target.partition(b"?")
        return path + mark + b"&".join(map(restored, query.split(b"&")))


def _basic(login: bytes) -> bytes:
    return b"Basic " + base64.b64encode(login)


def _around(mask: re.Match[bytes]) -> tuple[bytes, bytes] | None:
    """Returns what stands before and after the secret, in a login that the origin encoded."""
    start, end, token = mask.start() * 6 // 8, math.ceil(mask.end() * 6 / 8), mask.string
    try:
        filled = token[: mask.start()] + b"A" * len(mask[0]) + token[mask.end() :]
        login = base64.b64decode(filled, validate=True)
    except binascii.Error:
        return None
    return login[:start], login[end:]
