"""This package is the client for asyncio, which is also the source of the blocking client.

After editing a module here, run `./dev generate`. It copies the module to `blocking`, without
`async`, `await` and the `Async` in names. So keep `asyncio` out of every module but `transport`.

    client.py         is the entry point; administration.py and usage.py have operators' calls
    sandbox.py, process.py, files.py, session.py, changes.py
                      are the handles
    streams.py        feeds a running command, and reads its events
    connection.py     sends each call to its node, in the order that attempts.py gives
    reading.py        repeats a call that changes nothing, if its node is lost
    fan_out.py        makes the calls that go to every node or volume
    nodes.py          asks the nodes about themselves
    channels.py       makes calls to a given node, with the stubs of stubs.py
    transport.py      has the concurrency that the rest needs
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
