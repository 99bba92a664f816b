"""Serves /metrics. A sandbox's series are read at each scrape, so they go when it has gone."""

import collections
import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, exposition
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nodeagent.model.errors import HostError
from nodeagent.model.hosts import split_port
from nodeagent.model.status import Event, Reason, Usage
from nodeagent.model.usage import UsageTotal
from nodeagent.supervisor.api.tls import Certificates
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.egress.proxies import Proxies
from nodeagent.supervisor.governance.reloading import ConfigReloader
from nodeagent.supervisor.node.launches import LaunchResult
from nodeagent.supervisor.node.pool import WarmPool
from nodeagent.supervisor.node.registry import SandboxRegistry
from nodeagent.supervisor.node.status import NodeStatus
from nodeagent.supervisor.node.usage import UsageRecorder
from nodeagent.supervisor.storage.space_watch import SpaceWatch

_Gauge, _Counter = GaugeMetricFamily, CounterMetricFamily
_LABELS = ["sandbox", "agent"]
_LATENCY_BUCKETS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.25, 2.5, 5, 10)


class _Series(NamedTuple):
    """A series is one figure of a sandbox's usage, as Prometheus shows it."""

    kind: type[GaugeMetricFamily | CounterMetricFamily]
    name: str
    text: str
    read: Callable[[Usage], float]


_TOKENS = {
    "input_tokens": "Tokens that models read",
    "output_tokens": "Tokens that models wrote",
    "cached_tokens": "Those of the input tokens that were read from a provider's cache",
    "reasoning_tokens": "Those of the output tokens that were spent on reasoning",
}
_USAGE = (
    _Series(
        _Gauge,
        "memory_bytes",
        "Memory in use, with page cache and temporary files",
        lambda usage: usage.memory_bytes,
    ),
    _Series(
        _Gauge,
        "memory_peak_bytes",
        "The most memory that was in use at once",
        lambda usage: usage.memory_peak_bytes,
    ),
    _Series(_Counter, "cpu_seconds", "CPU time", lambda usage: usage.cpu_seconds),
    _Series(_Gauge, "tasks", "Processes and threads", lambda usage: usage.tasks),
    _Series(
        _Counter,
        "oom_kills",
        "Processes that the kernel killed for memory",
        lambda usage: usage.oom_kills,
    ),
    _Series(
        _Gauge,
        "disk_bytes",
        "Space in use in the temporary filesystems",
        lambda usage: usage.disk_bytes,
    ),
    _Series(
        _Gauge,
        "volume_bytes",
        "Space in use on the volume, when it was last measured",
        lambda usage: usage.volume_bytes,
    ),
    _Series(
        _Counter,
        "egress_sent_bytes",
        "Bytes sent through the proxy",
        lambda usage: usage.egress_sent_bytes,
    ),
    _Series(
        _Counter,
        "egress_received_bytes",
        "Bytes received through the proxy",
        lambda usage: usage.egress_received_bytes,
    ),
    _Series(
        _Counter,
        "credentials_injected",
        "Secrets put into requests",
        lambda usage: usage.credentials_injected,
    ),
    *(_Series(_Counter, name, text, operator.attrgetter(name)) for name, text in _TOKENS.items()),
)


_OF_TEAMS = {
    "sandboxes": "The team's live sandboxes",
    "max_sandboxes": "The team's quota of sandboxes",
    "memory_bytes": "The sum of the memory caps of the team's sandboxes",
    "max_memory_bytes": "The team's quota of memory",
    "disk_bytes": "What counts against the team's quota of disk",
    "max_disk_bytes": "The team's quota of disk",
    "waiting": "The team's launches that wait for room",
}


class NodeCollector(Collector):
    """This reads the node's own figures, in the HTTP server's thread, when they are scraped."""

    def __init__(
        self,
        status: NodeStatus,
        pool: WarmPool,
        proxies: Proxies,
        space: SpaceWatch,
        trail: Trail,
        reloader: ConfigReloader,
        certificates: Certificates,
    ) -> None:
        self._status = status
        self._pool = pool
        self._proxies = proxies
        self._space = space
        self._trail = trail
        self._reloader = reloader
        self._certificates = certificates

    def collect(self) -> Iterator[Metric]:
        node = self._status.describe()
        capacity = node.capacity
        gauges = [
            ("halted", "1 while an emergency halt is in force", bool(node.halt)),
            ("draining", "1 while the node shuts down", node.draining),
            ("cordoned", "1 while the node is cordoned", node.cordoned),
            ("waiting_launches", "Launches that wait for room", capacity.waiting),
            (
                "audit_writable",
                "0 while the audit trail cannot be written",
                not self._trail.problem,
            ),
            ("config_ok", "0 while the config file is refused", not self._reloader.problem),
            ("sandboxes", "Live sandboxes", capacity.sandboxes),
            ("ready_sandboxes", "Sandboxes in the warm pool", capacity.ready_sandboxes),
            ("max_sandboxes", "The most sandboxes that the node admits", capacity.max_sandboxes),
            (
                "admitted_memory_bytes",
                "The sum of the live sandboxes' memory caps",
                capacity.admitted_memory_bytes,
            ),
            (
                "max_admitted_memory_bytes",
                "The most that the sum of memory caps may be",
                capacity.max_admitted_memory_bytes,
            ),
        ]
        for name, text, value in gauges:
            yield _Gauge(f"nodeagent_{name}", text, value=value)
        for name, text in _OF_TEAMS.items():
            family = _Gauge(f"nodeagent_team_{name}", text, labels=["team"])
            for team in node.teams:
                if (figure := getattr(team, name)) is not None:
                    family.add_metric([team.name], figure)
            yield family
        with contextlib.suppress(OSError):
            space = self._space.measure()
            yield _Gauge(
                "nodeagent_volume_free_bytes", "Free space on the volume", value=space.free
            )
            yield _Gauge(
                "nodeagent_volume_floor_bytes", "The least that is kept free", value=space.floor
            )
        if expires := self._certificates.expiry():
            name, text = "nodeagent_tls_expiry_timestamp_seconds", "When its certificate expires"
            yield _Gauge(name, text, value=expires.timestamp())
        yield _Counter("nodeagent_proxy_restarts", "Proxy restarts", value=self._proxies.restarts)
        yield _Counter("nodeagent_warm_launches", "Launches from the pool", value=self._pool.served)


