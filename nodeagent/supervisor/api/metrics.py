"""/metrics. A sandbox's series are read when they are scraped, so they go when it has gone."""

import contextlib
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, exposition
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nodeagent.model.errors import HostError
from nodeagent.model.hosts import split_port
from nodeagent.model.status import Event, Reason
from nodeagent.supervisor.api.tls import Certificates
from nodeagent.supervisor.governance.governor import Governor
from nodeagent.supervisor.node.node import Node
from nodeagent.supervisor.volume.space import space_of

_Gauge, _Counter = GaugeMetricFamily, CounterMetricFamily
_LABELS = ["sandbox", "agent"]
_LATENCY_BUCKETS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.25, 2.5, 5, 10)

# Each row names a field of `Usage` or `Capacity`.
_USAGE = (
    (_Gauge, "memory_bytes", "Memory in use, with page cache and temporary files"),
    (_Gauge, "memory_peak_bytes", "The most memory that was in use at once"),
    (_Counter, "cpu_seconds", "CPU time"),
    (_Gauge, "tasks", "Processes and threads"),
    (_Counter, "oom_kills", "Processes that the kernel killed for memory"),
    (_Gauge, "disk_bytes", "Space in use in the temporary filesystems"),
    (_Gauge, "volume_bytes", "Space in use on the volume, when it was last measured"),
    (_Counter, "egress_sent_bytes", "Bytes sent through the proxy"),
    (_Counter, "egress_received_bytes", "Bytes received through the proxy"),
    (_Counter, "credentials_injected", "Secrets put into requests"),
)
_CAPACITY = (
    ("sandboxes", "Live sandboxes"),
    ("ready_sandboxes", "Sandboxes in the warm pool"),
    ("max_sandboxes", "The most sandboxes that the node admits"),
    ("admitted_memory_bytes", "The sum of the live sandboxes' memory caps"),
    ("max_admitted_memory_bytes", "The most that the sum of memory caps may be"),
)


class _NodeCollector(Collector):
    """Runs in the HTTP server's thread, so its reading of cgroups holds up no call."""

    def __init__(self, node: Node, governor: Governor, certificates: Certificates) -> None:
        self._node = node
        self._governor = governor
        self._certificates = certificates

    def collect(self) -> Iterator[Metric]:
        yield from self._of_node()
        yield from self._of_sandboxes()

    def _of_node(self) -> Iterator[Metric]:
        node, machinery = self._node, self._node.machinery
        states = [
            ("halted", "1 while an emergency halt is in force", bool(node.halt)),
            ("draining", "1 while the node shuts down", node.is_draining),
            ("audit_writable", "0 while the audit trail cannot be written", not node.trail.problem),
            (
                "config_ok",
                "0 while the config file is refused",
                not self._governor.reloader.problem,
            ),
        ]
        for name, text, value in states:
            yield _Gauge(f"nodeagent_{name}", text, value=value)
        with contextlib.suppress(OSError):
            space = space_of(machinery.storage.layout.root, machinery.config.volume.min_free)
            yield _Gauge(
                "nodeagent_volume_free_bytes", "Free space on the volume", value=space.free
            )
            yield _Gauge(
                "nodeagent_volume_floor_bytes", "The least that is kept free", value=space.floor
            )
        if expires := self._certificates.expiry():
            name, text = "nodeagent_tls_expiry_timestamp_seconds", "When its certificate expires"
            yield _Gauge(name, text, value=expires.timestamp())
        yield _Counter("nodeagent_proxy_restarts", "Proxy restarts", value=machinery.proxy.restarts)
        yield _Counter("nodeagent_warm_launches", "Launches from the pool", value=node.pool.served)
        capacity = node.capacity()
        for field, text in _CAPACITY:
            yield _Gauge(f"nodeagent_{field}", text, value=getattr(capacity, field))

    def _of_sandboxes(self) -> Iterator[Metric]:
        sandboxes = [(each.summary, each.usage()) for each in list(self._node.live.values())]
        for kind, field, text in _USAGE:
            family = kind(f"nodeagent_sandbox_{field}", text, labels=_LABELS)
            for info, usage in sandboxes:
                family.add_metric([info.id, info.agent], getattr(usage, field))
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


def _registry(node: Node, collector: Collector) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)
    launches = Counter("nodeagent_launches", "Launches", ["result"], registry=registry)
    ends = Counter("nodeagent_sandboxes_ended", "Ended sandboxes", ["reason"], registry=registry)
    latency = Histogram(
        "nodeagent_launch_duration_seconds",
        "From a request to its command's start",
        buckets=_LATENCY_BUCKETS,
        registry=registry,
    )
    # Every series exists from the start, so that a rate sees its first event.
    for result in ("started", "refused", "failed"):
        launches.labels(result)
    for reason in Reason:
        ends.labels(reason)

    def count_launch(result: str, seconds: float) -> None:
        launches.labels(result).inc()
        if result == "started":
            latency.observe(seconds)

    def count_end(event: Event) -> None:
        if event.sandbox and event.sandbox.outcome:
            ends.labels(event.sandbox.outcome.reason).inc()

    node.on_launch = count_launch
    node.watchers.add(count_end)
    return registry


@contextlib.contextmanager
def serving_metrics(
    node: Node, governor: Governor, certificates: Certificates, endpoint: str
) -> Iterator[None]:
    host, port = split_port(endpoint)
    registry = _registry(node, _NodeCollector(node, governor, certificates))
    try:
        server, _ = exposition.start_http_server(port or 0, host, registry)
    except OSError as error:
        raise HostError(f"cannot listen on {endpoint}: {error.strerror}", field="metrics") from None
    with server:
        yield
        server.shutdown()
