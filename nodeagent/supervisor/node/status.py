"""What the node says about itself."""

import os
from collections.abc import Mapping

import nodeagent
from nodeagent.model.spec import Tier
from nodeagent.model.status import NodeInfo
from nodeagent.supervisor.backends.protocol import Backend
from nodeagent.supervisor.node.admission import Admission
from nodeagent.supervisor.node.availability import Availability
from nodeagent.supervisor.node.pool import WarmPool
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.storage import Storage


class NodeStatus:
    """This describes the node: what it can run, how full it is, and whether it takes launches."""

    def __init__(
        self,
        settings: LiveSettings,
        backends: Mapping[str, Backend],
        cgroup_version: int,
        availability: Availability,
        admission: Admission,
        pool: WarmPool,
        storage: Storage,
    ) -> None:
        self._settings = settings
        self._backends = backends
        self._cgroup_version = cgroup_version
        self._availability = availability
        self._admission = admission
        self._pool = pool
        self._storage = storage

    def describe(self) -> NodeInfo:
        """Any thread may call this."""
        host, config, options = self._settings.host, self._settings.config, self._settings.options
        tiers = {str(tier): str(config.settings_of(tier)[0]) for tier in Tier}
        backends = self._backends
        lacks = host.lacks | {name: each.lack_under(config) for name, each in backends.items()}
        unavailable = {
            tier: lacks[backend] or f"it is below the node's min_tier of {config.min_tier}"
            for tier, backend in tiers.items()
            if lacks[backend] or Tier(tier).weaker_than(config.min_tier)
        }
        return NodeInfo(
            version=nodeagent.__version__,
            kernel=os.uname().release,
            rootless=host.rootless,
            backends={str(name): each.version for name, each in backends.items()},
            profiles=tuple(host.profiles),
            cgroup_version=self._cgroup_version,
            not_enforced=host.not_enforced,
            capacity=self._admission.capacity(ready=len(self._pool)),
            config=options.config_path,
            name=options.node_name,
            halt=self._availability.halt,
            draining=self._availability.is_draining,
            cordoned=self._availability.is_cordoned,
            shared_volume=config.volume.shared,
            tiers={tier: backend for tier, backend in tiers.items() if tier not in unavailable},
            unavailable_tiers=unavailable,
            teams=tuple(self._admission.team_use(str(team)) for team in sorted(config.teams)),
            warnings=tuple(self._storage.warnings),
        )
