# Generated from ../asynchronous/fan_out.py by `./dev generate`. Edit that file.
"""The calls that go to every node or to every volume.

If some nodes do not answer, each raises `IncompleteError` with what the others said.
"""

from __future__ import annotations

import contextlib
import copy
import json
from collections.abc import Generator
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypeVar

from nodeagent.client import calls, outcomes, placement, results, uploads
from nodeagent.client.blocking import transport
from nodeagent.client.blocking.connection import Connection
from nodeagent.client.blocking.nodes import Nodes
from nodeagent.client.blocking.reading import Reading
from nodeagent.client.blocking.stubs import Request, Response
from nodeagent.client.cancellation import Cancellation
from nodeagent.client.discovery import Path
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.client.placement import Answers, Route, ToAgent, ToNode
from nodeagent.model.errors import InvalidInputError, NodeagentError, UnavailableError
from nodeagent.model.governance import AgentData, AgentPolicy, Verification
from nodeagent.model.images import ImageInfo, ImportProgress
from nodeagent.model.sessions import SessionInfo
from nodeagent.model.snapshots import SnapshotInfo
from nodeagent.model.status import NodeInfo, SandboxInfo
from nodeagent.model.wire import from_message
from nodeagent.v1 import (
    agent_pb2,
    audit_pb2,
    image_pb2,
    node_pb2,
    sandbox_pb2,
    session_pb2,
    snapshot_pb2,
)

if TYPE_CHECKING:
    from nodeagent.client.blocking.stubs import Unary

T = TypeVar("T")
PageRequest = TypeVar(
    "PageRequest",
    bound=sandbox_pb2.ListRequest
    | session_pb2.ListSessionsRequest
    | agent_pb2.ListAgentsRequest
    | agent_pb2.ListAgentDataRequest
    | snapshot_pb2.ListSnapshotsRequest
    | image_pb2.ListImagesRequest,
)
Page = TypeVar(
    "Page",
    bound=sandbox_pb2.ListResponse
    | session_pb2.ListSessionsResponse
    | agent_pb2.ListAgentsResponse
    | agent_pb2.ListAgentDataResponse
    | snapshot_pb2.ListSnapshotsResponse
    | image_pb2.ListImagesResponse,
)

_NEVER = datetime.max.replace(tzinfo=UTC)


def sandboxes(nodes: Nodes, request: sandbox_pb2.ListRequest) -> list[SandboxInfo]:
    def listed(node: NodeEndpoint) -> list[SandboxInfo]:
        pages = _pages(nodes, ToNode(node), lambda api: api.sandbox.List, request)
        if any(page.lacks_hibernated for page in pages):
            stalled[node.address] = "its volume has stalled, so hibernated sandboxes are missing"
        return [from_message(SandboxInfo, each) for page in pages for each in page.sandboxes]

    stalled: dict[str, str] = {}
    answers = nodes.on_each(listed)
    answers.silent |= stalled
    found = [each for answer in answers.by_node.values() for each in answer]
    # Every node of a volume tells of its hibernated sandboxes, and one may have an earlier result.
    movable = sorted(
        (each for each in found if each.hibernate), key=lambda each: each.ended or _NEVER
    )
    found = [*(each for each in found if not each.hibernate), *{e.id: e for e in movable}.values()]
    return answers.if_complete(sorted(found, key=lambda each: each.created))


def sessions(nodes: Nodes, agent: str) -> list[SessionInfo]:
    request = calls.request(session_pb2.ListSessionsRequest, agent=agent)

    def listed(volume: Route) -> list[SessionInfo]:
        pages = _pages(nodes, volume, lambda api: api.session.ListSessions, request)
        return [from_message(SessionInfo, each) for page in pages for each in page.sessions]

    answers = read_each_volume(nodes, listed)
    found = (each for answer in answers.by_node.values() for each in answer)
    return answers.if_complete(sorted(found, key=lambda each: (each.agent, each.session)))


def agents(nodes: Nodes) -> list[AgentPolicy]:
    request = agent_pb2.ListAgentsRequest()

    def listed(volume: Route) -> list[AgentPolicy]:
        pages = _pages(nodes, volume, lambda api: api.agent.ListAgents, request)
        return [results.policy_from(each) for page in pages for each in page.policies]

    answers = read_each_volume(nodes, listed)
    found = (each for answer in answers.by_node.values() for each in answer)
    return answers.if_complete(sorted(found, key=lambda each: each.agent))


