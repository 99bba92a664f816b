"""What the node was started with, and what follows from its config."""

import contextlib
import os
import socket
from collections.abc import Callable, Sequence

import msgspec

from nodeagent.ipc.proxy import Configure, NetworkFacts
from nodeagent.model.config import ApiAddress, Config
from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.hosts import Address, split_port
from nodeagent.policy.rule_sets import expanded
from nodeagent.supervisor.egress.secret_store import require_users
from nodeagent.supervisor.egress.sources import programs
from nodeagent.supervisor.egress.trust import Roots
from nodeagent.supervisor.planning.egress_plan import refuse_shadowed
from nodeagent.supervisor.planning.host import Host


class ServeOptions(msgspec.Struct, frozen=True):
    """These options come from how the node was started, and never change while it runs."""

    node_name: str
    config_path: str
    addresses: Sequence[ApiAddress]
    private: bool
    workstation: bool = False

    @property
    def is_personal(self) -> bool:
        """Whether its only caller is its owner, who may have all that they could have anyway."""
        return self.private or self.workstation


class Settings:
    """Settings are one version of the config, checked, with all that is prepared from it."""

    def __init__(self, config: Config, options: ServeOptions) -> None:
        """This reads files and looks up names, so it may block."""
        config.require_tls_for(options.addresses)
        refuse_shadowed(expanded(config.egress or (), config.rule_sets))
        for name, rules in config.rule_sets.items():
            try:
                refuse_shadowed(rules)
            except InvalidInputError as error:
                error.field = error.field.replace("egress", f"rule_sets.{name}", 1)
                raise
        if options.workstation and not all(each.is_unix for each in options.addresses):
            problem = "--workstation lets callers mount any path, so it takes only Unix sockets"
            raise InvalidInputError(problem, field="listen")
        if not options.is_personal:
            require_users(config.secrets)
        self.config = config
        self.network = _network_facts(config, options.addresses)
        self.roots = Roots(config.network.ca_files)
        upstream = config.network.upstream.parsed() if config.network.upstream else None
        signs = any(each.sigv4 for each in config.secrets.values())
        self.for_proxy = Configure(self.network, upstream, self.roots.der, signs=signs)
        mountable = sorted((os.path.realpath(root.path), root.writable) for root in config.mounts)
        self.mount_roots = None if options.is_personal else dict(mountable)
        logins = [each.login_file for each in config.images.registries]
        secret_files = [each.secret_file for each in config.secrets.values()]
        self.protected: dict[str, str] = {
            **{each.path: "the API socket" for each in options.addresses if each.is_unix},
            **dict.fromkeys(filter(None, secret_files), "a secret"),
            **dict.fromkeys(filter(None, logins), "a registry's login"),
            **({config.tls.key: "the node's TLS key"} if config.tls else {}),
        }
        if upstream and upstream.port is None:
            self.protected[upstream.host] = "the upstream proxy's socket"
        if upstream and upstream.login and options.config_path:
            self.protected[options.config_path] = "the upstream proxy's login"
        reloaded = [options.config_path, *config.network.ca_files]
        reloaded += [config.tls.cert, config.tls.client_ca] if config.tls else []
        reloaded = [] if options.private else [*filter(None, reloaded)]
        self.read_only = dict.fromkeys(reloaded, "a file that the node reloads")
        """A sandbox that could write to one of these could govern the node. Each has its name."""
        if run := _paths_of_commands(config):
            named_by = filter(None, [options.config_path])
            self.read_only |= dict.fromkeys(named_by, "the config, which names a secret's command")
            self.read_only |= dict.fromkeys(run, "what a secret's command runs or reads")


class LiveSettings:
    """This holds the settings in force. A part that must follow a reload reads them at each use."""

    def __init__(
        self, options: ServeOptions, first: Settings, host_under: Callable[[Settings], Host]
    ) -> None:
        self.options = options
        self._host_under = host_under
        self._current, self._host = first, host_under(first)

    @property
    def current(self) -> Settings:
        return self._current

    @property
    def config(self) -> Config:
        return self._current.config

    @property
    def network(self) -> NetworkFacts:
        return self._current.network

    @property
    def host(self) -> Host:
        return self._host

    def prepare(self, config: Config) -> tuple[Settings, Host]:
        """Works out what would follow from that config, without adopting it. This may block."""
        settings = Settings(config, self.options)
        return settings, self._host_under(settings)

    def adopt(self, settings: Settings, host: Host) -> None:
        self._current, self._host = settings, host


def _paths_of_commands(config: Config) -> list[str]:
    """Raises if a sandbox could change what the command of a secret runs."""
    paths: list[str] = []
    for name, secret in config.secrets.items():
        try:
            paths += programs.check(secret, config).depends_on if secret.command else ()
        except InvalidInputError as error:
            error.field = f"secrets.{name}.{error.field}"
            raise
    return paths


def _network_facts(config: Config, addresses: Sequence[ApiAddress]) -> NetworkFacts:
    on_tcp = [address for address in (*addresses, *config.listen) if not address.is_unix]
    listeners: set[tuple[str, int]] = set()
    for host, port in map(split_port, filter(None, [config.metrics, config.health, *on_tcp])):
        with contextlib.suppress(OSError):  # Then it cannot be listened on either.
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            listeners |= {(str(entry[4][0]), port or 0) for entry in found}
    around = os.environ.get("NODEAGENT_HOST_IPS", "").replace(",", " ").split()
    network = config.network
    return NetworkFacts(
        network.private,
        network.pinned(),
        tuple(sorted(listeners)),
        has_upstream=network.upstream is not None,
        direct=network.direct,
        upstream_resolves=network.upstream_resolves,
        node_addresses=decode(tuple[Address, ...], around, field="NODEAGENT_HOST_IPS"),
    )
