"""Describes a sandbox as E2B's REST API does."""

import math
from datetime import UTC, datetime

from nodeagent.gateway.e2b import labels
from nodeagent.gateway.e2b.access import ENVD, TRAFFIC, Owned, is_paused
from nodeagent.gateway.e2b.messages import Json
from nodeagent.model.status import SandboxInfo
from nodeagent.model.units import MI

ENVD_VERSION = "0.5.7"
"""The SDK goes by this. It is the first with raw uploads, and before files had metadata."""


def connection(owned: Owned, domain: str | None) -> Json:
    """This is what the SDK needs in order to use the sandbox."""
    key, sandbox_id = owned.key, owned.info.id
    return _names(owned.info) | {
        "envdAccessToken": key.token(ENVD, sandbox_id),
        "trafficAccessToken": key.token(TRAFFIC, sandbox_id),
        "domain": domain and str(domain),
    }


def listed(info: SandboxInfo) -> Json:
    deadlines = [each for each in (info.awake_deadline, info.deadline) if each]
    end = info.ended if is_paused(info) else min(deadlines, default=None)
    return _names(info) | {
        "startedAt": info.created,
        "endAt": end or datetime.now(UTC),  # It has no deadline yet while it starts.
        "diskSizeMB": info.limits.disk_bytes // MI,
        "state": state_of(info),
        "metadata": labels.metadata_in(info.labels),
        "pausedRetentionSeconds": None,
        "expiresAt": info.deadline if is_paused(info) else None,
        "volumeMounts": [],
    }


def detail(owned: Owned, domain: str | None, has_egress: bool | None) -> Json:
    info = owned.info
    lifecycle = {
        "onTimeout": "pause" if info.awake_timeout_hibernates else "kill",
        "autoResume": info.hibernate and not info.explicit_wake,
    }
    return {
        **listed(info),
        **connection(owned, domain),
        **({"pauseMode": "filesystem"} if is_paused(info) else {}),
        "lifecycle": lifecycle,
        "allowInternetAccess": has_egress,
    }


def state_of(info: SandboxInfo) -> str:
    return "paused" if is_paused(info) else "running"


def _names(info: SandboxInfo) -> Json:
    return {
        "sandboxID": info.id,
        "templateID": info.labels.get(labels.TEMPLATE, ""),
        "alias": info.labels.get(labels.TEMPLATE, ""),
        "clientID": "nodeagent",
        "envdVersion": ENVD_VERSION,
        "cpuCount": math.ceil(info.limits.cpus),
        "memoryMB": info.limits.memory_bytes // MI,
    }