def agent_data(nodes: Nodes) -> list[AgentData]:
    request = agent_pb2.ListAgentDataRequest()

    def listed(volume: Route) -> list[AgentData]:
        pages = _pages(nodes, volume, lambda api: api.agent.ListAgentData, request)
        return [from_message(AgentData, each) for page in pages for each in page.agents]

    answers = read_each_volume(nodes, listed)
    found = (each for answer in answers.by_node.values() for each in answer)
    return answers.if_complete(sorted(found, key=lambda each: each.agent))


def snapshots(nodes: Nodes, agent: str) -> list[SnapshotInfo]:
    request = calls.request(snapshot_pb2.ListSnapshotsRequest, agent=agent)

    def listed(volume: Route) -> list[SnapshotInfo]:
        pages = _pages(nodes, volume, lambda api: api.snapshot.ListSnapshots, request)
        return [from_message(SnapshotInfo, each) for page in pages for each in page.snapshots]

    answers = read_each_volume(nodes, listed)
    found = (each for answer in answers.by_node.values() for each in answer)
    return answers.if_complete(sorted(found, key=lambda each: (each.team, each.agent, each.name)))


def delete_snapshot(nodes: Nodes, request: snapshot_pb2.DeleteSnapshotRequest) -> None:
    def delete(node: NodeEndpoint) -> None:
        nodes.channels.call(node, lambda api: api.snapshot.DeleteSnapshot, request)

    outcomes.require_removed(_change_each_volume(nodes, delete))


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


def change_nodes(
    nodes: Nodes, method: Unary[Request, Response], request: Request, name: str, all: bool
) -> dict[str, NodeInfo]:
    """Makes a call to one node or to all, and describes each as it then is."""
    if name and all:
        raise InvalidInputError("name one node or ask for all, but not both")

    def change(node: NodeEndpoint) -> NodeInfo:
        nodes.channels.call(node, method, request, nodes.timeout)
        described = nodes.channels.call(
            node, lambda api: api.node.Describe, node_pb2.DescribeRequest(), nodes.timeout
        )
        return from_message(NodeInfo, described.node)

    if all:
        answers = nodes.on_each(change)
        return answers.if_complete({str(n.address): each for n, each in answers.by_node.items()})
    survey = nodes.describe_each() if nodes.only else nodes.survey(ToAgent())
    if survey.has_stragglers and not placement.nodes_called(name, survey):
        survey = nodes.describe_each()
    node = placement.chosen(name, survey)
    return {str(node.address): change(node)}


def watch(nodes: Nodes, request: sandbox_pb2.WatchRequest) -> Generator[sandbox_pb2.WatchResponse]:
    # The stream has no end at which to name the silent nodes, so it does not begin without them.
    answers = Answers({nodes.only: None}) if nodes.only else nodes.describe_each()
    answers.if_complete(None)
    return nodes.channels.stream([*answers.by_node], lambda api: api.sandbox.Watch, request)


def audit(connection: Connection, request: audit_pb2.ReadAuditRequest) -> Generator[dict[str, Any]]:
    volumes = (connection.nodes()).volumes()
    if request.follow:  # As in `watch`, there would be no end at which to name the silent nodes.
        volumes.if_complete(None)
    with contextlib.ExitStack() as readings:
        streams = []
        for volume in volumes.by_node.values():
            reading = connection.reading(volume, follows=request.follow)
            readings.callback(reading.close)
            streams.append(_rows_once_each(reading, request))
        merged = streams[0] if len(streams) == 1 else transport.merge(streams)
        with contextlib.closing(merged):
            for rows in merged:
                yield from rows
    volumes.if_complete(None)


def _rows_once_each(
    reading: Reading, request: audit_pb2.ReadAuditRequest
) -> Generator[list[dict[str, Any]]]:
    """Yields one volume's rows in batches.

    A repeated call reads from the start again, since a row's time does not tell when it reached the
    volume. Within a chain the rows come in order, so each chain's last number tells which are new.
    """
    reached: dict[str, int] = {}
    before: dict[str, int] = {}

    def request_now() -> audit_pb2.ReadAuditRequest:
        before.update(reached)
        return request

    def is_new(row: dict[str, Any]) -> bool:
        chain, number = row.get("chain"), row.get("seq")
        if not (isinstance(chain, str) and isinstance(number, int)):
            return True  # It is for `verify_audit` to report a damaged row, and not to be hidden.
        reached[chain] = max(number, reached.get(chain, number))
        return chain not in before or number > before[chain]

    responses = reading.stream(lambda api: api.audit.ReadAudit, request_now)
    with contextlib.closing(responses):
        for response in responses:
            yield [*filter(is_new, map(json.loads, response.rows))]


