"""This package is the node's config. docs/config.md describes each field.

node.py        the whole config, with the checks that span its sections
serving.py     where the node listens, and its callers and teams
sandboxes.py   ceilings, defaults, tiers, the warm pool, mounts and uids
network.py     the proxy's settings, and the secrets
storage.py     the volume, retention, the audit trail and images
"""

from nodeagent.model.config.network import HeaderName, Network, Proxy, Secret
from nodeagent.model.config.node import Config, load_config
from nodeagent.model.config.sandboxes import (
    BackendName,
    Ceilings,
    Defaults,
    Gvisor,
    MountRoot,
    NetworkStack,
    Pool,
    TierSettings,
    UidRange,
)
from nodeagent.model.config.serving import (
    ApiAddress,
    Grant,
    LogFormat,
    Permission,
    ServerTls,
    Team,
    TeamQuota,
)
from nodeagent.model.config.storage import Audit, Images, Registry, Retention, Volume

__all__ = [
    "ApiAddress",
    "Audit",
    "BackendName",
    "Ceilings",
    "Config",
    "Defaults",
    "Grant",
    "Gvisor",
    "HeaderName",
    "Images",
    "LogFormat",
    "MountRoot",
    "Network",
    "NetworkStack",
    "Permission",
    "Pool",
    "Proxy",
    "Registry",
    "Retention",
    "Secret",
    "ServerTls",
    "Team",
    "TeamQuota",
    "TierSettings",
    "UidRange",
    "Volume",
    "load_config",
]
