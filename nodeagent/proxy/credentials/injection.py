"""This module puts secrets in the place of a sandbox's placeholders."""

import asyncio
import base64
import binascii
import functools
import posixpath
import re
from collections.abc import Awaitable, Callable
from urllib.parse import quote_from_bytes, unquote, unquote_plus

from nodeagent.ipc.secrets import SecretValue
from nodeagent.linux import aio
from nodeagent.model.plan import PlannedCredential
from nodeagent.model.secret_sources import Source
from nodeagent.policy.rules import spellings_of
from nodeagent.proxy.credentials.masking import spellings
from nodeagent.proxy.parsers.http1 import Fields

_REMEMBERED_VALUES = 4
_REMEMBERED_DESTINATIONS = 64
_MAX_LOGIN = 512
_BASIC = re.compile(rb"basic ", re.IGNORECASE)


class SandboxCredentials:
    """This knows which of a sandbox's placeholders stand for which secrets, and for which hosts."""

    def __init__(
        self,
        credentials: dict[str, PlannedCredential],
        fetch: Callable[[str, bool], Awaitable[SecretValue]],
        kept: Callable[[str], SecretValue | None] = lambda _: None,
    ) -> None:
        """`fetch` takes a secret's name and `SecretRequest.only_to_mask`. `kept` never waits."""
        self.replace(credentials)
        self._fetch = fetch
        self._kept = kept
        self._fetching = asyncio.Lock()
        """A sandbox has the supervisor read one secret at a time. Most requests find it cached."""
        self._making: dict[tuple[str, bool], asyncio.Task[SecretValue]] = {}
        """Its requests for a secret that is made share one answer, and wait for no other secret."""
        self._seen: dict[str, dict[bytes, set[bytes]]] = {}
        self.values_seen = 0

    def replace(self, credentials: dict[str, PlannedCredential]) -> None:
        self._credentials = {key.encode(): each for key, each in credentials.items()}
        self.bound_to = functools.lru_cache(_REMEMBERED_DESTINATIONS)(self._bound_to)

    def _bound_to(self, host: str, port: int) -> dict[bytes, PlannedCredential]:
        """Returns the credentials that may go to this destination, by placeholder."""
        fitting, everything = spellings_of(host, port, 443), self._credentials.items()
        return {key: each for key, each in everything if not fitting.isdisjoint(each.hosts)}

    def is_aws_key(self, placeholder: bytes) -> bool:
        credential = self._credentials.get(placeholder)
        return bool(credential and credential.source == Source.SIGV4)

    async def value(self, name: str) -> SecretValue:
        """Returns a secret that is read from a file or a variable, and remembers it for masking."""
        if answer := self._kept(name):
            return self._remembered(name, answer)
        async with self._fetching:
            return self._remembered(name, await self._fetch(name, False))

    async def made(self, credential: PlannedCredential, *, only_to_mask: bool) -> SecretValue:
        """Does the same for a secret that is made. That may be slow, unless `only_to_mask`."""
        key = name, _ = credential.secret, only_to_mask

        async def fetch() -> SecretValue:
            try:
                answer = await self._fetch(name, only_to_mask)
                return self._remembered(name, answer, in_hex=credential.source == Source.SIGV4)
            finally:
                del self._making[key]

        if key not in self._making:
            self._making[key] = aio.spawn(fetch())
        return await asyncio.shield(self._making[key])

    def _remembered(self, name: str, answer: SecretValue, *, in_hex: bool = False) -> SecretValue:
        """`in_hex` is for S3, whose errors repeat a request's signed headers in that form too."""
        seen, current = self._seen.setdefault(name, {}), [*answer.hidden, answer.value]
        for value in filter(None, current):
            if value not in seen:
                seen[value] = spellings(value) | ({value.hex(" ").encode()} if in_hex else set())
                self.values_seen += 1
        if len(seen) > _REMEMBERED_VALUES:
            for value in [each for each in seen if each not in current][: 1 - _REMEMBERED_VALUES]:
                del seen[value]
        return answer

    def spellings(self, name: str) -> set[bytes]:
        """Returns what to mask, with recent values too, as a rotated secret may be valid."""
        return set().union(*self._seen.get(name, {}).values())


def is_same_endpoint(target: bytes, other: str) -> bool:
    """Whether a server might take the two targets for one path."""

    def plain(text: str) -> str:
        path = unquote(unquote(text.partition("?")[0])).lower().replace("\\", "/")
        return posixpath.normpath("/" + re.sub(";[^/]*", "", path).lstrip("/"))

    return plain(target.decode("latin-1")) == plain(other)


def holders(fields: Fields, credential: PlannedCredential, placeholder: bytes) -> list[int]:
    """Returns the positions of the credential's headers that hold the placeholder."""
    return [
        position
        for position, (name, value) in enumerate(fields)
        if name.lower().decode("latin-1") in credential.headers
        and (value.find(placeholder) >= 0 or placeholder in (basic_login(value) or b""))
    ]


def into_value(value: bytes, placeholder: bytes, secret: bytes) -> bytes:
    if (login := basic_login(value)) and placeholder in login:
        return b"Basic " + base64.b64encode(login.replace(placeholder, secret))
    return value.replace(placeholder, secret)


def login_with(fields: Fields, placeholder: bytes) -> bytes | None:
    """Returns the Basic login that holds the placeholder, so that all of it can be masked.

    `spellings` misses the base64 characters that the secret shares with the bytes beside it.
    """
    for _, value in fields:
        login = _BASIC.match(value) and basic_login(value)
        if login and login.count(placeholder) == 1 and len(login) <= _MAX_LOGIN:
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

    if not credential.query or placeholder not in target:
        return target
    path, mark, query = target.partition(b"?")
    return path + mark + b"&".join(map(filled, query.split(b"&")))
