"""Refuses a turn whose harness could not reach its model, and would retry for minutes."""

import asyncio
import contextlib
import socket
from ipaddress import ip_address

from nodeagent.ipc.proxy import NetworkFacts
from nodeagent.linux.interfaces import own_addresses
from nodeagent.model.errors import RefusedError
from nodeagent.model.hosts import IPAddress, join_port
from nodeagent.model.plan import Plan
from nodeagent.model.spec import BaseUrl
from nodeagent.policy.egress import EgressPolicy, Request
from nodeagent.policy.layers import is_large
from nodeagent.policy.rules import is_listed
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.sessions.harnesses.base import Adapter
from nodeagent.supervisor.sessions.harnesses.command import Command

_INSIDE = ("localhost", "127.0.0.1", "::1")
_LOOKUP_SECONDS = 2


async def require_reachable(
    adapter: Adapter, plan: Plan, network: NetworkFacts, field: str
) -> None:
    if not (url := adapter.endpoint()):
        return
    host, port, path = url.split_up()
    if host in _INSIDE and adapter.harness.command:  # Which may start a server of its own.
        return
    if host in _INSIDE:
        problem = f"{host} is the sandbox itself; for a server on the node, pin a name to it in "
        raise RefusedError(problem + "network.hosts", field=f"{field}.base_url")
    policy = await fair_share.run_if(is_large(plan.egress), EgressPolicy, plan.egress, network)
    if isinstance(adapter, Command):  # It may use any path, and the Unix socket.
        named = policy.judge_name(host, port)
    elif not plan.socket_only:
        named = policy.judge_request(host, port, Request(("POST",), path))
    else:
        raise RefusedError(
            "leaves this harness no way to its model; remove it", field="socket_only"
        )
    addresses = policy.known_addresses(host)
    if named.allowed and not addresses and not policy.is_resolved_upstream(host, port):
        addresses = await _look_up(host)
    own = own_addresses()
    verdicts = [policy.judge_address(named, address, own) for address in addresses] or [named]
    if not any(verdict.allowed for verdict in verdicts):
        problem = f"the model's endpoint would be refused: {verdicts[0].reason}"
        raise RefusedError(problem, field=f"{field}.base_url")
    if problem := _why_no_key(adapter, url, plan):
        raise RefusedError(problem, field=f"{field}.secret")


def _why_no_key(adapter: Adapter, url: BaseUrl, plan: Plan) -> str:
    login, (host, port, _) = adapter.login, url.split_up()
    if not (key := next((each for each in plan.credentials if each.env == login.env), None)):
        return ""
    if not is_listed(key.hosts, host, port, 443):
        return f"{key.secret} does not have {join_port(host, port)} among its hosts"
    if not (url.is_secure or key.allow_plaintext):
        return f"{key.secret} travels only over TLS; use an https base_url"
    if login.header and login.header not in key.headers:
        return f"{key.secret} does not have {login.header} among its headers"
    return ""


async def _look_up(host: str) -> list[IPAddress]:
    """A failure proves nothing, and is left for the proxy to report."""
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_LOOKUP_SECONDS):
            found = await asyncio.get_running_loop().getaddrinfo(host, 0, type=socket.SOCK_STREAM)
        return [ip_address(entry[4][0]) for entry in found]
    return []
