"""Takes up a changed config file. A broken one is reported, and the old one stays."""

import asyncio
import contextlib
import json
import logging
import re
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from nodeagent.model.config import Config, load_config
from nodeagent.model.decode import decode, written
from nodeagent.model.errors import InvalidInputError, NodeagentError
from nodeagent.policy import weakening
from nodeagent.supervisor.audit.changes import change_fields, first_ways
from nodeagent.supervisor.audit.cutting import MAX_FIELD_BYTES
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.planning.host import Host, refuse_exposed_state
from nodeagent.supervisor.planning.planner import check_defaults
from nodeagent.supervisor.settings import LiveSettings, Settings
from nodeagent.supervisor.storage.auditing import Change, audited
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import last_config

_log = logging.getLogger(__name__)

ACTOR = "config-file"
_NEED_A_RESTART = (
    "listen",
    "health",
    "metrics",
    "state_dir",
    "cache_dir",
    "uids",
    "volume",
    "logs",
    "allow_uncapped",
)


class ConfigReloader:
    """The reloader checks and audits each change of the config file, and puts it in force."""

    def __init__(
        self, settings: LiveSettings, storage: Storage, trail: Trail, on_reload: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._storage = storage
        self._trail = trail
        self._on_reload = on_reload
        self._path = settings.options.config_path
        self._node_name = settings.options.node_name
        self._seen: bytes | None = None
        self._adopted: bytes | None = None
        self.problem = ""

    async def poll(self) -> None:
        """Acts only on what two polls in a row have read, so never on a half-written file."""
        before, self._seen = self._seen, await asyncio.to_thread(self._read)
        if before != self._seen or self._seen == self._adopted:
            return
        try:
            settings, host, ways = await asyncio.to_thread(self._prepare)
            if await asyncio.to_thread(self._read) != self._seen:
                return
            await self._adopt(settings, host, ways)
        except NodeagentError as error:
            self._report(error)
        else:
            self._adopted, self.problem = self._seen, ""

    async def audit_start(self) -> None:
        """Records how the config differs from the one that this node last ran with."""
        storage, now = self._storage, _redacted(self._settings.config)
        before = await storage.run(last_config.read, storage.layout, self._node_name)
        if before not in (None, now):
            try:
                ways = first_ways(weakening.of_config(decode(Config, before), decode(Config, now)))
            except NodeagentError:
                ways = ["the config before it cannot be compared"]
            async with self._audited(before, now, ways, "it changed with a restart") as change:
                await change.record().synced()
                await self._remember(now)
        elif before is None:
            await self._remember(now)

    def _read(self) -> bytes:
        try:
            return Path(self._path).read_bytes()
        except OSError as error:
            return str(error).encode()

    def _prepare(self) -> tuple[Settings, Host, list[str]]:
        old, new = self._settings.config, load_config(self._path)
        if not (self._seen or b"").strip() and old != new:
            raise InvalidInputError("is empty; for the defaults, write {}")
        for name in _NEED_A_RESTART:
            if getattr(old, name) != getattr(new, name):
                raise InvalidInputError("changes only with a restart", field=name)
        settings, host = self._settings.prepare(new)
        refuse_exposed_state(host)
        check_defaults(new, host)
        return settings, host, first_ways(weakening.of_config(old, new))

    async def _adopt(self, settings: Settings, host: Host, ways: list[str]) -> None:
        old, new = self._settings.config, settings.config
        if old == new:
            return
        if ways:  # Or each poll would add a row that cannot be written.
            await self._trail.require_writable()
        before, after = await asyncio.to_thread(lambda: (_redacted(old), _redacted(new)))
        async with self._audited(before, after, ways, f"{self._path} changed") as change:
            async with change.once_recorded() if ways else contextlib.nullcontext():
                self._settings.adopt(settings, host)
                self._on_reload()
            change.record()
            _log.info("reloaded %s", self._path)
            with contextlib.suppress(NodeagentError):  # Then the next start records it again.
                await self._remember(after)

    @contextlib.asynccontextmanager
    async def _audited(
        self, before: object, after: object, ways: list[str], reason: str
    ) -> AsyncIterator[Change]:
        """What the volume keeps of a config is the copy that the next start compares with."""
        fields = await asyncio.to_thread(
            change_fields, "node", before, after, ways, reason, MAX_FIELD_BYTES
        )
        copy = last_config.path(self._storage.layout, self._node_name)
        async with audited(
            self._storage,
            self._trail,
            "config.update",
            copy,
            is_urgent=not ways,
            actor=ACTOR,
            **fields,
        ) as change:
            yield change

    async def _remember(self, shown: object) -> None:
        storage = self._storage
        await storage.run(last_config.write, storage.layout, self._node_name, shown)

    def _report(self, error: NodeagentError) -> None:
        """It is tried again at each poll, since the fault may lie in a file that it names."""
        problem = str(NodeagentError(error.message, field=error.field, source=self._path))
        if problem != self.problem:
            self.problem = problem
            _log.error("the old config stays: %s", problem)
            self._trail.record("refuse", actor=ACTOR, call="reload", reason=self.problem)


def _redacted(config: Config) -> object:
    shown = written(config)
    if config.network.upstream and config.network.upstream.parsed().login:
        scheme = re.match(r"unix:|.*?//", config.network.upstream)
        place = config.network.upstream.rpartition("@")[2]
        shown["network"]["upstream"] = f"{scheme and scheme[0]}***@{place}"
    return json.loads(json.dumps(shown))  # As it is when read back.
