"""nodeagent runs untrusted commands in sandboxes on one Linux node.

    from nodeagent import Client

    with Client() as node:
        print(node.run(["uname", "-r"]).stdout)

docs/architecture.md has the map of the packages.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nodeagent.client.asynchronous import AsyncClient, AsyncSandbox, AsyncSession
    from nodeagent.client.blocking import Client, Sandbox, Session
    from nodeagent.client.results import Result
    from nodeagent.client.tls import Tls
    from nodeagent.model.errors import NodeagentError

__all__ = [
    "AsyncClient",
    "AsyncSandbox",
    "AsyncSession",
    "Client",
    "NodeagentError",
    "Result",
    "Sandbox",
    "Session",
    "Tls",
]
__version__ = "0.1.0"

# Loaded on first use, because the launcher and the proxy must never import gRPC.
_HOMES = {
    "AsyncClient": "nodeagent.client.asynchronous",
    "AsyncSandbox": "nodeagent.client.asynchronous",
    "AsyncSession": "nodeagent.client.asynchronous",
    "Client": "nodeagent.client.blocking",
    "Sandbox": "nodeagent.client.blocking",
    "Session": "nodeagent.client.blocking",
    "Result": "nodeagent.client.results",
    "Tls": "nodeagent.client.tls",
    "NodeagentError": "nodeagent.model.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nodeagent' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
