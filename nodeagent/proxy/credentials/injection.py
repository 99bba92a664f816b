"""This module puts secrets in the place of a sandbox's placeholders."""

import asyncio
import base64
import binascii
import functools
from collections.abc import Awaitable, Callable
from urllib.parse import quote_from_bytes, unquote_plus

from nodeagent.model.plan import PlannedCredential
from nodeagent.policy.rules import spellings_of
from nodeagent.proxy.credentials.masking import spellings
from nodeagent.proxy.parsers.http1 import Fields

_REMEMBERED_VALUES = 4
_REMEMBERED_DESTINATIONS = 64
_MAX_LOGIN = 512


class SandboxCredentials:
    """This knows which of a sandbox's placeholders stand for which secrets, and for which hosts."""

    def __init__(
        self,
        credentials: dict[str, PlannedCredential],
        fetch: Callable[[str], Awaitable[bytes | None]],
    ) -> None:
        self.replace(credentials)
        self._fetch = fetch
        self._fetching = asyncio.Lock()
        """A sandbox has one request with the supervisor at a time. Most others find it cached."""
        self._seen: dict[str, dict[bytes, set[bytes]]] = {}

    def replace(self, credentials: dict[str, PlannedCredential]) -> None:
        self._credentials = {key.encode(): each for key, each in credentials.items()}
        self.bound_to = functools.lru_cache(_REMEMBERED_DESTINATIONS)(self._bound_to)

    def _bound_to(self, host: str, port: int) -> dict[bytes, PlannedCredential]:
        """Returns the credentials that may go to this destination, by placeholder."""
        fitting, everything = spellings_of(host, port, 443), self._credentials.items()
        return {key: each for key, each in everything if not fitting.isdisjoint(each.hosts)}

    async def value(self, name: str) -> bytes | None:
        """Returns the secret's present value, and remembers it for masking."""
        seen = self._seen.setdefault(name, {})
        async with self._fetching:
            value = await self._fetch(name)
        if value and value not in seen:
            seen[value] = spellings(value)
            if len(seen) > _REMEMBERED_VALUES:
                del seen[next(iter(seen))]
        return value

    def spellings(self, name: str) -> set[bytes]:
        """Returns what to mask, with recent values too, as a rotated secret may be valid."""
        return set().union(*self._seen.get(name, {}).values())


def into_fields(
    fields: Fields, credential: PlannedCredential, placeholder: bytes, secret: bytes
) -> Fields:
    def filled(value: bytes) -> bytes:
        if (login := basic_login(value)) and placeholder in login:
            return b"Basic " + base64.b64encode(login.replace(placeholder, secret))
        return value.replace(placeholder, secret)

    return [
        (name, filled(value) if name.lower().decode("latin-1") in credential.headers else value)
        for name, value in fields
    ]


def login_with(fields: Fields, placeholder: bytes) -> bytes | None:
    """Returns the Basic login that holds the placeholder, so that all of it can be masked.

    `spellings` misses the base64 characters that the secret shares with the bytes beside it.
    """
    for _, value in fields:
        login = basic_login(value) or b""
        if login.count(placeholder) == 1 and len(login) <= _MAX_LOGIN:
            return login
    return None


def basic_login(value: bytes) -> bytes | None:
    scheme, _, token = value.partition(b" ")
    try:
        return base64.b64decode(token) if scheme.lower() == b"basic" else None
    except binascii.Error:
        return None


def is_parameter_of(credential: PlannedCredential, name: bytes) -> bool:
    return unquote_plus(name.decode("latin-1")) in credential.query


def into_query(
    target: bytes, credential: PlannedCredential, placeholder: bytes, secret: bytes
) -> bytes:
    def filled(parameter: bytes) -> bytes:
        name, _, value = parameter.partition(b"=")
        # Only a whole value is replaced, or `key=x;note=PLACEHOLDER` would leak it into `note`.
        if value == placeholder and is_parameter_of(credential, name):
            return name + b"=" + quote_from_bytes(secret, "").encode()
        return parameter

    if placeholder not in target:
        return target
    path, mark, query = target.partition(b"?")
    return path + mark + b"&".join(map(filled, query.split(b"&")))
