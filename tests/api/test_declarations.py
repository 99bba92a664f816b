"""A service whose RPCs are not all declared cannot be served."""

import asyncio

import grpc
import pytest

from nodeagent.supervisor.api import subjects
from nodeagent.supervisor.api.permissions import READ
from nodeagent.supervisor.api.rpc import Service, add_service, rpc
from nodeagent.v1 import node_pb2, policy_pb2, policy_pb2_grpc


async def check(service, request, context):
    return policy_pb2.CheckResponse()


def serve(**methods):
    async def add():
        body = {"descriptor": policy_pb2.DESCRIPTOR.services_by_name["PolicyService"], **methods}
        kind = type("Trial", (policy_pb2_grpc.PolicyServiceServicer, Service), body)
        add_service(grpc.aio.server(), kind(), authorizer=None, limits={})

    asyncio.run(add())


def test_an_rpc_that_is_undeclared_absent_or_declared_with_another_request_is_not_served():
    serve(Check=rpc(policy_pb2.CheckRequest, needs=READ, subject=subjects.session)(check))
    for methods in ({"Check": check}, {}):
        with pytest.raises(TypeError, match=r"PolicyService\.Check declares no permission"):
            serve(**methods)
    with pytest.raises(TypeError, match="must declare CheckRequest"):
        serve(Check=rpc(node_pb2.HaltRequest, needs=READ, subject=subjects.node)(check))
