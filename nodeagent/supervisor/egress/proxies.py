"""The node's proxy processes: one for each team, and `proxy.processes` for all other sandboxes."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable

from nodeagent.ipc.proxy import Configure
from nodeagent.linux import aio
from nodeagent.model.config import Config
from nodeagent.supervisor.cgroups.tree import CgroupTree
from nodeagent.supervisor.egress.proxy_link import ProxyLink
from nodeagent.supervisor.egress.secret_store import SecretStore
from nodeagent.supervisor.egress.sources.registry import SecretSources
from nodeagent.supervisor.processes.launcher_link import LauncherLink
from nodeagent.supervisor.volume.uids import UidPool

IDLE_SECONDS = 300
"""Every proxy but the first ends once it has had no sandbox for this long."""

_Key = str | int
"""This is a team's name, or the number of a proxy for sandboxes that have no team."""


class Proxies:
    """This gives each sandbox its proxy. All but the first start when they are first needed."""

    def __init__(
        self,
        launcher: LauncherLink,
        config: Callable[[], Config],
        configure: Configure,
        uids: UidPool | None,
        cgroups: CgroupTree,
        hidden: tuple[str, ...],
    ) -> None:
        self._launcher = launcher
        self._config = config
        self._configure = configure
        self._uids = uids
        self._cgroups = cgroups
        self._hidden = hidden
        self._is_cut = False
        self._sources = SecretSources(launcher, config, configure, uids, hidden)
        self.first = self._new_link(contextlib.nullcontext(uids.proxy_uid if uids else None))
        self._links: dict[_Key, ProxyLink] = {0: self.first}
        self._used_at: dict[_Key, float] = {}
        self._restarts_of_closed = 0

    @property
    def restarts(self) -> int:
        """Any thread may call this."""
        return self._restarts_of_closed + sum(each.restarts for each in list(self._links.values()))

    def for_team(self, team: str) -> ProxyLink:
        """Returns the proxy for a new sandbox. It starts once that has been registered."""
        key = team or self._least_used()
        if key not in self._links:
            # With a uid of its own, a proxy that is taken over cannot signal or trace another.
            uid = self._uids.lease() if self._uids else contextlib.nullcontext()
            self._links[key] = self._new_link(uid, team)
            aio.spawn(self._close_when_idle(key))
        self._used_at[key] = time.monotonic()
        return self._links[key]

    def reconfigure(self, configure: Configure) -> None:
        self._configure = configure
        self._sources.reconfigure(configure)
        for link in self._links.values():
            link.reconfigure(configure)

    def cut(self) -> Awaitable[object]:
        """Begins at once, and is done when no sandbox has a connection."""
        self._is_cut = True
        return asyncio.gather(*[link.cut() for link in self._links.values()])

    def restore(self) -> None:
        self._is_cut = False
        for link in self._links.values():
            link.restore()

    def _new_link(
        self, uid: contextlib.AbstractContextManager[int | None], team: str = ""
    ) -> ProxyLink:
        secrets = SecretStore(lambda: self._config().secrets, self._sources)
        files = functools.partial(self._cgroups.join_files_for_proxy, team) if team else None
        return ProxyLink(
            self._launcher, self._configure, secrets, uid, self._hidden, self._is_cut, files
        )

    def _least_used(self) -> int:
        """Of those that serve as few, it picks the one that has waited longest for a sandbox."""

        def use(number: int) -> tuple[int, float]:
            link = self._links.get(number)
            return link.sandbox_count if link else 0, self._used_at.get(number, 0)

        return min(range(self._config().proxy.processes), key=use)

    async def _close_when_idle(self, key: _Key) -> None:
        link = self._links[key]
        while time.monotonic() - self._used_at[key] < IDLE_SECONDS:
            await asyncio.sleep(IDLE_SECONDS / 4)
            if link.sandbox_count:
                self._used_at[key] = time.monotonic()
        del self._links[key]
        self._restarts_of_closed += link.restarts
        await link.close()
