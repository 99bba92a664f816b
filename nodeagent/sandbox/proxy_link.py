"""The supervisor's end of the proxy, which it has restarted whenever it ends."""

import asyncio
import contextlib
import functools
import itertools
import logging
import signal
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from nodeagent.linux import aio, channel
from nodeagent.model.errors import HostError, NodeagentError
from nodeagent.model.launcher_messages import StartProxy
from nodeagent.model.proxy_messages import Admit, Report, Traffic
from nodeagent.sandbox.interpreter import python_command
from nodeagent.sandbox.launcher_link import LauncherLink, Process, StartError
from nodeagent.sandbox.remedies import explain_failure

_log = logging.getLogger(__name__)

_TRAFFIC = channel.Receiver[Traffic](Traffic)
_HUNG_SECONDS = 20
_RESTART_SECONDS = 0.2


@dataclass(frozen=True)
class _Tenant:
    admit: Admit
    doors: Sequence[int]
    """Kept open, so that while the proxy restarts a connection waits and a new proxy gets them."""
    on_traffic: Callable[[Traffic], None]


class ProxyLink:
    def __init__(self, launcher: LauncherLink, uid: int | None, hidden: tuple[str, ...]) -> None:
        self._launcher = launcher
        argv = python_command("nodeagent.proxy", *([] if uid is None else [str(uid)]))
        self._request = functools.partial(StartProxy, argv=argv, hidden=hidden)
        self._tenants: dict[str, _Tenant] = {}
        self._changing = asyncio.Lock()
        self._serials = itertools.count(1)
        self._awaited: dict[int, asyncio.Event] = {}
        self._running: tuple[Process, aio.Channel[Traffic]] | None = None

    async def start(self) -> None:
        await self._start_process()
        self._keeper = aio.spawn(self._keep_running())

    async def confirm(self) -> None:
        """Returns once the proxy answers, which it does only after it has dropped privileges."""
        first = self._running
        await self.refresh("")
        if first is None or first is not self._running:
            await aio.cancel(self._keeper)
            raise HostError("the proxy ended as it started; its own words are on standard error")

    async def admit(
        self, admit: Admit, doors: Sequence[int], on_traffic: Callable[[Traffic], None]
    ) -> None:
        async with self._changing:
            self._tenants[admit.sandbox] = _Tenant(admit, doors, on_traffic)
            await self._send(admit, doors)

    async def refresh(self, sandbox: str, *, dismiss: bool = False) -> None:
        """Returns once the sandbox's traffic so far has been reported."""
        serial = next(self._serials)
        answered = self._awaited[serial] = asyncio.Event()
        try:
            if await self._send(Report(sandbox, serial, dismiss)):
                async with self._unless_hung():
                    await answered.wait()
        finally:
            del self._awaited[serial]

    async def dismiss(self, sandbox: str) -> None:
        """The proxy closes the sandbox's connections, and the caller may close its doors."""
        asked = self._running
        await self.refresh(sandbox, dismiss=True)
        async with self._changing:
            del self._tenants[sandbox]
        if self._running is not asked:  # A new proxy was given the sandbox meanwhile.
            await self.refresh(sandbox, dismiss=True)

    async def _send(self, message: Admit | Report, fds: Sequence[int] = ()) -> bool:
        if self._running:
            with contextlib.suppress(ConnectionError):
                async with self._unless_hung():
                    await self._running[1].send(message, fds)
                    return True
        return False

    @contextlib.asynccontextmanager
    async def _unless_hung(self) -> AsyncIterator[None]:
        running = self._running
        try:
            async with asyncio.timeout(_HUNG_SECONDS):
                yield
        except TimeoutError:
            if running:
                self._launcher.signal(running[0], signal.SIGKILL)

    async def _start_process(self) -> None:
        ours, theirs = channel.socket_pair()
        with theirs:
            try:
                process = await self._launcher.start(self._request, [theirs.fileno()])
            except StartError as error:
                raise explain_failure(error.failed) from None
        self._running = (process, aio.Channel(ours, _TRAFFIC))

    async def _keep_running(self) -> None:
        while True:
            await self._read_traffic()
            await asyncio.sleep(_RESTART_SECONDS)
            if self._launcher.lost.is_set():
                return
            _log.warning("the proxy ended; restarting it")
            with contextlib.suppress(NodeagentError, OSError):
                await self._changing.acquire()
                try:
                    await self._start_process()
                finally:
                    aio.spawn(self._readmit_and_release())

    async def _readmit_and_release(self) -> None:
        try:
            for tenant in self._tenants.values():
                await self._send(tenant.admit, tenant.doors)
        finally:
            self._changing.release()

    async def _read_traffic(self) -> None:
        if not self._running:
            return
        process, link = self._running
        try:
            while True:
                traffic, fds = await link.receive()
                channel.close_all(fds)
                if tenant := self._tenants.get(traffic.sandbox):
                    tenant.on_traffic(traffic)
                if answered := self._awaited.get(traffic.serial):
                    answered.set()
        except Exception as error:
            if not isinstance(error, EOFError):
                _log.error("the proxy sent a bad message: %r", error)
        self._running = None
        self._launcher.signal(process, signal.SIGKILL)
        await link.close()
        for answered in self._awaited.values():
            answered.set()
