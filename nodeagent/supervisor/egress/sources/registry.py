"""Has one source for each secret that is made, so that all proxies and sandboxes share a value."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from nodeagent.ipc.proxy import Configure
from nodeagent.ipc.secrets import SecretRequest, SecretValue, SigningKey
from nodeagent.linux import channel, file_stamps
from nodeagent.linux.clock import boot_seconds
from nodeagent.model.config import Config, Secret
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.secret_sources import SigV4
from nodeagent.model.units import Duration
from nodeagent.supervisor.egress.sources import aws_file, command, oauth, programs
from nodeagent.supervisor.egress.sources.failures import FailureLog, SourceError
from nodeagent.supervisor.egress.sources.renewal import Made, Renewer
from nodeagent.supervisor.processes.launcher_link import LauncherLink
from nodeagent.supervisor.volume.uids import UidPool

T = TypeVar("T")

_TIMEOUT, _REFRESH = Duration(10), Duration(300)
_LAST_MOMENT = 0.5
_ALWAYS_MASKED, _MOST_MASKED, _MOST_OF_UNKNOWN_LIFE = 4, 64, 16
"""Each value that is masked costs time in every reply."""

_Stamped = tuple[SigningKey, list[int], tuple[int, ...] | None]


class History:
    """A history has a secret's latest values, and all earlier ones that are known to be valid."""

    def __init__(self) -> None:
        self._made: dict[tuple[bytes, ...], float] = {}

    def add(self, parts: tuple[bytes, ...], valid_until: float = -math.inf) -> None:
        """`valid_until` is infinite for a value that may be valid for any time."""
        most = _MOST_OF_UNKNOWN_LIFE if valid_until == math.inf else _MOST_MASKED
        self._made.pop(parts, None)
        self._made[parts] = valid_until
        earlier, now = [*self._made][:-_ALWAYS_MASKED], boot_seconds()
        for each in sorted(earlier, key=self._made.__getitem__):
            if self._made[each] < now or len(self._made) > most:
                del self._made[each]

    def values(self) -> tuple[bytes, ...]:
        return tuple(dict.fromkeys(part for parts in self._made for part in parts if part))


@dataclass
class _Node:
    """This is what a source needs of the node."""

    launcher: LauncherLink
    config: Callable[[], Config]
    network: Configure
    lease_uid: oauth.LeaseUid
    hidden: tuple[str, ...]


class SecretSources:
    """This answers the proxies' requests for secrets from `oauth`, `sigv4` and `command`."""

    def __init__(
        self,
        launcher: LauncherLink,
        config: Callable[[], Config],
        network: Configure,
        uids: UidPool | None,
        hidden: tuple[str, ...],
    ) -> None:
        lease: oauth.LeaseUid = uids.lease if uids else contextlib.nullcontext
        self._node = _Node(launcher, config, network, lease, hidden)
        self._sources: dict[str, _Source] = {}
        self._histories: dict[str, History] = {}
        """A history outlives a change of its secret's settings, as its values do."""

    def reconfigure(self, network: Configure) -> None:
        """Takes up a reloaded config. A value is kept unless the way to make it has changed."""
        self._node.network, secrets = network, self._node.config().secrets
        for name, source in [*self._sources.items()]:
            if name not in secrets or _recipe(secrets[name]) != _recipe(source.secret):
                self._sources.pop(name).close()

    async def answer(self, want: SecretRequest) -> tuple[SecretValue, list[int]]:
        """Returns within the secret's `timeout`, unless the config changes meanwhile."""
        history = self._histories.setdefault(want.name, History())
        answer, fds = SecretValue(want.serial, None, ()), list[int]()
        while not want.only_to_mask and (source := self._source_of(want.name, history)):
            try:
                made, fds = await source.answer(want.serial)
            except SourceError as error:
                stamps = None if source.secret.sigv4 else ()  # A mended file counts at once.
                made = SecretValue(want.serial, None, stamps, error.kind)
            if self._sources.get(want.name) is source:
                answer = made
                break
            channel.close_all(fds)
            fds = []
        return replace(answer, hidden=history.values()), fds

    def _source_of(self, name: str, history: History) -> "_Source | None":
        secret = self._node.config().secrets.get(name)
        if name not in self._sources and secret and secret.is_made:
            self._sources[name] = _Source(name, secret, history, self._node)
        return self._sources.get(name)


