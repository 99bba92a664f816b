"""Gets OAuth tokens for one secret, from a token client that runs only while it is needed."""

import asyncio
import contextlib
import functools
import signal
from collections.abc import Callable

import msgspec

from nodeagent.ipc.launcher import StartService
from nodeagent.ipc.proxy import Configure
from nodeagent.linux import aio, channel
from nodeagent.model.secret_sources import ClientLogin, OAuth
from nodeagent.supervisor.egress.sources import values
from nodeagent.supervisor.egress.sources.failures import SourceError
from nodeagent.supervisor.egress.sources.token_client import messages
from nodeagent.supervisor.processes.interpreter import python_command
from nodeagent.supervisor.processes.launcher_link import LauncherLink, Process, StartError
from nodeagent.supervisor.processes.remedies import explain_failure

_IDLE_SECONDS = 30
"""The process stays this long, so that short lives and retries do not each pay for its start."""
_ANSWERS = channel.Receiver[messages.Answer](messages.Answer)

LeaseUid = Callable[[], contextlib.AbstractContextManager[int | None]]


def request_for(settings: OAuth, network: Configure) -> messages.TokenRequest:
    """This blocks. It reads the client secret anew, so that the next token uses a rotated one."""
    path = settings.client_secret_file
    try:
        client_secret = values.one_line(values.read_file(path))
    except OSError as error:
        raise SourceError("its client secret cannot be read", f"{path}: {error.strerror}") from None
    if not client_secret:
        raise SourceError(f"its client secret is not {values.ONE_LINE}", path)
    asked = {
        "scope": " ".join(settings.scopes),
        "audience": settings.audience,
        "resource": settings.resource,
    }
    return messages.TokenRequest(
        network,
        settings.token_url,
        settings.client_id,
        client_secret,
        is_basic=settings.login is ClientLogin.BASIC,
        parameters={name: value for name, value in asked.items() if value},
    )


class TokenClientLink:
    """The link starts a token client, and asks it for one token at a time."""

    def __init__(self, launcher: LauncherLink, lease: LeaseUid, hidden: tuple[str, ...]) -> None:
        self._launcher = launcher
        self._lease = lease
        self._hidden = hidden
        self._running: tuple[Process, aio.Channel[messages.Answer]] | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def ask(self, request: messages.TokenRequest) -> messages.Token:
        """If the caller is cancelled, the process is killed."""
        if self._idle:
            self._idle.cancel()
        if self._running and self._running[0].exited.done():
            self._end()
        self._running = self._running or await self._start()
        try:
            await self._running[1].send(request)
            answer, fds = await self._running[1].receive()
        except BaseException as error:
            self._end()
            if isinstance(error, EOFError | ConnectionError | msgspec.MsgspecError):
                raise SourceError("the node's token client ended") from None
            raise
        channel.close_all(fds)
        self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._end)
        if isinstance(answer, messages.NoToken):
            raise SourceError(answer.kind, answer.detail)
        return answer

    async def _start(self) -> tuple[Process, aio.Channel[messages.Answer]]:
        ours, theirs = channel.socket_pair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            held = on_failure.enter_context(contextlib.ExitStack())
            uid = held.enter_context(self._lease())
            argv = python_command(messages.__package__ or "", *([] if uid is None else [str(uid)]))
            start = functools.partial(StartService, argv=argv, hidden=self._hidden)
            try:
                process = await self._launcher.start(start, [theirs.fileno()])
            except StartError as error:
                raise explain_failure(error.failed) from None
            on_failure.pop_all()
        process.exited.add_done_callback(lambda _: held.close())
        return process, aio.Channel(ours, _ANSWERS)

    def _end(self) -> None:
        if running := self._running:
            self._running = None
            self._launcher.signal(running[0], signal.SIGKILL)
            aio.spawn(running[1].close())