class _SandboxCollector(Collector):
    """This reads each live sandbox's cgroup in the HTTP server's thread, so it delays no call."""

    def __init__(self, sandboxes: SandboxRegistry) -> None:
        self._sandboxes = sandboxes

    def collect(self) -> Iterator[Metric]:
        sandboxes = [(each.summary, each.usage()) for each in self._sandboxes.live()]
        for kind, name, text, read in _USAGE:
            family = kind(f"nodeagent_sandbox_{name}", text, labels=_LABELS)
            for info, usage in sandboxes:
                family.add_metric([info.id, info.agent], read(usage))
            yield family
        cap = _Gauge("nodeagent_sandbox_memory_limit_bytes", "The memory cap", labels=_LABELS)
        verdicts = _Counter(
            "nodeagent_sandbox_egress_verdicts", "Egress verdicts", labels=[*_LABELS, "verdict"]
        )
        for info, usage in sandboxes:
            cap.add_metric([info.id, info.agent], info.limits.memory_bytes)
            verdicts.add_metric([info.id, info.agent, "allow"], usage.egress_allowed)
            verdicts.add_metric([info.id, info.agent, "deny"], usage.egress_denied)
        about = _Gauge(
            "nodeagent_sandbox_info",
            "Always 1",
            labels=[*_LABELS, "backend", "tier", "network_stack"],
        )
        for info, _ in sandboxes:
            isolation = info.isolation
            about.add_metric(
                [info.id, info.agent, isolation.backend, isolation.tier, isolation.network_stack], 1
            )
        yield from (cap, verdicts, about)


class _TokenCollector(Collector):
    """This counts tokens by team, whose names come from the config, so a short run shows too."""

    def __init__(self, teams: Callable[[], Iterable[str]]) -> None:
        self._teams = teams
        self._counts = collections.Counter[tuple[str, str]]()

    def count(self, team: str, used: UsageTotal) -> None:
        for name in _TOKENS:
            self._counts[team, name] += getattr(used, name)

    def collect(self) -> Iterator[Metric]:
        for name, text in _TOKENS.items():
            family = _Counter(f"nodeagent_{name}", text, labels=["team"])
            for team in ("", *map(str, self._teams())):
                family.add_metric([team], self._counts[team, name])
            yield family


class Metrics:
    """This counts launches and ends as they happen, and serves them with all else at /metrics."""

    def __init__(self, endpoint: str, teams: Callable[[], Iterable[str]]) -> None:
        self._endpoint = endpoint
        self._tokens = _TokenCollector(teams)
        self._registry = registry = CollectorRegistry()
        self._launches = Counter("nodeagent_launches", "Launches", ["result"], registry=registry)
        self._ends = Counter(
            "nodeagent_sandboxes_ended", "Ended sandboxes", ["reason"], registry=registry
        )
        self._latency = Histogram(
            "nodeagent_launch_duration_seconds",
            "From a request to its command's start",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        # Every series exists from the start, so that a rate sees its first event.
        for result in LaunchResult:
            self._launches.labels(result)
        for reason in Reason:
            self._ends.labels(reason)

    def count_launch(self, result: LaunchResult, seconds: float) -> None:
        self._launches.labels(result).inc()
        if result is LaunchResult.STARTED:
            self._latency.observe(seconds)

    @contextlib.contextmanager
    def serving(
        self, node: NodeCollector, sandboxes: SandboxRegistry, usage: UsageRecorder
    ) -> Iterator[None]:
        usage.on_use = self._tokens.count
        self._registry.register(self._tokens)
        self._registry.register(node)
        self._registry.register(_SandboxCollector(sandboxes))
        ProcessCollector(registry=self._registry)
        host, port = split_port(self._endpoint)
        try:
            server, _ = exposition.start_http_server(port or 0, host, self._registry)
        except OSError as error:
            problem = f"cannot listen on {self._endpoint}: {error.strerror}"
            raise HostError(problem, field="metrics") from None
        with server, sandboxes.watched_by(self._count_end):
            yield
            server.shutdown()

    def _count_end(self, event: Event) -> None:
        if event.sandbox and event.sandbox.outcome:
            self._ends.labels(event.sandbox.outcome.reason).inc()
