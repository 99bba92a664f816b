"""The calls to the node that one key's requests make."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

from msgspec.structs import replace

from nodeagent.client.asynchronous import AsyncClient, AsyncSession
from nodeagent.gateway.errors import HttpError, as_http_error
from nodeagent.gateway.keys import Key
from nodeagent.gateway.responses import ids, views
from nodeagent.gateway.responses.ids import ResponseId
from nodeagent.gateway.responses.parameters import Parameters
from nodeagent.model.errors import NodeagentError, NotFoundError, quoted
from nodeagent.model.names import Name
from nodeagent.model.sessions import Json, TurnRecord
from nodeagent.model.spec import Harness, Spec

_log = logging.getLogger(__name__)

_PREVIOUS = "previous_response_id"
_CANCEL_SECONDS = 30


class Turns:
    """This starts, reads and ends the turns of one key's agent."""

    def __init__(self, node: AsyncClient, key: Key) -> None:
        self._node = node
        self._key = key
        self.agent = key.agent

    async def models(self) -> list[str]:
        """Returns the harnesses of the key's spec and of its agent's policy."""
        return sorted((await self._node.plan(spec=self._key.spec, agent=self.agent)).harnesses)

    async def require_model(self, name: str) -> None:
        if name not in self._key.spec.harnesses and name not in (known := await self.models()):
            choices = f"choose from {', '.join(known)}" if known else "its spec has no `harnesses`"
            problem = f"this key has no harness {quoted(name)}; {choices}"
            raise HttpError(404, problem, code="model_not_found", param="model")

    async def start(self, asked: Parameters, idempotency_key: str) -> ResponseId:
        await self.require_model(asked.model)
        after = ""
        if asked.previous_response_id is not None:
            after, _, session = ResponseId.parse(asked.previous_response_id, _PREVIOUS)
        elif asked.conversation_id is not None:
            session = ids.session_of(asked.conversation_id, self.agent)
        else:
            session = ids.new_conversation(self.agent, idempotency_key)
        try:
            turn = await self._node.session(self.agent, session).start(
                asked.items,
                asked.model,
                _with_instructions(self._key.spec, asked),
                request_id=idempotency_key,
                after=after,
                metadata=views.as_metadata(asked.kept),
            )
        except NodeagentError as error:
            raise _in_this_dialect(error, asked, session) from None
        return ResponseId(turn.id, turn.number, session)

    async def record(self, which: ResponseId) -> TurnRecord:
        with self._session_of(which) as session:
            page = await session.history(1, up_to=which.number)
        if [turn.response["id"] for turn in page.turns] != [which.turn]:
            raise ids.no_such_response(str(which))
        return page.turns[0]

    async def events(self, which: ResponseId, after: int | None = None) -> AsyncGenerator[Json]:
        with self._session_of(which) as session:
            events = session.events(which.turn, starting_after=after)
            async with contextlib.aclosing(events):
                async for event in events:
                    yield event

    async def wait(self, which: ResponseId) -> Json:
        with self._session_of(which) as session:
            return await session.wait(which.turn)

    async def cancel(self, which: ResponseId) -> Json:
        with self._session_of(which) as session:
            return await session.cancel(which.turn)

    async def answer(self, which: ResponseId, approval: str, *, allow: bool, reason: str) -> None:
        output = (await self.record(which)).response["output"]
        if approval not in (item.get("call_id") for item in output):
            raise HttpError(
                404, f"the response has no approval {quoted(approval)}", code="not_found"
            )
        session = self._node.session(self.agent, which.session)
        await (session.approve(approval) if allow else session.deny(approval, reason))

    @contextlib.asynccontextmanager
    async def cancelled_if_cut_short(self, which: ResponseId) -> AsyncIterator[None]:
        """Ends the turn if the block does not reach its own end, as when the client leaves."""
        try:
            yield
        except BaseException:
            try:
                async with asyncio.timeout(_CANCEL_SECONDS):
                    await self.cancel(which)
            except (HttpError, NodeagentError, TimeoutError) as error:
                _log.warning("%s has lost its client, and was not cancelled: %r", which, error)
            raise

    @contextlib.contextmanager
    def _session_of(self, which: ResponseId) -> Iterator[AsyncSession]:
        try:
            yield self._node.session(self.agent, which.session)
        except NotFoundError:
            raise ids.no_such_response(str(which)) from None


def _with_instructions(spec: Spec, asked: Parameters) -> Spec:
    """A request's instructions follow the spec's, as those follow the policy's."""
    if not asked.instructions:
        return spec
    harness = spec.harnesses.get(name := Name(asked.model), Harness())
    both = "\n\n".join(filter(None, (harness.instructions, asked.instructions)))
    return replace(spec, harnesses=spec.harnesses | {name: replace(harness, instructions=both)})


def _in_this_dialect(error: NodeagentError, asked: Parameters, session: str) -> HttpError:
    """Names the request's own parameter in place of the node's field."""
    if latest := error.metadata.get("latest"):
        problem = (
            "is not the latest response of its conversation, and a harness cannot go back; "
            f"continue from {ids.response_id(latest, session)}, or start a new conversation"
        )
        return HttpError(409, problem, code="previous_response_not_latest", param=_PREVIOUS)
    if isinstance(error, NotFoundError) and asked.previous_response_id and not error.field:
        return ids.no_such_response(asked.previous_response_id, _PREVIOUS)
    refusal = as_http_error(error)
    names = {
        "after": _PREVIOUS,
        "prompt": "input",
        "request_id": "Idempotency-Key",
        f"harnesses.{asked.model}.instructions": "instructions",
    }
    refusal.param = names.get(refusal.param, refusal.param)
    return refusal
