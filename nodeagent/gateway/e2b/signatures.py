"""Checks the URLs that the SDK signs with a sandbox's token, to read or to write one path."""

import asyncio
import base64
import hashlib
import hmac
import time
from typing import Annotated

import msgspec
from starlette.requests import Request

from nodeagent.gateway.context import Gateway
from nodeagent.gateway.e2b import access, labels
from nodeagent.gateway.e2b.messages import Message, query_of
from nodeagent.gateway.errors import HttpError
from nodeagent.gateway.keys import Key
from nodeagent.model.errors import IncompleteError, NodeagentError

_SECONDS_BETWEEN_LISTS = 0.1


class FileQuery(Message):
    """This is the query of /files."""

    path: Annotated[str, msgspec.Meta(max_length=4096)] = ""
    username: Annotated[str, msgspec.Meta(pattern=r"\A[^:]{0,64}\Z")] = ""
    """With a colon in it, one signed text could be read as that of another path."""
    signature: str | None = None
    expiration: int | None = msgspec.field(default=None, name="signature_expiration")


class Signatures:
    """This finds the key and the sandbox that a URL was signed for."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._listing = asyncio.Lock()
        self._listed_at = -_SECONDS_BETWEEN_LISTS
        self._listed: list[tuple[str, str]] | None = None

    async def check(self, request: Request, sandbox_id: str) -> access.Owned:
        query, keys = query_of(request, FileQuery), self._gateway.keys.current()
        operation = "write" if request.method == "POST" else "read"
        if sandbox_id:
            candidates = [(key, sandbox_id) for key in keys]
        else:  # With E2B_SANDBOX_URL, the SDK puts no id into the URL.
            by_agent = {key.agent: key for key in keys}
            candidates = [(by_agent[a], id_) for a, id_ in await self._all() if a in by_agent]
        signed = [each for each in candidates if _is_signed_by(*each, operation, query)]
        if not signed:
            raise HttpError(401, "the URL's signature is wrong, or its sandbox has ended")
        if query.expiration is not None and query.expiration < time.time():
            raise HttpError(401, "the URL's signature has expired")
        self._gateway.admit(request, signed[0][0])
        return await access.running(self._gateway, *signed[0])

    async def _all(self) -> list[tuple[str, str]]:
        """Anyone can cause this, so all who wait share one list, and lists come at a fixed rate."""
        asked_at = time.monotonic()
        async with self._listing:
            if self._listed_at < asked_at:
                await asyncio.sleep(self._listed_at + _SECONDS_BETWEEN_LISTS - time.monotonic())
                self._listed_at, self._listed = time.monotonic(), None
                self._listed = await self._list()
            if self._listed is None:
                raise HttpError(503, "the gateway cannot reach its nodes")
            return self._listed

    async def _list(self) -> list[tuple[str, str]] | None:
        try:
            found = await self._gateway.node.sandboxes(labels=labels.OF_DIALECT)
        except IncompleteError as error:
            found = error.partial
        except NodeagentError:  # Its message is not for someone who has shown nothing.
            return None
        return [(each.agent, each.id) for each in found]


def _is_signed_by(key: Key, sandbox_id: str, operation: str, query: FileQuery) -> bool:
    parts = [query.path, operation, query.username, key.token(access.ENVD, sandbox_id)]
    parts += [] if query.expiration is None else [str(query.expiration)]
    digest = hashlib.sha256(":".join(parts).encode()).digest()
    expected = b"v1_" + base64.b64encode(digest).rstrip(b"=")
    return hmac.compare_digest(expected, (query.signature or "").encode())
