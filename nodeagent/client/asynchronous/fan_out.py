"""The calls that go to every node or to every volume.

If some nodes do not answer, each raises `IncompleteError` with what the others said.
"""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any, TypeVar

from nodeagent.client import calls, results, uploads
from nodeagent.client.asynchronous import transport
from nodeagent.client.asynchronous.nodes import AsyncNodes
from nodeagent.client.discovery import Path
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.model.governance import AgentPolicy, Verification
from nodeagent.model.images import ImageInfo
from nodeagent.model.sessions import SessionInfo
from nodeagent.model.status import NodeInfo, SandboxInfo
from nodeagent.model.wire import from_message
from nodeagent.v1 import agent_pb2, audit_pb2, image_pb2, node_pb2, sandbox_pb2, session_pb2

if TYPE_CHECKING:
    from nodeagent.client.asynchronous.stubs import Unary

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


async def sandboxes(nodes: AsyncNodes, *, all: bool, with_usage: bool) -> list[SandboxInfo]:
    request = calls.request(sandbox_pb2.ListRequest, all=all, with_usage=with_usage)

    async def listed(node: NodeEndpoint) -> list[SandboxInfo]:
        pages = await _pages(nodes, node, lambda api: api.sandbox.List, request)
        return [from_message(SandboxInfo, each) for page in pages for each in page.sandboxes]

    answers = await nodes.on_each(listed)
    found = (each for answer in answers.by_node.values() for each in answer)
    return answers.if_complete(sorted(found, key=lambda each: each.created))


async def sessions(nodes: AsyncNodes, agent: str) -> list[SessionInfo]:
    request = calls.request(session_pb2.ListSessionsRequest, agent=agent)

    async def listed(node: NodeEndpoint) -> list[SessionInfo]:
        pages = await _pages(nodes, node, lambda api: api.session.ListSessions, request)
        return [from_message(SessionInfo, each) for page in pages for each in page.sessions]

    answers = await nodes.on_each_volume(listed)
    found = (each for answer in answers.by_node.values() for each in answer)
    return answers.if_complete(sorted(found, key=lambda each: (each.agent, each.session)))


async def agents(nodes: AsyncNodes) -> list[AgentPolicy]:
    request = agent_pb2.ListAgentsRequest()

    async def listed(node: NodeEndpoint) -> list[AgentPolicy]:
        pages = await _pages(nodes, node, lambda api: api.agent.ListAgents, request)
        return [results.policy_from(each) for page in pages for each in page.policies]

    answers = await nodes.on_each_volume(listed)
    found = (each for answer in answers.by_node.values() for each in answer)
    return answers.if_complete(sorted(found, key=lambda each: each.agent))


async def describe(nodes: AsyncNodes) -> dict[str, NodeInfo]:
    answers = await nodes.describe_each()
    described = answers.by_node.items()
    found = {str(node.address): from_message(NodeInfo, each.node) for node, each in described}
    return answers.if_complete(found)


async def halt(nodes: AsyncNodes, reason: str) -> int:
    request = calls.request(node_pb2.HaltRequest, reason=reason)
    answers = await nodes.call_each(lambda api: api.node.Halt, request)
    return answers.if_complete(sum(each.stopped for each in answers.by_node.values()))


async def lift(nodes: AsyncNodes, reason: str) -> None:
    request = calls.request(node_pb2.LiftRequest, reason=reason)
    answers = await nodes.call_each(lambda api: api.node.Lift, request)
    answers.if_complete(None)


async def watch(nodes: AsyncNodes) -> AsyncGenerator[sandbox_pb2.WatchResponse]:
    answers = await nodes.reachable()
    # The stream has no end at which to name the silent nodes, so it does not begin without them.
    answers.if_complete(None)
    request = sandbox_pb2.WatchRequest()
    return nodes.channels.stream([*answers.by_node], lambda api: api.sandbox.Watch, request)


async def audit(
    nodes: AsyncNodes, request: audit_pb2.ReadAuditRequest
) -> AsyncGenerator[dict[str, Any]]:
    answers = await nodes.one_for_each_volume()
    if request.follow:  # As in `watch`, there would be no end at which to name the silent nodes.
        answers.if_complete(None)
    responses = nodes.channels.stream([*answers.by_node], lambda api: api.audit.ReadAudit, request)
    async with contextlib.aclosing(responses):
        async for response in responses:
            for row in response.rows:
                yield json.loads(row)
    answers.if_complete(None)


async def verify_audit(nodes: AsyncNodes) -> Verification:
    request = audit_pb2.VerifyAuditRequest()

    async def verified(node: NodeEndpoint) -> audit_pb2.Verification:
        response = await nodes.channels.call(node, lambda api: api.audit.VerifyAudit, request)
        return response.verification

    answers = await nodes.on_each_volume(verified)
    parts = answers.by_node.values()
    together = Verification(
        rows=sum(each.rows for each in parts),
        chains=sum(each.chains for each in parts),
        problems=tuple(problem for each in parts for problem in each.problems),
        digest=" ".join(each.digest for each in parts),
    )
    return answers.if_complete(together)


async def import_image(
    nodes: AsyncNodes, archive: Path, name: str, on_progress: uploads.OnProgress
) -> ImageInfo:
    start = await transport.run_blocking(uploads.start_of_import, archive, name)

    async def imported(node: NodeEndpoint) -> ImageInfo:
        return await transport.run_blocking(
            uploads.send_image, nodes.upload_channels, node, start, archive, on_progress
        )

    answers = await nodes.on_each_volume(imported)
    return answers.if_complete([*answers.by_node.values()])[0]


async def images(nodes: AsyncNodes) -> list[ImageInfo]:
    request = image_pb2.ListImagesRequest()

    async def listed(node: NodeEndpoint) -> list[ImageInfo]:
        response = await nodes.channels.call(node, lambda api: api.image.ListImages, request)
        return [from_message(ImageInfo, each) for each in response.images]

    answers = await nodes.on_each_volume(listed)
    found = {(each.name, each.digest): each for part in answers.by_node.values() for each in part}
    return answers.if_complete([found[key] for key in sorted(found)])


async def delete_image(nodes: AsyncNodes, name: str) -> None:
    request = calls.request(image_pb2.DeleteImageRequest, name=name)

    async def delete(node: NodeEndpoint) -> None:
        await nodes.channels.call(node, lambda api: api.image.DeleteImage, request)

    answers = await nodes.on_each_volume(delete)
    answers.if_complete(None)


async def _pages(
    nodes: AsyncNodes, node: NodeEndpoint, method: Unary[PageRequest, Page], first: PageRequest
) -> list[Page]:
    request, pages = copy.copy(first), []
    while True:
        page = await nodes.channels.call(node, method, request, nodes.timeout)
        pages.append(page)
        if not page.next_page_token:
            return pages
        request.page_token = page.next_page_token
