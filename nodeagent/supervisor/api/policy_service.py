"""Implements PolicyService. proto/nodeagent/v1/policy.proto has each call's contract."""

import re
from ipaddress import ip_address

from nodeagent.linux.interfaces import own_addresses
from nodeagent.model.decode import decode
from nodeagent.model.errors import InvalidInputError, quoted
from nodeagent.model.hosts import Address, IPAddress, as_address, split_port
from nodeagent.model.plan import Plan
from nodeagent.model.spec import Method
from nodeagent.model.wire import to_message
from nodeagent.policy.egress import EgressPolicy, Request
from nodeagent.policy.own_address import destination_host
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api import subjects
from nodeagent.supervisor.api.callers import Context
from nodeagent.supervisor.api.permissions import (
    READ_LAUNCH_OR_GOVERN,
)
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.node.launch_planner import LaunchPlanner
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.v1 import policy_pb2 as pb
from nodeagent.v1.policy_pb2_grpc import PolicyServiceServicer

_URL = re.compile(r"(?:([a-zA-Z][a-zA-Z0-9+.-]*)://)?(?:[^/?#]*@)?([^/?#]*)([^?#]*).*", re.DOTALL)
_PORT_OF = {"http": 80, "ws": 80, "https": 443, "wss": 443}


class PolicyService(PolicyServiceServicer, Service):
    """This service gives the proxy's verdict on a URL, without sending anything."""

    descriptor = pb.DESCRIPTOR.services_by_name["PolicyService"]

    def __init__(self, planner: LaunchPlanner, settings: LiveSettings) -> None:
        self._planner = planner
        self._settings = settings

    @rpc(pb.CheckRequest, needs=READ_LAUNCH_OR_GOVERN, subject=subjects.session)
    async def Check(self, request: pb.CheckRequest, context: Context) -> pb.CheckResponse:
        plan = await self._planner.plan(await read.workload(request, command=()))
        return await fair_share.run(self._judge, request, plan)

    def _judge(self, request: pb.CheckRequest, plan: Plan) -> pb.CheckResponse:
        host, port, asked = _parse_url(request.url, request.method or "GET")
        given = decode(tuple[Address, ...], list(request.resolves_to), field="resolves_to")
        if given and as_address(host):
            raise InvalidInputError(f"{host} is already an address", field="resolves_to")
        policy = EgressPolicy(plan.egress, self._settings.network)
        named = policy.judge_request(host, port, asked) if asked else policy.judge_name(host, port)
        own = own_addresses()
        addresses: list[IPAddress | None] = [*map(ip_address, given)] or [
            *policy.known_addresses(host)
        ]
        verdicts = [policy.judge_address(named, address, own) for address in addresses or [None]]
        return to_message(pb.CheckResponse, verdicts=verdicts)


def _parse_url(url: str, method: str) -> tuple[str, int, Request | None]:
    """Returns the host, the port and the request, which is None for a URL with no HTTP in it."""
    parts = _URL.fullmatch(url.strip())
    assert parts  # Every part is optional.
    scheme, path = (parts[1] or "").lower(), parts[3]
    method = decode(Method, method, field="method")
    is_request = scheme in _PORT_OF or (not scheme and (path or method != "GET"))
    request = Request((method,), path or "/", websocket=scheme in ("ws", "wss"))
    try:
        host, port = split_port(parts[2])
        if not (port := port or _PORT_OF.get(scheme or "https")):
            raise ValueError(f"{quoted(url)} needs a port")
        return destination_host(host), port, request if is_request else None
    except ValueError as error:
        raise InvalidInputError(str(error), field="url") from None
