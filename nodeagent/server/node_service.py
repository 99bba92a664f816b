"""NodeService. proto/nodeagent/v1/node.proto has the contract."""

from nodeagent.model.wire import to_message
from nodeagent.sandbox.node import Node
from nodeagent.server.rpc import Context, rpc
from nodeagent.v1 import node_pb2 as pb
from nodeagent.v1.node_pb2_grpc import NodeServiceServicer


class NodeService(NodeServiceServicer):
    def __init__(self, node: Node) -> None:
        self._node = node

    @rpc
    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        return to_message(pb.DescribeResponse, node=self._node.describe())
