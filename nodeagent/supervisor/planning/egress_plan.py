"""Plans a sandbox's network: its rules, credentials and variables."""

import itertools

from nodeagent.ipc.proxy import NetworkFacts
from nodeagent.model import plan as inside
from nodeagent.model.config import Config, Secret
from nodeagent.model.errors import InvalidInputError, RefusedError, quoted
from nodeagent.model.governance import AgentPolicy
from nodeagent.model.hosts import HostPattern, split_port
from nodeagent.model.listeners import CAPTURE
from nodeagent.model.plan import EgressLayer, PlannedCredential
from nodeagent.model.secret_sources import Source
from nodeagent.model.spec import Credential, Rule, Spec
from nodeagent.policy import rules as rule_lists
from nodeagent.policy.egress import EgressPolicy
from nodeagent.policy.layers import LayerCache
from nodeagent.policy.own_address import NO_PROXY
from nodeagent.policy.rule_sets import expanded, expanded_once
from nodeagent.policy.rules import WEB_PORTS

MAX_CONDITIONS = 400_000
"""One list of rules has at most this many methods and paths, since the proxy indexes each."""
_MAX_WARNINGS = 5
_AWS_SECRET_KEY = "AWS_SECRET_ACCESS_KEY"
_AWS_REGION = ("AWS_REGION", "AWS_DEFAULT_REGION")
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",
    "AWS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
)


def plan_layers(
    rules: tuple[Rule, ...] | None, policy: AgentPolicy | None, config: Config
) -> tuple[EgressLayer, ...]:
    own = rules and expanded(rules, config.rule_sets)
    refuse_shadowed(own)
    return layers_over(own, policy, config)


def layers_over(
    own: tuple[Rule, ...] | None, policy: AgentPolicy | None, config: Config
) -> tuple[EgressLayer, ...]:
    """Puts the node's and the agent's layers over a request's rules, which have no `use` left."""
    outer = {"node": config.egress, "agent": (policy.spec.egress or ()) if policy else None}
    layers = [
        EgressLayer(name, expanded_once(rules, config.rule_sets))
        for name, rules in outer.items()
        if rules is not None
    ]
    return (*layers, *([] if policy and own is None else [EgressLayer("request", own or ())]))


def require_outer_layers_allow(
    pattern: HostPattern, policy: AgentPolicy | None, config: Config, network: NetworkFacts
) -> None:
    """A wildcard passes, since the layers may allow some of what it stands for."""
    host, port = split_port(pattern)
    if "*" not in host:
        rules = EgressPolicy(layers_over((Rule(allow=pattern),), policy, config), network)
        verdicts = [rules.judge_name(host, each) for each in ([port] if port else WEB_PORTS)]
        if not any(each.allowed for each in verdicts):
            raise RefusedError(f"it would still be denied: {verdicts[-1].reason}", field="host")


def refuse_shadowed(rules: tuple[Rule, ...] | None) -> None:
    """Refuses a new list of rules that is too large, or has a restriction with no effect.

    A list that names a rule set passes, since only what it stands for can be judged.
    """
    if rules and any(rule.governs for rule in rules) and not any(rule.use for rule in rules):
        if sum(rule.condition_count for rule in rules) > MAX_CONDITIONS:
            problem = f"has more than the limit of {MAX_CONDITIONS:,} methods and paths in all"
            raise InvalidInputError(problem, field="egress")
        rule_lists.refuse_shadowed(rules)


def rule_warnings(rules: tuple[Rule, ...] | None) -> list[str]:
    if not rules or not any(rule.deny for rule in rules):
        return []
    return [*itertools.islice(rule_lists.idle_denials(rules), _MAX_WARNINGS)]


def plan_listeners(spec: Spec, proxy_address: str) -> tuple[str, ...]:
    socket = f"unix:{inside.PROXY_SOCKET}"
    return (socket,) if spec.socket_only else (socket, proxy_address, CAPTURE)


def plan_credentials(spec: Spec, agent: str, config: Config) -> tuple[PlannedCredential, ...]:
    planned: list[PlannedCredential] = []
    for index, asked in enumerate(spec.credentials or ()):
        field = f"credentials[{index}]"
        secret = usable_secret(asked.secret, agent, config, f"{field}.secret")
        if asked.env in spec.env or any(asked.env == other.env for other in planned):
            problem = f"{quoted(asked.env)} is set twice; keep one"
            raise InvalidInputError(problem, field=f"{field}.env")
        planned.append(bound_credential(asked, secret))
    for index, each in enumerate(planned):
        names = {other.env for other in planned if other.secret == each.secret}
        if each.source == Source.SIGV4 and names <= {_AWS_SECRET_KEY, "AWS_SESSION_TOKEN"}:
            problem = (
                "the proxy knows a request by its key id; list AWS_ACCESS_KEY_ID for the secret"
            )
            raise InvalidInputError(problem, field=f"credentials[{index}].env")
    return tuple(planned)


def credential_variables(
    spec: Spec, credentials: tuple[PlannedCredential, ...], config: Config
) -> dict[str, str]:
    """Returns what AWS's SDKs need beside a key id, unless the spec gives it."""
    by_variable = {each.env: config.secrets[each.secret] for each in credentials}
    secret = by_variable.get("AWS_ACCESS_KEY_ID")
    if not (secret and secret.sigv4):
        return {}
    env = {} if _AWS_SECRET_KEY in by_variable else {_AWS_SECRET_KEY: "nodeagent-placeholder"}
    if not any(name in spec.env for name in _AWS_REGION):
        env |= dict.fromkeys(_AWS_REGION, str(secret.sigv4.region))
    return env


def bound_credential(asked: Credential | PlannedCredential, secret: Secret) -> PlannedCredential:
    binding = (secret.hosts, secret.headers, secret.query, secret.allow_plaintext, secret.mask)
    return PlannedCredential(asked.env, asked.secret, asked.prefix, *binding, secret.source.value)


def usable_secret(name: str, agent: str, config: Config, field: str) -> Secret:
    secret = config.secrets.get(name)
    # One answer for both, so that a caller cannot list the secrets that it may not use.
    if not secret or not secret.is_for(agent):
        problem = f"this node has no secret {quoted(name)} that this sandbox may use"
        raise RefusedError(problem, field=field)
    return secret


@LayerCache
def governed_hosts(rules: tuple[Rule, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(rule.pattern for rule in rules if rule.governs))


def inspected_hosts(
    layers: tuple[EgressLayer, ...], credentials: tuple[PlannedCredential, ...]
) -> tuple[str, ...]:
    by_rule = itertools.chain.from_iterable(map(governed_hosts, layers))
    return tuple(dict.fromkeys([*by_rule, *(host for each in credentials for host in each.hosts)]))


def network_variables(spec: Spec, proxy_address: str, *, has_own_roots: bool) -> dict[str, str]:
    env = dict.fromkeys(_BUNDLE_VARIABLES, inside.CA_BUNDLE)
    env["NODEAGENT_PROXY_SOCKET"] = inside.PROXY_SOCKET
    if has_own_roots:
        # Only then, since every JVM announces it. Debian's find the store without it.
        env["JAVA_TOOL_OPTIONS"] = f"-Djavax.net.ssl.trustStore={inside.JAVA_TRUST_STORE}"
    if not spec.socket_only:
        proxy, local = f"http://{proxy_address}", NO_PROXY
        # Tools differ in which case they read.
        for name, value in (("http_proxy", proxy), ("https_proxy", proxy), ("no_proxy", local)):
            env[name] = env[name.upper()] = value
    return env
