"""Decides whose a request is, and whether the sandbox that it names is that key's own."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from starlette.requests import HTTPConnection

from nodeagent.client.asynchronous import AsyncSandbox
from nodeagent.gateway.context import Gateway
from nodeagent.gateway.e2b import labels
from nodeagent.gateway.errors import HttpError
from nodeagent.gateway.keys import Key
from nodeagent.model.errors import NotFoundError, UnauthorizedError, quoted
from nodeagent.model.status import SandboxInfo, State

ENVD, TRAFFIC = "envd", "traffic"
"""These are the purposes of a sandbox's two tokens: its commands and files, and its ports."""
TOKEN_HEADERS = {ENVD: "X-Access-Token", TRAFFIC: "E2b-Traffic-Access-Token"}

ID = "[0-9a-f]{12}"


@dataclass(frozen=True)
class Owned:
    """This is a sandbox that has been found to be a key's own, and not to have ended."""

    key: Key
    sandbox: AsyncSandbox
    info: SandboxInfo


class NotRunningError(HttpError):
    """A request to a sandbox's own address found none. The SDK looks for "was not found"."""

    def __init__(self, sandbox_id: str) -> None:
        super().__init__(502, f"the sandbox {quoted(sandbox_id)} was not found, or is paused")


def key_of(gateway: Gateway, request: HTTPConnection) -> Key:
    if not (key := gateway.keys.find(request.headers.get("x-api-key", ""))):
        raise HttpError(401, "the API key is missing or wrong; send it as `X-API-Key`")
    gateway.admit(request, key)
    return key


async def by_token(
    gateway: Gateway, request: HTTPConnection, sandbox_id: str, purpose: str
) -> Owned:
    """Checks a request that carries a sandbox's token, and returns that sandbox if it runs."""
    header = TOKEN_HEADERS[purpose]
    if not (
        key := gateway.keys.find_by_token(purpose, sandbox_id, request.headers.get(header, ""))
    ):
        raise HttpError(401, f"the sandbox's token is missing or wrong; send it as `{header}`")
    gateway.admit(request, key)
    return await running(gateway, key, sandbox_id)


async def running(gateway: Gateway, key: Key, sandbox_id: str) -> Owned:
    """A paused sandbox is resumed only if it was created to be."""
    found = await find(gateway, key, sandbox_id)
    if not found or (is_paused(found.info) and found.info.explicit_wake):
        raise NotRunningError(sandbox_id)
    if found.info.state is State.HIBERNATED:
        return Owned(key, found.sandbox, await found.sandbox.unpause())
    return found


async def find(gateway: Gateway, key: Key, sandbox_id: str) -> Owned | None:
    """Gives the same answer for another's sandbox as for one that does not exist."""
    if not re.fullmatch(ID, sandbox_id):
        return None
    sandbox = gateway.node.sandbox(sandbox_id)
    try:
        if not is_own(info := await sandbox.info(), key):
            return None
        if info.state is State.STOPPING:  # It is either ending or hibernating.
            info = await sandbox.wait()
    except (NotFoundError, UnauthorizedError):
        return None
    return None if info.state is State.ENDED else Owned(key, sandbox, info)


def is_own(info: SandboxInfo, key: Key) -> bool:
    """The agent's turns, and whatever else others launch for it, are not this dialect's."""
    is_marked = labels.of_agent(key.agent).items() <= info.labels.items()
    return info.agent == key.agent and is_marked and not info.session


def is_paused(info: SandboxInfo) -> bool:
    """One that its node has hibernated unasked still runs, as far as E2B's callers can tell."""
    if info.state is not State.HIBERNATED:
        return False
    return not info.awake_deadline or info.awake_deadline <= datetime.now(UTC)
