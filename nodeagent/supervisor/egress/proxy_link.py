"""The supervisor's end of the channel to one proxy process."""

import asyncio
import contextlib
import functools
import itertools
import logging
import signal
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

import msgspec

from nodeagent.ipc.launcher import StartService
from nodeagent.ipc.proxy import (
    AddSandbox,
    CloseAll,
    Configure,
    ConnectRequest,
    FromProxy,
    ReplaceRules,
    ToProxy,
    Traffic,
    TrafficRequest,
)
from nodeagent.ipc.secrets import SecretRequest, SecretValue
from nodeagent.linux import aio, channel
from nodeagent.model.errors import HostError, NodeagentError
from nodeagent.policy.layers import encoded, is_large
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.backends.handles import Handles
from nodeagent.supervisor.egress.first_use import FirstUseWatch
from nodeagent.supervisor.egress.ledgers import Ledger
from nodeagent.supervisor.egress.own_connector import OwnConnector
from nodeagent.supervisor.egress.record import in_pieces
from nodeagent.supervisor.egress.secret_store import SecretStore
from nodeagent.supervisor.processes.interpreter import python_command
from nodeagent.supervisor.processes.launcher_link import LauncherLink, Process, StartError
from nodeagent.supervisor.processes.remedies import explain_failure

_log = logging.getLogger(__name__)

_MESSAGES = channel.Receiver[FromProxy](FromProxy)
_HUNG_SECONDS = 20
_CUT_SECONDS = 0.15
_RESTART_SECONDS = _RETRY_SECONDS = 0.2


@dataclass
class _Registration:
    """A registration is what the proxy must be told in order to serve one sandbox."""

    admit: AddSandbox
    handles: Handles
    """Its listeners stay open, so that a connection waits for a proxy that is restarting."""
    on_traffic: Callable[[Traffic], None]
    connector: OwnConnector
    is_cut: bool
    first_use: int = 0
    """The token under which its listeners are watched."""
    handover: asyncio.Task[None] | None = None
    sent: AddSandbox | None = None
    """This is what the proxy was last told of it, with the rules encoded."""
    used_tokens: int = 0


async def _encoded(message: AddSandbox) -> AddSandbox:
    """Encodes a message's rules, which takes long if there are many, off the event loop."""
    if not is_large(message.layers):
        return message
    return msgspec.structs.replace(message, layers=await fair_share.run(encoded, message.layers))


