# Generated from ../asynchronous/attempts.py by `./dev generate`. Edit that file.
"""Gives the nodes at which to try a call, one after another, for as long as they refuse it."""

import contextlib
import time
from collections.abc import Generator

from nodeagent.client import placement
from nodeagent.client.blocking import transport
from nodeagent.client.blocking.nodes import Nodes
from nodeagent.client.endpoints import NodeEndpoint
from nodeagent.client.placement import Refusals, Route, Survey, ToAgent, ToNode, ToSandbox
from nodeagent.model.errors import IncompleteError, NodeFullError, NotFoundError, UnreachableError

PAUSE_SECONDS = 0.2
"""This lies between two tries to reach a node that is away."""
_LEAST_WAIT = 0.001


class Attempts:
    """These are the attempts at one call. The caller adds each that fails to `refusals`."""

    def __init__(self, nodes: Nodes, patience: float = 0, *, is_strict: bool = True) -> None:
        """A request id that a silent node may know waits `patience` seconds for that node.

        After that, unless `is_strict`, it goes ahead if this client has never sent it there.
        """
        self._nodes = nodes
        self._is_strict = is_strict
        self._gives_up_at = time.monotonic() + patience
        self._survey = Survey({})
        self.refusals: Refusals = {}

    def first(self, route: Route) -> NodeEndpoint:
        if self._nodes.only:
            return self._nodes.only
        with contextlib.closing(self.each(route)) as attempts:
            node, _ = next(attempts)
        return node

    def each(self, route: Route) -> Generator[tuple[NodeEndpoint, float]]:
        """Yields a node, and how many seconds the call may wait for room there."""
        if isinstance(route, ToNode):
            yield self._nodes.find_again(route), 0
            return
        if isinstance(route, ToSandbox):
            with contextlib.closing(self._with_sandbox(route.id)) as holders:
                for node in holders:
                    yield node, 0
            return
        deadline = time.monotonic() + route.wait_for_room
        while True:
            with contextlib.closing(self._without_waiting(route)) as candidates:
                for node in candidates:
                    yield node, 0
            full = placement.shortest_queue(self._survey, self.refusals)
            if not full or (left := deadline - time.monotonic()) < _LEAST_WAIT:
                return
            yield full, left
            if isinstance(refusal := self.refusals[full], NodeFullError):
                self.refusals = {full: refusal}
                return
            self.refusals = {}  # That node is going away, and the others may have room by now.

    def _with_sandbox(self, sandbox_id: str) -> Generator[NodeEndpoint]:
        """A node that was remembered may since have moved, or the sandbox have woken elsewhere."""
        unreached = 0
        while unreached < 2:
            refused = {n for n, e in self.refusals.items() if not isinstance(e, UnreachableError)}
            try:
                node = self._nodes.node_with(sandbox_id, refused)
            except (NotFoundError, IncompleteError):
                if refused:
                    return
                raise
            yield node
            unreached += isinstance(self.refusals.get(node), UnreachableError)

    def _without_waiting(self, route: ToAgent) -> Generator[NodeEndpoint]:
        if not route.request_id and (recent := self._nodes.recent_survey(route.agent)):
            # A call cannot be taken back from a node that hangs, so the node is asked first.
            preferred = placement.rank(route, recent)[0]
            if (described := self._nodes.probe(preferred)) and placement.is_open(described):
                yield preferred
        for patiently in (False, True):
            self._survey = survey = self._survey_for(route, patiently)
            while node := placement.next_to_try(route, survey, self.refusals):
                yield node
            # A node that knew the request id and has now refused it no longer stands in the way.
            had_request = any(each.has_request for each in survey.by_node.values())
            if not (survey.has_stragglers or had_request):
                return

    def _survey_for(self, route: ToAgent, patiently: bool) -> Survey:
        while True:
            survey = self._nodes.survey(route, patiently=patiently)
            if placement.can_place(route, survey) or not survey.silent:
                return survey
            if not (route.request_id and survey.by_node) or route.agent:
                survey.if_complete(None)
            if time.monotonic() > self._gives_up_at:
                if not (self._is_strict or self._nodes.sent_to(route.request_id) in survey.silent):
                    return Survey(survey.by_node)
                doubt = "; it may already have this request id, so nothing was started elsewhere"
                raise IncompleteError({n: why + doubt for n, why in survey.silent.items()}, None)
            transport.sleep(PAUSE_SECONDS)
