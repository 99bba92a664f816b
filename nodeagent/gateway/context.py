"""What every request's handler is given."""

import collections
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from starlette.requests import HTTPConnection

from nodeagent.client.asynchronous import AsyncClient
from nodeagent.gateway.config import Limits
from nodeagent.gateway.errors import HttpError
from nodeagent.gateway.keys import Key, Keyring
from nodeagent.model.spec import Spec

REQUEST_RECORD = "nodeagent.request"
"""An ASGI scope has its `RequestRecord` under this name."""


@dataclass
class RequestRecord:
    """This says whose a request is, and what to release once it has been answered to the end."""

    agent: str = ""
    releases: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


@dataclass
class Gateway:
    """A gateway is its client of the nodes, its settings, and a count of each key's requests."""

    node: AsyncClient
    keys: Keyring
    templates: Mapping[str, Spec]
    limits: Limits
    domain: str | None
    _open: collections.Counter[str] = field(default_factory=collections.Counter)

    def admit(self, request: HTTPConnection, key: Key) -> None:
        """Counts a request or a WebSocket against its key until it ends, or refuses it."""
        record: RequestRecord = request.scope[REQUEST_RECORD]
        if record.agent:
            return
        record.agent = key.agent
        if self._open[key.agent] >= self.limits.requests:
            problem = f"this key is at its limit of {self.limits.requests:,} open requests"
            raise HttpError(429, f"{problem}; end some, and retry", code="limit_reached")
        self._open[key.agent] += 1
        record.releases.callback(self._open.subtract, [key.agent])
