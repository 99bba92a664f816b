# Generated from ../asynchronous/fan_out.py by `./dev generate`. Edit that file.
"""The calls that go to every node or to every volume.

If some nodes do not answer, each raises `IncompleteError` with what the others said.
"""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, TypeVar

from nodeagent.client import calls, results, uploads
from nodeagent.client.blocking import transport
from nodeagent.client.blocking.nodes import Nodes
from nodeagent.client.discovery import Path
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.model.governance import AgentPolicy, Verification
from nodeagent.model.images import ImageInfo
from nodeagent.model.sessions import SessionInfo
from nodeagent.model.status import NodeInfo, SandboxInfo
from nodeagent.model.wire import from_message
from nodeagent.v1 import agent_pb2, audit_pb2, image_pb2, node_pb2, sandbox_pb2, session_pb2

if TYPE_CHECKING:
    from nodeagent.client.blocking.stubs import Unary

PageRequest = TypeVar(
    "PageRequest",
    bound=sandbox_pb2.ListRequest | session_pb2.ListSessionsRequest | agent_pb2.ListAgentsRequest,
)
Page = TypeVar(
    "Page",
    bound=sandbox_pb2.ListResponse
    | session_pb2.ListSessionsResponse
    | agent_pb2.ListAgentsResponse,
)


def sandboxes(nodes: Nodes, *, all: bool, with_usage: bool) -> list[SandboxInfo]:
    request = calls.request(sandbox_pb2.ListRequest, all=all, with_usage=with_usage)

    def listed(node: NodeEndpoint) -> list[SandboxInfo]:
        pages = _pages(nodes, node, lambda api: api.sandbox.List, request)
        return [from_message(SandboxInfo, each) for page in pages for each in page.sandboxes]

    answers = nodes.on_each(listed)
    found = (each for answer in answers.by_node.values() for each in answer)
    return answers.if_complete(sorted(found, key=lambda each: each.created))


def sessions(nodes: Nodes, agent: str) -> list[SessionInfo]:
    request = calls.request(session_pb2.ListSessionsRequest, agent=agent)

    def listed(node: NodeEndpoint) -> list[SessionInfo]:
        pages = _pages(nodes, node, lambda api: api.session.ListSessions, request)
        return [from_message(SessionInfo, each) for page in pages for each in page.sessions]

    answers = nodes.on_each_volume(listed)
    found = (each for answer in answers.by_node.values() for each in answer)
    return answers.if_complete(sorted(found, key=lambda each: (each.agent, each.session)))


def agents(nodes: Nodes) -> list[AgentPolicy]:
    request = agent_pb2.ListAgentsRequest()

    def listed(node: NodeEndpoint) -> list[AgentPolicy]:
        pages = _pages(nodes, node, lambda api: api.agent.ListAgents, request)
        return [results.policy_from(each) for page in pages for each in page.policies]

    answers = nodes.on_each_volume(listed)
    found = (each for answer in answers.by_node.values() for each in answer)
    return answers.if_complete(sorted(found, key=lambda each: each.agent))


def describe(nodes: Nodes) -> dict[str, NodeInfo]:
    answers = nodes.describe_each()
    described = answers.by_node.items()
    found = {str(node.address): from_message(NodeInfo, each.node) for node, each in described}
    return answers.if_complete(found)


def halt(nodes: Nodes, reason: str) -> int:
    request = calls.request(node_pb2.HaltRequest, reason=reason)
    answers = nodes.call_each(lambda api: api.node.Halt, request)
    return answers.if_complete(sum(each.stopped for each in answers.by_node.values()))


def lift(nodes: Nodes, reason: str) -> None:
    request = calls.request(node_pb2.LiftRequest, reason=reason)
    answers = nodes.call_each(lambda api: api.node.Lift, request)
    answers.if_complete(None)


def watch(nodes: Nodes) -> Generator[sandbox_pb2.WatchResponse]:
    answers = nodes.reachable()
    # The stream has no end at which to name the silent nodes, so it does not begin without them.
    answers.if_complete(None)
    request = sandbox_pb2.WatchRequest()
    return nodes.channels.stream([*answers.by_node], lambda api: api.sandbox.Watch, request)


def audit(nodes: Nodes, request: audit_pb2.ReadAuditRequest) -> Generator[dict[str, Any]]:
    answers = nodes.one_for_each_volume()
    if request.follow:  # As in `watch`, there would be no end at which to name the silent nodes.
        answers.if_complete(None)
    responses = nodes.channels.stream([*answers.by_node], lambda api: api.audit.ReadAudit, request)
    with contextlib.closing(responses):
        for response in responses:
            for row in response.rows:
                yield json.loads(row)
    answers.if_complete(None)


def verify_audit(nodes: Nodes) -> Verification:
    request = audit_pb2.VerifyAuditRequest()

    def verified(node: NodeEndpoint) -> audit_pb2.Verification:
        response = nodes.channels.call(node, lambda api: api.audit.VerifyAudit, request)
        return response.verification

    answers = nodes.on_each_volume(verified)
    parts = answers.by_node.values()
    together = Verification(
        rows=sum(each.rows for each in parts),
        chains=sum(each.chains for each in parts),
        problems=tuple(problem for each in parts for problem in each.problems),
        digest=" ".join(each.digest for each in parts),
    )
    return answers.if_complete(together)


def import_image(
    nodes: Nodes, archive: Path, name: str, on_progress: uploads.OnProgress
) -> ImageInfo:
    start = transport.run_blocking(uploads.start_of_import, archive, name)

    def imported(node: NodeEndpoint) -> ImageInfo:
        return transport.run_blocking(
            uploads.send_image, nodes.upload_channels, node, start, archive, on_progress
        )

    answers = nodes.on_each_volume(imported)
    return answers.if_complete([*answers.by_node.values()])[0]


def images(nodes: Nodes) -> list[ImageInfo]:
    request = image_pb2.ListImagesRequest()

    def listed(node: NodeEndpoint) -> list[ImageInfo]:
        response = nodes.channels.call(node, lambda api: api.image.ListImages, request)
        return [from_message(ImageInfo, each) for each in response.images]

    answers = nodes.on_each_volume(listed)
    found = {(each.name, each.digest): each for part in answers.by_node.values() for each in part}
    return answers.if_complete([found[key] for key in sorted(found)])


def delete_image(nodes: Nodes, name: str) -> None:
    request = calls.request(image_pb2.DeleteImageRequest, name=name)

    def delete(node: NodeEndpoint) -> None:
        nodes.channels.call(node, lambda api: api.image.DeleteImage, request)

    answers = nodes.on_each_volume(delete)
    answers.if_complete(None)


def _pages(
    nodes: Nodes, node: NodeEndpoint, method: Unary[PageRequest, Page], first: PageRequest
) -> list[Page]:
    request, pages = copy.copy(first), []
    while True:
        page = nodes.channels.call(node, method, request, nodes.timeout)
        pages.append(page)
        if not page.next_page_token:
            return pages
        request.page_token = page.next_page_token
