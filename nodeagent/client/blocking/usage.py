# Generated from ../asynchronous/usage.py by `./dev generate`. Edit that file.
"""Adds up the usage that every node has recorded, and counts each volume once."""

import contextlib
from collections import defaultdict
from datetime import datetime

from nodeagent.client import calls
from nodeagent.client.blocking import fan_out
from nodeagent.client.blocking.nodes import Nodes
from nodeagent.client.blocking.reading import Reading
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.client.placement import Route
from nodeagent.model.errors import UnsupportedError
from nodeagent.model.usage import AgentUsage, UsageReport, UsageTotal, added
from nodeagent.model.wire import from_message
from nodeagent.v1 import usage_pb2 as pb

_Row = tuple[str, bool, str]
"""This is a team, whether the row is of purged agents, and an agent."""


def report(
    nodes: Nodes, agent: str, team: str, since: datetime | None, until: datetime | None
) -> UsageReport:
    request = calls.request(pb.ReadUsageRequest, agent=agent, team=team, since=since, until=until)
    by_volume = defaultdict[_Row, dict[str, UsageTotal]](dict)

    def flush(node: NodeEndpoint) -> None:
        wanted = pb.FlushUsageRequest(agent=request.agent, team=request.team)
        with contextlib.suppress(UnsupportedError):  # An older node records nothing.
            nodes.channels.call(node, lambda api: api.usage.FlushUsage, wanted, nodes.timeout)

    def read(volume: Route) -> None:
        responses = Reading(nodes, volume).stream(lambda api: api.usage.ReadUsage, lambda: request)
        with contextlib.closing(responses):
            for response in responses:
                each = from_message(AgentUsage, response.usage)
                by_volume[each.team, each.purged, each.agent][response.volume] = each.total

    if not nodes.only:
        nodes.on_each(flush)  # A silent node's volume may have another node.
    answers = fan_out.read_each_volume(nodes, read)
    agents = tuple(
        AgentUsage(row[0], row[2], row[1], added(by_volume[row].values()))
        for row in sorted(by_volume)
    )
    total = added(each.total for each in agents)
    return answers.if_complete(UsageReport(since, until, total, agents))
