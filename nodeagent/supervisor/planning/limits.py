"""Turns the limits that were asked for into the caps that will hold."""

from typing import Any

from nodeagent.model.config import Config
from nodeagent.model.errors import HostError, RefusedError
from nodeagent.model.spec import Limits, Spec
from nodeagent.model.status import Caps
from nodeagent.model.units import GI, Cores, Count, Size
from nodeagent.supervisor.planning.host import Host

_BUILT_IN = {"memory": Size(2 * GI), "pids": Count(1024), "cpus": Cores(2), "disk": Size(GI)}
_MOST_PIDS = Count(32768)


def plan_caps(spec: Spec, of_tier: Limits, config: Config, host: Host, agent: str) -> Caps:
    team, on_disk = config.team_of(agent), bool(agent or spec.image)
    available = {
        "memory": Size(host.memory_bytes),
        "cpus": Cores(host.cpus),
        "disk": Size(max(host.memory_bytes, host.volume_bytes if on_disk else 0)),
    }
    memory, pids, cpus, disk = (
        _limit(name, _ceiling(name, config, available), spec, of_tier, config, host)
        for name in _BUILT_IN
    )
    quota = config.quota_of(team)
    memory = _within_quota("memory", memory, quota.memory, spec, team)
    disk = _within_quota("disk", disk, quota.disk, spec, team)
    timeout = spec.timeout or config.defaults.timeout
    idle = spec.idle_timeout or config.defaults.idle_timeout
    return Caps(
        int(memory),
        int(pids),
        float(cpus),
        int(disk),
        timeout_seconds=float(timeout) if timeout else None,
        idle_timeout_seconds=float(idle) if idle else None,
        awake_timeout_seconds=float(spec.awake_timeout) if spec.awake_timeout else None,
    )


def _limit(name: str, ceiling: Any, spec: Spec, of_tier: Limits, config: Config, host: Host) -> Any:
    asked = getattr(spec.limits, name)
    if asked is not None and name in host.not_enforced:
        raise HostError(f"cannot be enforced: {host.not_enforced[name]}", field=f"limits.{name}")
    value = asked or getattr(of_tier, name) or getattr(config.defaults.limits, name)
    if value is None:
        return min(_BUILT_IN[name], ceiling)
    if value > ceiling:
        problem = f"{value} is over this node's ceiling of {ceiling}"
        raise RefusedError(problem, field=f"limits.{name}")
    return value


def _within_quota(name: str, value: Size, quota: Size | None, spec: Spec, team: str) -> Size:
    """A sandbox that is larger than its team's whole quota could never start."""
    if quota is not None and getattr(spec.limits, name) is None:
        # What a team keeps on the volume also counts, so a default must leave room for that.
        return min(value, Size(max(quota // 2, 1)) if name == "disk" else quota)
    if quota is None or value <= quota:
        return value
    problem = f"{value} is over the whole quota of the team {team}, which is {quota}"
    raise RefusedError(problem, field=f"limits.{name}")


def _ceiling(name: str, config: Config, available: dict[str, Any]) -> Any:
    """A cap above what the node has could never be met, so that is a ceiling too."""
    configured = getattr(config.ceilings, name)
    if name == "pids":
        return configured or _MOST_PIDS
    return min(configured or available[name], available[name])