def verify_audit(nodes: Nodes) -> Verification:
    request = audit_pb2.VerifyAuditRequest()

    def verified(volume: Route) -> audit_pb2.Verification:
        reading = Reading(nodes, volume)
        return (reading.call(lambda api: api.audit.VerifyAudit, request)).verification

    answers = read_each_volume(nodes, verified)
    parts = answers.by_node.values()
    together = Verification(
        rows=sum(each.rows for each in parts),
        chains=sum(each.chains for each in parts),
        problems=tuple(problem for each in parts for problem in each.problems),
        digest=" ".join(each.digest for each in parts),
    )
    return answers.if_complete(together)


def import_image(
    nodes: Nodes, archive: Path, name: str, team: str, on_progress: uploads.OnProgress
) -> dict[str, ImageInfo | NodeagentError]:
    start = transport.run_blocking(uploads.start_of_import, archive, name, team)

    def imported(node: NodeEndpoint) -> ImageInfo:
        channels = nodes.upload_channels
        with contextlib.closing(Cancellation()) as cancellation:
            return transport.run_blocking(
                uploads.send_image, channels, node, start, archive, on_progress, cancellation
            )

    return _change_each_volume(nodes, imported)


def pull_image(
    nodes: Nodes, request: image_pb2.PullImageRequest, on_progress: uploads.OnProgress
) -> dict[str, ImageInfo | NodeagentError]:
    def pulled(node: NodeEndpoint) -> ImageInfo:
        responses = nodes.channels.stream([node], lambda api: api.image.PullImage, request)
        with contextlib.closing(responses):
            for response in responses:
                if response.HasField("image"):
                    return from_message(ImageInfo, response.image)
                if on_progress:
                    progress = from_message(ImportProgress, response.progress)
                    transport.run_blocking(on_progress, progress)
        raise UnavailableError("the node closed the stream before the pull had ended")

    return _change_each_volume(nodes, pulled)


def images(nodes: Nodes) -> list[ImageInfo]:
    request = image_pb2.ListImagesRequest()

    def listed(volume: Route) -> list[ImageInfo]:
        pages = _pages(nodes, volume, lambda api: api.image.ListImages, request)
        return [from_message(ImageInfo, each) for page in pages for each in page.images]

    answers = read_each_volume(nodes, listed)
    everywhere = (each for part in answers.by_node.values() for each in part)
    found = {(each.name, each.team, each.digest): each for each in everywhere}
    return answers.if_complete([found[key] for key in sorted(found)])


def delete_image(nodes: Nodes, name: str, team: str) -> dict[str, NodeagentError | None]:
    request = calls.request(image_pb2.DeleteImageRequest, name=name, team=team)

    def delete(node: NodeEndpoint) -> None:
        nodes.channels.call(node, lambda api: api.image.DeleteImage, request)

    return _change_each_volume(nodes, delete)


def read_each_volume(nodes: Nodes, read: transport.Work[Route, T]) -> Answers[T]:
    volumes = nodes.volumes()
    answers = Answers[T]({}, dict(volumes.silent))
    for node, volume in volumes.by_node.items():
        try:
            answers.by_node[node] = read(volume)
        except UnavailableError as error:
            if nodes.only:
                raise
            answers.silent[node.address] = error.message
    return answers


def _change_each_volume(
    nodes: Nodes, change: transport.Work[NodeEndpoint, T]
) -> dict[str, T | NodeagentError]:
    """Goes on past a failure, and returns each outcome by the address of its node."""
    volumes = nodes.volumes()
    by_node: dict[str, T | NodeagentError] = {}
    for node in volumes.by_node:
        try:
            by_node[str(node.address)] = change(node)
        except NodeagentError as error:
            by_node[str(node.address)] = error
    return by_node | {str(node): UnavailableError(why) for node, why in volumes.silent.items()}


def _pages(
    nodes: Nodes, route: Route, method: Unary[PageRequest, Page], first: PageRequest
) -> list[Page]:
    request, pages = copy.copy(first), []
    while True:
        page = Reading(nodes, route).call(method, request, nodes.timeout)
        pages.append(page)
        if not page.next_page_token:
            return pages
        request.page_token = page.next_page_token