def _recipe(secret: Secret) -> object:
    making = secret.oauth, secret.sigv4, secret.command
    return *making, secret.user, secret.refresh, secret.timeout


class _Source:
    """A source makes one secret, with a thread of its own, so that it holds up no other."""

    def __init__(self, name: str, secret: Secret, history: History, node: _Node) -> None:
        self.secret = secret
        self._history = history
        self._node = node
        self._log = FailureLog(name)
        self._thread = ThreadPoolExecutor(1, "secret")
        self._tokens = oauth.TokenClientLink(node.launcher, node.lease_uid, node.hidden)
        self._expiring_token = b""
        self._renewer = Renewer(self._get_token if secret.oauth else self._run_command, self._log)

    def close(self) -> None:
        self._renewer.close()

    async def answer(self, serial: int) -> tuple[SecretValue, list[int]]:
        if self.secret.sigv4:
            key, fds, stamps = await self._read_key(self.secret.sigv4)
            return SecretValue(serial, None, stamps, key=key), fds
        endpoint = self.secret.oauth.token_url.split_up() if self.secret.oauth else None
        return SecretValue(serial, await self._renewer.value(), (), token_endpoint=endpoint), []

    async def _get_token(self) -> Made:
        settings = self.secret.oauth
        assert settings
        async with self._in_time("its token server"):
            request = await self._in_thread(lambda: oauth.request_for(settings, self._node.network))
            token = await self._tokens.ask(request)
        # Some servers repeat a token until it expires, and in its last second give its life as 0.
        life = token.life or (_LAST_MOMENT if token.value == self._expiring_token else None)
        self._expiring_token, refresh = token.value if life else b"", self.secret.refresh
        made = Made.expiring(token.value, token.asked_at, life or refresh or _REFRESH, refresh)
        self._history.add((token.value,), made.expires_at if life else math.inf)
        return made

    async def _run_command(self) -> Made:
        node, argv = self._node, self.secret.command
        assert argv
        async with self._in_time("its command"):
            try:  # Links and modes may have changed since the config was read.
                program = await self._in_thread(lambda: programs.check(self.secret, node.config()))
            except InvalidInputError as error:
                raise SourceError("its command is refused", error.message) from None
            value = await command.run(node.launcher, program, argv, node.hidden)
        self._history.add((value,), math.inf)
        return Made.cached_until(value, boot_seconds() + (self.secret.refresh or _REFRESH))

    async def _read_key(self, settings: SigV4) -> _Stamped:
        """Reads the file each time. The stamps let the proxy ask again only once it changes."""
        reading = self._thread.submit(_read_stamped, settings)
        try:
            async with self._in_time("its credentials file"):
                key, fds, stamps = await asyncio.wrap_future(reading)
        except SourceError as error:
            reading.add_done_callback(_close_unused)
            self._log.failed(error)
            raise
        self._log.succeeded()
        self._history.add(
            (key.key_id.encode(), key.secret_key.encode(), key.session_token.encode())
        )
        return key, fds, stamps

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    @contextlib.asynccontextmanager
    async def _in_time(self, what: str) -> AsyncIterator[None]:
        seconds = self.secret.timeout or _TIMEOUT
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise SourceError(f"{what} timed out after {seconds}") from None


def _read_stamped(settings: SigV4) -> _Stamped:
    fds, stamps = file_stamps.open_stamped(settings.credentials_file)
    try:
        return aws_file.read(settings), fds, stamps
    except SourceError:
        channel.close_all(fds)
        raise


def _close_unused(reading: Future[_Stamped]) -> None:
    if not reading.cancelled() and not reading.exception():
        channel.close_all(reading.result()[1])
