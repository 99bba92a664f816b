"""Implements AgentService. proto/nodeagent/v1/agent.proto has each call's contract."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from nodeagent.linux import aio
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.governance import AgentData, AgentPolicy, PolicyChange
from nodeagent.model.units import MI
from nodeagent.model.wire import to_message
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.agent_data.export import Exporter
from nodeagent.supervisor.agent_data.listing import AgentListing
from nodeagent.supervisor.agent_data.purge import Purger
from nodeagent.supervisor.api import callers, subjects
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api.callers import Context, actor
from nodeagent.supervisor.api.permissions import (
    GOVERN,
    READ_OR_GOVERN,
    READ_OR_LAUNCH,
    WEAKEN,
)
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.audit.changes import is_large
from nodeagent.supervisor.audit.team_quotas import TO_START
from nodeagent.supervisor.governance.agents import AgentPolicies, Proposal
from nodeagent.supervisor.volume_steps import results_of, to_the_end
from nodeagent.v1 import agent_pb2 as pb
from nodeagent.v1.agent_pb2_grpc import AgentServiceServicer

_PAGE_SIZE = 500


class AgentService(AgentServiceServicer, Service):
    """This service keeps agents' policies, and lists, exports and purges their data."""

    descriptor = pb.DESCRIPTOR.services_by_name["AgentService"]

    def __init__(
        self, agents: AgentPolicies, data: AgentListing, exporter: Exporter, purger: Purger
    ) -> None:
        self._data = data
        self._exporter = exporter
        self._purger = purger
        self._agents = agents
        self._listing = defaultdict[str, asyncio.Lock](asyncio.Lock)
        """An account makes one page at a time, since each holds memory and all share a thread."""

    @rpc(
        pb.SetAgentRequest,
        needs=GOVERN,
        subject=subjects.agent,
        audits_any_refusal=True,
        audit_quotas=TO_START,
    )
    async def SetAgent(self, request: pb.SetAgentRequest, context: Context) -> pb.SetAgentResponse:
        spec = await read.spec(request.spec) if request.HasField("spec") else None
        disabled = request.disabled if request.HasField("disabled") else None
        if spec is None and disabled is None:
            raise InvalidInputError("is missing; give it, or `disabled`", field="spec")
        change = await self._change(replace(_proposal(request), spec=spec, disabled=disabled))
        return to_message(pb.SetAgentResponse, change=change)

    @rpc(pb.GetAgentRequest, needs=READ_OR_GOVERN, subject=subjects.agent)
    async def GetAgent(self, request: pb.GetAgentRequest, context: Context) -> pb.GetAgentResponse:
        policy = await self._agents.get(read.name(request.agent, "agent"))
        return await fair_share.run_if(is_large(policy.spec), _response_with, policy)

    @rpc(pb.ListAgentsRequest, needs=READ_OR_GOVERN, subject=subjects.visible)
    async def ListAgents(
        self, request: pb.ListAgentsRequest, context: Context
    ) -> pb.ListAgentsResponse:
        caller, last_seen = callers.current.get(), request.page_token

        def is_wanted(agent: str) -> bool:
            return agent > last_seen and caller.may(READ_OR_GOVERN, agent=agent)

        async with self._listing[fair_share.current_account()]:
            (page,) = await to_the_end(_page_of(self._agents.listed(is_wanted)))
        return page

    @rpc(
        pb.DeleteAgentRequest,
        needs=GOVERN,
        subject=subjects.agent,
        audits_any_refusal=True,
        audit_quotas=TO_START,
    )
    async def DeleteAgent(
        self, request: pb.DeleteAgentRequest, context: Context
    ) -> pb.DeleteAgentResponse:
        change = await self._change(replace(_proposal(request), removes=True))
        return to_message(pb.DeleteAgentResponse, change=change)

    @rpc(pb.ListAgentDataRequest, needs=READ_OR_GOVERN, subject=subjects.visible)
    async def ListAgentData(
        self, request: pb.ListAgentDataRequest, context: Context
    ) -> pb.ListAgentDataResponse:
        caller, page, token = callers.current.get(), list[AgentData](), ""

        def is_wanted(agent: str) -> bool:
            return agent > request.page_token and caller.may(READ_OR_GOVERN, agent=agent)

        async with contextlib.aclosing(results_of(self._data.described(is_wanted))) as found:
            async for data in found:
                if len(page) == _PAGE_SIZE:
                    token = page[-1].agent
                    break
                page.append(data)
        kind = pb.ListAgentDataResponse
        return await fair_share.run(to_message, kind, agents=page, next_page_token=token)

    @rpc(pb.ExportAgentRequest, needs=GOVERN, subject=subjects.agent, audit_quotas=TO_START)
    async def ExportAgent(self, request: pb.ExportAgentRequest, context: Context) -> None:
        agent = read.name(request.agent, "agent")
        callers.current.get().require(READ_OR_LAUNCH, agent=agent)  # Govern shows no files.
        async with contextlib.aclosing(self._exporter.export(agent, actor())) as pieces:
            async for piece in pieces:
                await context.write(pb.ExportAgentResponse(data=piece))

    @rpc(pb.PurgeAgentRequest, needs=GOVERN, subject=subjects.agent, audits_any_refusal=True)
    async def PurgeAgent(
        self, request: pb.PurgeAgentRequest, context: Context
    ) -> pb.PurgeAgentResponse:
        agent, reason = (
            read.name(request.agent, "agent"),
            read.reason(request.reason, required=True),
        )
        may_weaken = callers.current.get().may(WEAKEN, agent=agent)
        purging = self._purger.purge(agent, actor(), reason, may_weaken=may_weaken)
        return to_message(pb.PurgeAgentResponse, data=await aio.seen_through(purging))

    async def _change(self, proposal: Proposal) -> PolicyChange:
        """Makes the change in its own task, so that a caller who leaves cannot cut it short."""
        return await aio.seen_through(self._agents.change(proposal))


def _response_with(policy: AgentPolicy) -> pb.GetAgentResponse:
    return to_message(pb.GetAgentResponse, policy=policy)


def _page_of(policies: Iterator[AgentPolicy | None]) -> Iterator[pb.ListAgentsResponse | None]:
    """Yields None after each policy, and then the page. It reads no further than the page goes."""
    page, size = pb.ListAgentsResponse(), 0
    for policy in policies:
        if policy and size > MI:
            page.next_page_token = page.policies[-1].agent
            break
        if policy:
            page.policies.append(_response_with(policy).policy)
            size += page.policies[-1].ByteSize()
        yield None
    yield page


def _proposal(request: pb.SetAgentRequest | pb.DeleteAgentRequest) -> Proposal:
    agent = read.name(request.agent, "agent")
    return Proposal(
        agent,
        actor(),
        callers.current.get().may(WEAKEN, agent=agent),
        read.reason(request.reason, required=False),
        request.if_version if request.HasField("if_version") else None,
    )
