"""AgentService. proto/nodeagent/v1/agent.proto has each call's contract."""

import asyncio
from dataclasses import replace

from nodeagent.linux import aio
from nodeagent.model.config import Permission
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.governance import PolicyChange
from nodeagent.model.units import MI
from nodeagent.model.wire import to_message
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api.gate import Gate
from nodeagent.supervisor.api.permissions import REVIEWING
from nodeagent.supervisor.api.rpc import Context, Service, actor, may_see, rpc
from nodeagent.supervisor.governance.agents import Agents, Proposal
from nodeagent.supervisor.node.node import Node
from nodeagent.v1 import agent_pb2 as pb
from nodeagent.v1.agent_pb2_grpc import AgentServiceServicer


class AgentService(AgentServiceServicer, Service):
    def __init__(self, node: Node, gate: Gate, agents: Agents) -> None:
        super().__init__(node, gate)
        self._agents = agents

    @rpc
    async def SetAgent(self, request: pb.SetAgentRequest, context: Context) -> pb.SetAgentResponse:
        spec = await read.spec(request) if request.HasField("spec") else None
        disabled = request.disabled if request.HasField("disabled") else None
        if spec is None and disabled is None:
            raise InvalidInputError("is missing; give it, or `disabled`", field="spec")
        change = await self._change(replace(_proposal(request), spec=spec, disabled=disabled))
        return to_message(pb.SetAgentResponse, change=change)

    @rpc
    async def GetAgent(self, request: pb.GetAgentRequest, context: Context) -> pb.GetAgentResponse:
        policy = await self._agents.get(read.name(request, "agent"))
        return to_message(pb.GetAgentResponse, policy=policy)

    @rpc
    async def ListAgents(
        self, request: pb.ListAgentsRequest, context: Context
    ) -> pb.ListAgentsResponse:
        page, size = pb.ListAgentsResponse(), 0
        for policy in await self._agents.all():
            if policy.agent > request.page_token and may_see(policy.agent, REVIEWING):
                if size > MI:
                    page.next_page_token = page.policies[-1].agent
                    break
                page.policies.append(to_message(pb.GetAgentResponse, policy=policy).policy)
                size += page.policies[-1].ByteSize()
        return page

    @rpc
    async def DeleteAgent(
        self, request: pb.DeleteAgentRequest, context: Context
    ) -> pb.DeleteAgentResponse:
        change = await self._change(replace(_proposal(request), removes=True))
        return to_message(pb.DeleteAgentResponse, change=change)

    async def _change(self, proposal: Proposal) -> PolicyChange:
        return await asyncio.shield(aio.spawn(self._agents.change(proposal)))


def _proposal(request: pb.SetAgentRequest | pb.DeleteAgentRequest) -> Proposal:
    agent = read.name(request, "agent")
    return Proposal(
        agent,
        actor(),
        may_see(agent, (Permission.WEAKEN,)),
        read.reason(request, required=False),
        request.if_version if request.HasField("if_version") else None,
    )
