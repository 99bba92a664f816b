# Generated from ../asynchronous/nodes.py by `./dev generate`. Edit that file.
"""Asks the nodes behind the client's address about themselves, and waits little for a hung one."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Set
from typing import TYPE_CHECKING, TypeVar

from nodeagent.client import endpoints, placement
from nodeagent.client.blocking import transport
from nodeagent.client.blocking.channels import Channels, PendingCalls
from nodeagent.client.blocking.stubs import Request, Response
from nodeagent.client.discovery import FoundNode
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.client.placement import Answers, Survey, ToAgent, ToNode
from nodeagent.model.errors import (
    LimitError,
    NodeagentError,
    NodeFullError,
    NotFoundError,
    UnavailableError,
    UnsupportedError,
    quoted,
)
from nodeagent.v1 import node_pb2, sandbox_pb2

if TYPE_CHECKING:
    from nodeagent.client.blocking.stubs import Unary

Key = TypeVar("Key")
T = TypeVar("T")

BRIEF_SECONDS = 0.5
"""How far a node may lag behind the first to answer, if the others can do without it."""
_PATIENT_SECONDS = 3
"""How far it may lag if its answer is needed."""
_ANSWER_SECONDS = 15
_MEMORY_SECONDS = 5
"""How long a survey is reused, and how long a node that lagged is not waited for."""
_ANY_AGENT = "*"
"""On a shared volume one survey places every agent, so a launch need not ask each node."""
_MOST_REMEMBERED = 10_000
_OVERLOADED = (LimitError, NodeFullError)
"""A node that cannot even describe itself for these is passed over like a silent one."""


class Nodes:
    """This stands for the node or nodes behind a client's address, and holds their channels."""

    def __init__(self, found: FoundNode) -> None:
        self._found = found
        self.addresses = found.addresses
        self.is_private = bool(found.private)
        self.channels = Channels(found.tls)
        self.upload_channels = transport.blocking_channels(self.channels, found.tls)
        first, *others = found.addresses
        is_alone = not others and endpoints.is_one_node(first)
        self.only = endpoints.resolve(first)[0] if is_alone else None
        """The node that takes every call, if the address can stand for no other."""
        self.timeout = None if is_alone else _ANSWER_SECONDS
        """How long a call to all nodes waits for one of them."""
        self.may_return = not found.private
        """Whether a node that was lost can come back to this client."""
        self._surveys: dict[str, tuple[float, Survey]] = {}
        self._sandbox_nodes: dict[str, NodeEndpoint] = {}
        self._request_nodes: dict[str, str] = {}
        self._heard_at: dict[NodeEndpoint, float] = {}
        self._lagged_at: dict[NodeEndpoint, float] = {}

    def close(self) -> None:
        self.may_return = False
        self.channels.close()
        transport.run_blocking(self.upload_channels.close)
        transport.run_blocking(self._found.close)

    def note_lost(self, node: NodeEndpoint) -> None:
        """Forgets what a restart can change, since the node may come back at another address."""
        self._surveys.clear()
        known = [*self._sandbox_nodes.items()]
        self._sandbox_nodes = {each: place for each, place in known if place != node}
        self.upload_channels.forget(node)

    def note_sandbox(self, sandbox_id: str, node: NodeEndpoint) -> None:
        if not self.only:
            _remember(self._sandbox_nodes, sandbox_id, node)

    def note_request(self, request_id: str, node: NodeEndpoint) -> None:
        if request_id and not self.only:
            _remember(self._request_nodes, request_id, node.address)

    def sent_to(self, request_id: str) -> str | None:
        """Returns the address of the node to which this client last sent the id."""
        return self._request_nodes.get(request_id)

    def forget_sandbox(self, sandbox_id: str) -> None:
        self._sandbox_nodes.pop(sandbox_id, None)

    def survey(self, route: ToAgent | None = None, *, patiently: bool = False) -> Survey:
        """Describes the nodes. It waits only briefly for those that the route can do without."""
        asked = route or ToAgent()
        request = node_pb2.DescribeRequest(agent=asked.agent, request_id=asked.request_id)

        def lag(survey: Survey) -> float:
            is_enough = placement.can_place(route, survey) if route else _is_one_volume(survey)
            return BRIEF_SECONDS if is_enough and not patiently else _PATIENT_SECONDS

        survey = self._ask_each(lambda api: api.node.Describe, request, lag)
        for node, refusal in [*survey.refusals.items()]:
            if survey.by_node and isinstance(refusal, _OVERLOADED):
                survey.silent[node.address] = survey.refusals.pop(node).message
        refusals = [*survey.refusals.values()]
        if asked.request_id and any(isinstance(each, UnsupportedError) for each in refusals):
            # A node of the first release cannot be asked about a request id.
            plain = self.survey(ToAgent(asked.agent), patiently=True)
            return Survey(plain.by_node | survey.by_node, plain.silent)
        if refusals:
            raise refusals[0]
        if placement.can_place(asked, survey) and not asked.request_id:
            key = _ANY_AGENT if _is_one_volume(survey) and not survey.silent else asked.agent
            _remember(self._surveys, key, (time.monotonic(), survey))
        return survey

    def recent_survey(self, agent: str) -> Survey | None:
        for key in (agent, _ANY_AGENT):
            when, survey = self._surveys.get(key, (None, None))
            if _is_recent(when, _MEMORY_SECONDS):
                return survey
        return None

    def probe(self, node: NodeEndpoint) -> node_pb2.NodeInfo | None:
        """Describes one node, unless it takes more than a moment to answer."""
        request = node_pb2.DescribeRequest()
        try:
            response = self.channels.call(
                node, lambda api: api.node.Describe, request, BRIEF_SECONDS
            )
        except (UnavailableError, *_OVERLOADED):
            return None
        _remember(self._heard_at, node, time.monotonic())
        return response.node

    def is_replaceable_and_hung(self, node: NodeEndpoint) -> bool:
        """Says whether the node has stopped answering, while another on its volume does answer."""
        if _is_recent(self._heard_at.get(node), BRIEF_SECONDS) or self.probe(node):
            return False
        survey = self.survey()
        return node not in survey.by_node and _is_one_volume(survey)

    def node_with(self, sandbox_id: str, but: Set[NodeEndpoint] = frozenset()) -> NodeEndpoint:
        if (known := self.only or self._sandbox_nodes.get(sandbox_id)) and known not in but:
            return known
        answers = self._ask_each(
            lambda api: api.sandbox.Get,
            sandbox_pb2.GetRequest(id=sandbox_id),
            lambda so_far: 0 if so_far.by_node.keys() - but else _PATIENT_SECONDS,
        )
        for node in (each for each in answers.by_node if each not in but):
            self.note_sandbox(sandbox_id, node)
            return node
        for refusal in answers.refusals.values():
            if not isinstance(refusal, NotFoundError):
                raise refusal
        answers.if_complete(None)
        raise NotFoundError(f"no node has a sandbox {quoted(sandbox_id)}")

    def find_again(self, route: ToNode) -> NodeEndpoint:
        survey = self.survey(ToAgent())
        by_name = placement.nodes_called(route.name, survey) if route.name else []
        return route.endpoint if route.endpoint in survey.by_node or not by_name else by_name[0]

    def on_each(
        self, work: transport.Work[NodeEndpoint, T], *, even_if_slow: bool = False
    ) -> Answers[T]:
        """Does the work on all nodes at once. A refusal is raised, since that node did answer.

        Unless `even_if_slow`, a node that lags far behind the others in a survey is left out.
        """
        if self.only:
            return Answers({self.only: work(self.only)})

        def attempt(node: NodeEndpoint) -> T | UnavailableError:
            try:
                return work(node)
            except UnavailableError as error:
                self._note_silent(node)
                return error

        found = self._resolve() if even_if_slow else self.survey(patiently=True)
        answers, nodes = Answers[T]({}, dict(found.silent)), [*found.by_node]
        outcomes = transport.map_concurrently(attempt, nodes)
        for node, outcome in zip(nodes, outcomes, strict=True):
            if isinstance(outcome, UnavailableError):
                answers.silent[node.address] = outcome.message
            else:
                answers.by_node[node] = outcome
        return answers

    def call_each(self, method: Unary[Request, Response], request: Request) -> Answers[Response]:
        """Sends the request to every node, even to one that is slow to answer."""
        return self.on_each(
            lambda node: self.channels.call(node, method, request, self.timeout), even_if_slow=True
        )

    def describe_each(self) -> Survey:
        if self.only:
            return self.call_each(lambda api: api.node.Describe, node_pb2.DescribeRequest())
        return self.survey(patiently=True)

    def volumes(self) -> Answers[ToAgent | ToNode]:
        """Returns a route to each volume, by a node that has it."""
        if self.only:
            return Answers({self.only: ToNode(self.only)})
        survey = self.survey()
        if _is_one_volume(survey):
            node = max(survey.by_node, key=lambda each: not survey.by_node[each].node.draining)
            return Answers({node: ToAgent()})
        return Answers({**placement.route_to_each(survey)}, survey.silent)

    def _resolve(self) -> Answers[None]:
        found = Answers[None]({})
        for address in self._found.addresses:
            try:
                nodes = transport.run_blocking(endpoints.resolve, address)
                found.by_node |= dict.fromkeys(nodes)
            except OSError as error:
                found.silent[address] = error.strerror or "it cannot be looked up"
        return found

    def _ask_each(
        self,
        method: Unary[Request, Response],
        request: Request,
        lag: Callable[[Answers[Response]], float],
    ) -> Answers[Response]:
        """Asks every node a question that is safe to repeat.

        Given the answers so far, `lag` says for how long after the first the others are waited for.
        The time that the first one took is added, so that a slow network is no fault of theirs.
        """
        found = self._resolve()
        answers, retried = Answers[Response]({}, found.silent), set[NodeEndpoint]()
        began, lag_from = time.monotonic(), None
        with contextlib.closing(PendingCalls(self.channels, method, request)) as pending:
            for node in found.by_node:
                pending.begin(node, _ANSWER_SECONDS)
            while pending.nodes:
                seconds = None
                if lag_from is not None:
                    seconds = self._time_left(pending.nodes, lag(answers), lag_from)
                if not (finished := pending.next(seconds)):
                    break
                (node, outcome), now = finished, time.monotonic()
                if not isinstance(outcome, UnavailableError):
                    lag_from = lag_from or 2 * now - began
                    self._lagged_at.pop(node, None)
                    if isinstance(outcome, NodeagentError):
                        answers.refusals[node] = outcome
                    else:
                        answers.by_node[node] = outcome
                    continue
                self._note_silent(node)
                if node in retried or now - began > _PATIENT_SECONDS:
                    answers.silent[node.address] = outcome.message
                else:  # The connection may have been one to the node before its restart.
                    retried.add(node)
                    pending.begin(node, _ANSWER_SECONDS)
            for node in pending.nodes:
                answers.silent[node.address] = "it took too long"
                answers.has_stragglers = lag(answers) < _PATIENT_SECONDS
                if lag(answers) and not self._has_lagged(node):
                    _remember(self._lagged_at, node, time.monotonic())
        answers.by_node = {n: answers.by_node[n] for n in found.by_node if n in answers.by_node}
        return answers

    def _time_left(self, awaited: list[NodeEndpoint], lag: float, lag_from: float) -> float:
        if not lag or (lag < _PATIENT_SECONDS and all(map(self._has_lagged, awaited))):
            return 0
        return max(lag_from + lag - time.monotonic(), 0)

    def _has_lagged(self, node: NodeEndpoint) -> bool:
        return _is_recent(self._lagged_at.get(node), _MEMORY_SECONDS)

    def _note_silent(self, node: NodeEndpoint) -> None:
        self.channels.forget(node)
        self.upload_channels.forget(node)


def _is_one_volume(survey: Survey) -> bool:
    return bool(survey.by_node) and placement.share_a_volume(survey)


def _is_recent(when: float | None, seconds: float) -> bool:
    """Zero cannot stand for never, since the clock starts there in a new container or machine."""
    return when is not None and time.monotonic() - when < seconds


def _remember(cache: dict[Key, T], key: Key, value: T) -> None:
    if len(cache) >= _MOST_REMEMBERED:
        cache.clear()
    cache[key] = value
