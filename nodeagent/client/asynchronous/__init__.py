"""This package is the client for asyncio, which is also the source of the blocking client.

After editing a module here, run `./dev generate`. It copies the module to `blocking`, without
`async`, `await` and the `Async` in names. So keep `asyncio` out of every module but `transport`.
"""

from nodeagent.client.asynchronous.changes import AsyncChanges
from nodeagent.client.asynchronous.client import AsyncClient
from nodeagent.client.asynchronous.files import AsyncFiles, AsyncWorkspace
from nodeagent.client.asynchronous.process import AsyncProcess
from nodeagent.client.asynchronous.sandbox import AsyncSandbox
from nodeagent.client.asynchronous.session import AsyncSession
from nodeagent.client.asynchronous.transport import Launching
from nodeagent.client.results import Result

__all__ = [
    "AsyncChanges",
    "AsyncClient",
    "AsyncFiles",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncSession",
    "AsyncWorkspace",
    "Launching",
    "Result",
]
