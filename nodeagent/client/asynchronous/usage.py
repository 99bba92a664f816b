"""Adds up the usage that every node has recorded, and counts each volume once."""

import contextlib
from collections import defaultdict
from datetime import datetime

from nodeagent.client import calls
from nodeagent.client.asynchronous import fan_out
from nodeagent.client.asynchronous.nodes import AsyncNodes
from nodeagent.client.asynchronous.reading import AsyncReading
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.client.placement import Route
from nodeagent.model.errors import UnsupportedError
from nodeagent.model.usage import AgentUsage, UsageReport, UsageTotal, added
from nodeagent.model.wire import from_message
from nodeagent.v1 import usage_pb2 as pb

_Row = tuple[str, bool, str]
"""This is a team, whether the row is of purged agents, and an agent."""


async def report(
    nodes: AsyncNodes, agent: str, team: str, since: datetime | None, until: datetime | None
) -> UsageReport:
    request = calls.request(pb.ReadUsageRequest, agent=agent, team=team, since=since, until=until)
    by_volume = defaultdict[_Row, dict[str, UsageTotal]](dict)

    async def flush(node: NodeEndpoint) -> None:
        wanted = pb.FlushUsageRequest(agent=request.agent, team=request.team)
        with contextlib.suppress(UnsupportedError):  # An older node records nothing.
            await nodes.channels.call(node, lambda api: api.usage.FlushUsage, wanted, nodes.timeout)

    async def read(volume: Route) -> None:
        responses = AsyncReading(nodes, volume).stream(
            lambda api: api.usage.ReadUsage, lambda: request
        )
        async with contextlib.aclosing(responses):
            async for response in responses:
                each = from_message(AgentUsage, response.usage)
                by_volume[each.team, each.purged, each.agent][response.volume] = each.total

    if not nodes.only:
        await nodes.on_each(flush)  # A silent node's volume may have another node.
    answers = await fan_out.read_each_volume(nodes, read)
    agents = tuple(
        AgentUsage(row[0], row[2], row[1], added(by_volume[row].values()))
        for row in sorted(by_volume)
    )
    total = added(each.total for each in agents)
    return answers.if_complete(UsageReport(since, until, total, agents))
