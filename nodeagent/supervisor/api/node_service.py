"""Implements NodeService. proto/nodeagent/v1/node.proto has each call's contract."""

import asyncio

from msgspec.structs import replace

from nodeagent.linux import aio
from nodeagent.model.wire import to_message
from nodeagent.supervisor.api import callers, subjects
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api.callers import Context, actor
from nodeagent.supervisor.api.permissions import (
    ANY_PERMISSION,
    GOVERN_OR_HALT,
    HALT,
    LAUNCH,
)
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.governance.cordoning import CordonController
from nodeagent.supervisor.governance.halting import HaltController
from nodeagent.supervisor.node.launches import Launches
from nodeagent.supervisor.node.status import NodeStatus
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.v1 import node_pb2 as pb
from nodeagent.v1.node_pb2_grpc import NodeServiceServicer


class NodeService(NodeServiceServicer, Service):
    """This service describes the node, and imposes and lifts a halt or a cordon."""

    descriptor = pb.DESCRIPTOR.services_by_name["NodeService"]

    def __init__(
        self,
        status: NodeStatus,
        halts: HaltController,
        cordon: CordonController,
        launches: Launches,
        storage: Storage,
    ) -> None:
        self._status = status
        self._halts = halts
        self._cordon = cordon
        self._launches = launches
        self._storage = storage

    @rpc(pb.DescribeRequest, needs=ANY_PERMISSION, subject=subjects.visible_of_agent)
    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        storage, agent = self._storage, read.name(request.agent, "agent", required=False)
        caller = callers.current.get()
        has_agent = bool(agent) and await storage.run(storage.layout.agent(agent).is_dir)
        has_request = False
        if request_id := read.request_id(request.request_id):
            caller.require(LAUNCH, agent=agent)
            has_request = await self._launches.knows_request(agent, request_id)
        node = self._status.describe()
        node = replace(node, teams=tuple(each for each in node.teams if caller.sees(each.name)))
        return to_message(
            pb.DescribeResponse, node=node, has_agent=has_agent, has_request=has_request
        )

    @rpc(pb.HaltRequest, needs=HALT, subject=subjects.node, is_urgent=True)
    async def Halt(self, request: pb.HaltRequest, context: Context) -> pb.HaltResponse:
        halting = self._halts.impose(read.reason(request.reason, required=True), actor())
        return pb.HaltResponse(stopped=await asyncio.shield(aio.spawn(halting)))

    @rpc(pb.LiftRequest, needs=HALT, subject=subjects.node, is_urgent=True)
    async def Lift(self, request: pb.LiftRequest, context: Context) -> pb.LiftResponse:
        lifting = self._halts.lift(read.reason(request.reason, required=True), actor())
        await asyncio.shield(aio.spawn(lifting))
        return pb.LiftResponse()

    @rpc(pb.CordonRequest, needs=GOVERN_OR_HALT, subject=subjects.node, is_urgent=True)
    async def Cordon(self, request: pb.CordonRequest, context: Context) -> pb.CordonResponse:
        await self._set_cordoned(True, request.reason)
        return pb.CordonResponse()

    @rpc(pb.UncordonRequest, needs=GOVERN_OR_HALT, subject=subjects.node, is_urgent=True)
    async def Uncordon(self, request: pb.UncordonRequest, context: Context) -> pb.UncordonResponse:
        await self._set_cordoned(False, request.reason)
        return pb.UncordonResponse()

    async def _set_cordoned(self, cordoned: bool, reason: str) -> None:
        reason = read.reason(reason, required=False)
        await asyncio.shield(aio.spawn(self._cordon.set_cordoned(cordoned, reason, actor())))
