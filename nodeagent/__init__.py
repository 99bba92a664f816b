"""nodeagent runs untrusted commands in sandboxes on one Linux node.

    from nodeagent import Client

    with Client() as node:
        print(node.run(["uname", "-r"]).stdout)

docs/architecture.md has the map of the packages.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nodeagent.client.asynchronous import (
        AsyncChanges,
        AsyncClient,
        AsyncFiles,
        AsyncProcess,
        AsyncSandbox,
        AsyncSession,
        AsyncWorkspace,
    )
    from nodeagent.client.blocking import (
        Changes,
        Client,
        Files,
        Process,
        Sandbox,
        Session,
        Workspace,
    )
    from nodeagent.client.calls import shell_command
    from nodeagent.client.results import Result, StreamEvent
    from nodeagent.client.tls import Tls
    from nodeagent.model.errors import NodeagentError

__all__ = [
    "AsyncChanges",
    "AsyncClient",
    "AsyncFiles",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncSession",
    "AsyncWorkspace",
    "Changes",
    "Client",
    "Files",
    "NodeagentError",
    "Process",
    "Result",
    "Sandbox",
    "Session",
    "StreamEvent",
    "Tls",
    "Workspace",
    "shell_command",
]
__version__ = "0.2.0"

_HANDLES = ("Changes", "Client", "Files", "Process", "Sandbox", "Session", "Workspace")
# Loaded on first use, because the launcher and the proxy must never import gRPC.
_HOMES = {
    **{f"Async{name}": "nodeagent.client.asynchronous" for name in _HANDLES},
    **dict.fromkeys(_HANDLES, "nodeagent.client.blocking"),
    "Result": "nodeagent.client.results",
    "StreamEvent": "nodeagent.client.results",
    "shell_command": "nodeagent.client.calls",
    "Tls": "nodeagent.client.tls",
    "NodeagentError": "nodeagent.model.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nodeagent' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