class ProxyLink:
    """The link runs the proxy, tells it about sandboxes, and restarts it if it ends or hangs."""

    def __init__(
        self,
        launcher: LauncherLink,
        configure: Configure,
        secrets: SecretStore,
        uid: contextlib.AbstractContextManager[int | None],
        hidden: tuple[str, ...],
        is_cut: bool,
        cgroup_files: Callable[[], tuple[str, ...]] | None = None,
    ) -> None:
        self._configure = configure
        self._secrets = secrets
        self._launcher = launcher
        self._cgroup_files = cgroup_files
        self._held = contextlib.ExitStack()
        self._ledger = self._held.enter_context(contextlib.closing(Ledger()))
        self._first_use = self._held.enter_context(contextlib.closing(FirstUseWatch()))
        own_uid = self._held.enter_context(uid)
        argv = python_command("nodeagent.proxy", *([] if own_uid is None else [str(own_uid)]))
        self._request = functools.partial(StartService, argv=argv, hidden=hidden)
        self._registrations: dict[str, _Registration] = {}
        self._changing = asyncio.Lock()
        self._serials = itertools.count(1)
        self._awaited: dict[int, asyncio.Event] = {}
        self._is_cut = is_cut
        """While this is set, no new sandbox is served."""
        self.restarts = 0
        self._running: tuple[Process, aio.Channel[FromProxy]] | None = None
        self._killed: Process | None = None
        self._restarter: asyncio.Task[None] | None = None

    @property
    def sandbox_count(self) -> int:
        return len(self._registrations)

    async def start(self) -> None:
        await self._start_process()
        self._restarter = aio.spawn(self._keep_running())

    def start_in_background(self) -> None:
        """Keeps trying until it runs. Meanwhile connections wait, and none gets out."""

        async def start() -> None:
            await self._start_again()
            await self._keep_running()

        self._restarter = aio.spawn(start())

    async def close(self) -> None:
        """Ends a proxy that serves no sandbox, and gives its uid back."""
        running = self._running
        if self._restarter:
            await aio.cancel(self._restarter)
        if running:
            self._launcher.signal(running[0], signal.SIGKILL)
            await running[1].close()
            await running[0].wait()
        self._secrets.close()
        self._held.close()

    async def confirm(self) -> None:
        """Returns once the proxy answers, which it does only after it has dropped privileges."""
        first = self._running
        await self._ask(lambda serial: TrafficRequest("", serial, dismiss=False))
        if first is None or first is not self._running:
            await aio.cancel(*filter(None, [self._restarter]))
            raise HostError("the proxy ended as it started; its own words are on standard error")

    def admit(
        self,
        admit: AddSandbox,
        handles: Handles,
        on_traffic: Callable[[Traffic], None],
        connector: OwnConnector,
    ) -> None:
        """Registers a sandbox. The proxy is told of it only once it makes a connection."""
        entry = _Registration(admit, handles, on_traffic, connector, self._is_cut)
        entry.used_tokens = admit.used_tokens
        on_first_use = functools.partial(self._begin_handover, entry)
        entry.first_use = self._first_use.watch(handles.own_listeners(), on_first_use)
        self._registrations[admit.sandbox] = entry
        if not self._restarter:
            self.start_in_background()

    def _begin_handover(self, entry: _Registration) -> None:
        entry.handover = aio.spawn(self._send_latest(entry))

    async def _send_latest(self, entry: _Registration) -> None:
        """Encoding may wait for the team's thread, so it holds no lock, and may come too late."""
        while not entry.is_cut:
            ready = await _encoded(latest := entry.admit)
            async with self._changing:
                if entry.admit is latest and not entry.is_cut:
                    is_known, entry.sent = entry.sent is not None, ready
                    if is_known:
                        await self._send(
                            ReplaceRules(
                                ready.sandbox, ready.layers, ready.credentials, ready.budget
                            )
                        )
                    else:
                        await self._hand_over(entry, ready)
                    return

    async def _hand_over(self, entry: _Registration, message: AddSandbox) -> None:
        async with entry.handles.borrowed_listeners() as listeners:
            if not listeners:  # The supervisor is out of descriptors, and connections must wait.
                entry.sent = None
                asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._begin_handover, entry)
            elif not entry.is_cut:
                slot, used = self._ledger.assign(message.sandbox), entry.used_tokens
                message = msgspec.structs.replace(message, used_tokens=used, ledger_slot=slot)
                await self._send(message, listeners)

    async def replace(self, change: ReplaceRules) -> None:
        """Returns once no connection that the new rules forbid is left."""
        if entry := self._registrations.get(change.sandbox):
            entry.admit = msgspec.structs.replace(
                entry.admit,
                layers=change.layers,
                credentials=change.credentials,
                budget=change.budget,
            )
            if entry.sent:
                await self._send_latest(entry)
        await self.refresh(change.sandbox)

    def reconfigure(self, configure: Configure) -> None:
        """Restarts the proxy, since any open connection may lead where it no longer should."""
        if configure != self._configure:
            self._configure = configure
            if self._running:
                self._kill(self._running[0], "the config has changed")

    async def cut(self) -> None:
        """Returns once no sandbox has a connection. A proxy that is slow about it is killed."""
        self._is_cut = True
        for entry in self._registrations.values():
            entry.is_cut = True
            if entry.handover:
                entry.handover.cancel()
        if not (running := self._running):
            return
        try:
            async with asyncio.timeout(_CUT_SECONDS):
                await self._ask(CloseAll)
        except TimeoutError:
            self._kill(running[0], f"it did not close its connections within {_CUT_SECONDS} s")
            await running[0].wait()

    def restore(self) -> None:
        """Undoes `cut` for sandboxes that are admitted from now on. The others stay cut off."""
        self._is_cut = False

    async def require_secret(self, name: str) -> None:
        """Raises HostError if a launch that asks for that secret is to be refused."""
        await self._secrets.require(name)

    async def refresh(self, sandbox: str, *, dismiss: bool = False) -> None:
        """Returns once the sandbox's traffic so far has been reported."""
        if (entry := self._registrations.get(sandbox)) and entry.sent:
            await self._ask(lambda serial: TrafficRequest(sandbox, serial, dismiss))

    async def _ask(self, question: Callable[[int], ToProxy]) -> None:
        serial = next(self._serials)
        answered = self._awaited[serial] = asyncio.Event()
        try:
            if await self._send(question(serial)):
                async with self._killed_if_hung():
                    await answered.wait()
        finally:
            del self._awaited[serial]

    async def dismiss(self, sandbox: str) -> None:
        """Has the proxy close the sandbox's connections. Its listeners may then be closed."""
        if not (entry := self._registrations.get(sandbox)):
            return
        self._first_use.forget(entry.first_use)
        if entry.handover:
            await asyncio.wait([entry.handover])
        async with self._changing:  # From now on no proxy is given its listeners.
            entry.is_cut = True
        await self.refresh(sandbox, dismiss=True)
        async with self._changing:
            del self._registrations[sandbox]
            self._ledger.release(sandbox)
        await entry.connector.close()

    async def _send(self, message: ToProxy, fds: Sequence[int] = ()) -> bool:
        if self._running:
            with contextlib.suppress(ConnectionError):
                async with self._killed_if_hung():
                    await self._running[1].send(message, fds)
                    return True
        return False

    @contextlib.asynccontextmanager
    async def _killed_if_hung(self) -> AsyncIterator[None]:
        running = self._running
        try:
            async with asyncio.timeout(_HUNG_SECONDS):
                yield
        except TimeoutError:
            if running:
                self._kill(running[0], f"it did not answer within {_HUNG_SECONDS} s")

    def _kill(self, process: Process, why: str) -> None:
        if process is not self._killed:  # Many calls may have waited for the same hung proxy.
            self._killed = process
            _log.warning("killing the proxy, since %s", why)
            self._launcher.signal(process, signal.SIGKILL)

    async def _start_process(self) -> None:
        files = await asyncio.to_thread(self._cgroup_files) if self._cgroup_files else ()
        request = functools.partial(self._request, cgroup_files=files)
        ours, theirs = channel.socket_pair()
        with theirs:
            try:
                process = await self._launcher.start(request, [theirs.fileno()])
            except StartError as error:
                raise explain_failure(error.failed) from None
        self._running = (process, aio.Channel(ours, _MESSAGES))
        await self._send(self._configure, [self._ledger.fd])

    async def _keep_running(self) -> None:
        while True:
            await self._read_messages()
            await asyncio.sleep(_RESTART_SECONDS)
            if self._launcher.lost.is_set():
                return
            _log.warning("the proxy ended; restarting it")
            self.restarts += 1
            await self._start_again()

    async def _start_again(self) -> None:
        await self._changing.acquire()
        try:
            await self._start_process()
        except (NodeagentError, OSError) as error:
            _log.warning("cannot start a proxy: %s", error)
        finally:
            aio.spawn(self._readmit_and_release())

    async def _readmit_and_release(self) -> None:
        try:
            for entry in list(self._registrations.values()):
                if entry.sent and not entry.is_cut:
                    await self._hand_over(entry, entry.sent)
        finally:
            self._changing.release()

    async def _send_secret(self, want: SecretRequest, link: aio.Channel[FromProxy]) -> None:
        """The proxy gets only the secrets of the sandboxes that are live."""
        answer, entry = SecretValue(want.serial, None), self._registrations.get(want.sandbox)
        fds: list[int] = []
        if entry and any(each.secret == want.name for each in entry.admit.credentials.values()):
            answer, fds = await self._secrets.answer(want)
        with contextlib.suppress(OSError):
            await link.send(answer, fds)
        channel.close_all(fds)

    async def _pass_on(self, traffic: Traffic) -> None:
        """Each verdict goes to every watcher and exec, so others get the loop between pieces."""
        for piece in in_pieces(traffic):
            self._ledger.note_reported(piece.sandbox, piece.tokens)
            self._tell(piece)
            if piece.verdicts and not (traffic.serial or self._is_cut):
                # In the team's queue, an answer behind this could seem late enough for a hang.
                await fair_share.give_way()
            elif piece is not traffic:
                await asyncio.sleep(0)

    def _tell(self, traffic: Traffic) -> None:
        if entry := self._registrations.get(traffic.sandbox):
            entry.used_tokens += traffic.tokens.total
            entry.on_traffic(traffic)

    async def _read_messages(self) -> None:
        if not self._running:
            return
        process, link = self._running
        try:
            while True:
                message, fds = await link.receive()
                channel.close_all(fds)
                if isinstance(message, SecretRequest):
                    aio.spawn(self._send_secret(message, link))
                    continue
                if isinstance(message, ConnectRequest):
                    if entry := self._registrations.get(message.sandbox):
                        entry.connector.serve(message, link, self._configure.deadlines.connect)
                    continue
                await self._pass_on(message)
                if answered := self._awaited.get(message.serial):
                    answered.set()
        except Exception as error:
            if not isinstance(error, EOFError):
                _log.error("the proxy sent a bad message: %r", error)
        self._running = None
        self._launcher.signal(process, signal.SIGKILL)
        for sandbox, tokens in self._ledger.take_unreported().items():
            self._tell(Traffic(sandbox, tokens=tokens))
        await link.close()
        for answered in self._awaited.values():
            answered.set()
