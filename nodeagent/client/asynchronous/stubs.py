"""The typed gRPC stubs of a channel, and the types by which a caller picks one of their methods.

A method is picked with a function such as `lambda api: api.sandbox.Get`, because the channel is
known only once the call has been routed. From that function mypy infers the type of the request
and of the response.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar, cast

import grpc
from google.protobuf.message import Message

Request = TypeVar("Request", bound=Message)
Response = TypeVar("Response", bound=Message)

if TYPE_CHECKING:
    from nodeagent.v1 import (
        agent_pb2_grpc,
        audit_pb2_grpc,
        change_pb2_grpc,
        file_pb2,
        file_pb2_grpc,
        image_pb2_grpc,
        node_pb2_grpc,
        policy_pb2_grpc,
        process_pb2_grpc,
        sandbox_pb2_grpc,
        session_pb2_grpc,
        snapshot_pb2_grpc,
        usage_pb2_grpc,
    )

    Unary = Callable[["AsyncStubs"], grpc.aio.UnaryUnaryMultiCallable[Request, Response]]
    Streaming = Callable[["AsyncStubs"], grpc.aio.UnaryStreamMultiCallable[Request, Response]]
    TwoWay = Callable[["AsyncStubs"], grpc.aio.StreamStreamMultiCallable[Request, Response]]


class AsyncStubs:
    """This holds one channel's stubs. Each is imported when first used, to keep start-up short."""

    def __init__(
        self, channel: grpc.aio.Channel, while_open: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """gRPC crashes the process if a stub is made on a channel that has been closed."""
        self.channel = channel
        self._while_open = while_open

    def for_one_request(
        self, method: TwoWay[Request, Response]
    ) -> grpc.aio.UnaryStreamMultiCallable[Request, Response]:
        """Returns a two-way method in a form that takes a lone request.

        That is the same on the wire, and gRPC then starts no thread or task to send requests.
        """
        return cast(
            "grpc.aio.UnaryStreamMultiCallable[Request, Response]", method(self._one_request_stubs)
        )

    @property
    def write_small_file(
        self,
    ) -> grpc.aio.UnaryUnaryMultiCallable[file_pb2.WriteFileRequest, file_pb2.WriteFileResponse]:
        """This is `WriteFile` in such a form."""
        return cast("Any", self._one_request_stubs.file.WriteFile)  # type: ignore[no-any-return]

    @cached_property
    def _one_request_stubs(self) -> AsyncStubs:
        return AsyncStubs(
            cast("grpc.aio.Channel", _OneRequestChannel(self.channel)), self._while_open
        )

    @cached_property
    def agent(self) -> agent_pb2_grpc.AgentServiceAsyncStub:
        from nodeagent.v1.agent_pb2_grpc import AgentServiceStub

        with self._while_open():
            return AgentServiceStub(self.channel)

    @cached_property
    def audit(self) -> audit_pb2_grpc.AuditServiceAsyncStub:
        from nodeagent.v1.audit_pb2_grpc import AuditServiceStub

        with self._while_open():
            return AuditServiceStub(self.channel)

    @cached_property
    def change(self) -> change_pb2_grpc.ChangeServiceAsyncStub:
        from nodeagent.v1.change_pb2_grpc import ChangeServiceStub

        with self._while_open():
            return ChangeServiceStub(self.channel)

    @cached_property
    def file(self) -> file_pb2_grpc.FileServiceAsyncStub:
        from nodeagent.v1.file_pb2_grpc import FileServiceStub

        with self._while_open():
            return FileServiceStub(self.channel)

    @cached_property
    def image(self) -> image_pb2_grpc.ImageServiceAsyncStub:
        from nodeagent.v1.image_pb2_grpc import ImageServiceStub

        with self._while_open():
            return ImageServiceStub(self.channel)

    @cached_property
    def node(self) -> node_pb2_grpc.NodeServiceAsyncStub:
        from nodeagent.v1.node_pb2_grpc import NodeServiceStub

        with self._while_open():
            return NodeServiceStub(self.channel)

    @cached_property
    def policy(self) -> policy_pb2_grpc.PolicyServiceAsyncStub:
        from nodeagent.v1.policy_pb2_grpc import PolicyServiceStub

        with self._while_open():
            return PolicyServiceStub(self.channel)

    @cached_property
    def process(self) -> process_pb2_grpc.ProcessServiceAsyncStub:
        from nodeagent.v1.process_pb2_grpc import ProcessServiceStub

        with self._while_open():
            return ProcessServiceStub(self.channel)

    @cached_property
    def sandbox(self) -> sandbox_pb2_grpc.SandboxServiceAsyncStub:
        from nodeagent.v1.sandbox_pb2_grpc import SandboxServiceStub

        with self._while_open():
            return SandboxServiceStub(self.channel)

    @cached_property
    def session(self) -> session_pb2_grpc.SessionServiceAsyncStub:
        from nodeagent.v1.session_pb2_grpc import SessionServiceStub

        with self._while_open():
            return SessionServiceStub(self.channel)

    @cached_property
    def snapshot(self) -> snapshot_pb2_grpc.SnapshotServiceAsyncStub:
        from nodeagent.v1.snapshot_pb2_grpc import SnapshotServiceStub

        with self._while_open():
            return SnapshotServiceStub(self.channel)

    @cached_property
    def usage(self) -> usage_pb2_grpc.UsageServiceAsyncStub:
        from nodeagent.v1.usage_pb2_grpc import UsageServiceStub

        with self._while_open():
            return UsageServiceStub(self.channel)


class _OneRequestChannel:
    """This stands in for a channel, and makes each of a stub's methods take a lone request."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.unary_unary = self.stream_unary = channel.unary_unary
        self.unary_stream = self.stream_stream = channel.unary_stream
