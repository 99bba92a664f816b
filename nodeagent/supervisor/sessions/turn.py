"""A turn that runs on this node, from its first row to the release of its session."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError
from nodeagent.model.sessions import Json
from nodeagent.model.status import Cause, Output, Stream, Usage, Verdict
from nodeagent.supervisor import fair_share, volume_steps
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.commands.event_queue import EventQueue
from nodeagent.supervisor.sandbox.limits.watchdog import GRACE_SECONDS
from nodeagent.supervisor.sandbox.sandbox import Sandbox
from nodeagent.supervisor.sessions import responses
from nodeagent.supervisor.sessions.approvals import TOO_LATE, Answer
from nodeagent.supervisor.sessions.harness_input import HarnessInput, SandboxFiles
from nodeagent.supervisor.sessions.harnesses.base import HarnessContext
from nodeagent.supervisor.sessions.prompts import Prompt
from nodeagent.supervisor.sessions.record import SessionRecord, TurnHeader
from nodeagent.supervisor.sessions.responses import Tokens
from nodeagent.supervisor.sessions.transcript import Transcript
from nodeagent.supervisor.sessions.turn_files import Lines, TurnFiles
from nodeagent.supervisor.storage.lease_keeper import LeaseKeeper
from nodeagent.supervisor.storage.space_watch import SpaceWatch
from nodeagent.supervisor.storage.storage import Storage

_log = logging.getLogger(__name__)

INTERRUPT_SECONDS = 2
"""A harness that has been asked to stop its work has this long to say that it has."""
EXIT_SECONDS = 5
"""A server that has finished its turn has this long to exit, once its input has ended."""


class Turn:
    """A turn holds the conversation with a running harness, and writes it to the record.

    It goes in steps, one at a time. A step makes rows from some output or from an answer, stores
    them, and only then passes on what the adapter has to say. So a harness never acts on an
    approval that is not on disk.
    """

    def __init__(
        self,
        storage: Storage,
        space: SpaceWatch,
        record: SessionRecord,
        number: int,
        lease_keeper: LeaseKeeper,
        transcript: Transcript,
    ) -> None:
        self.number = number
        self.events = EventQueue()
        self.input = HarnessInput()
        self.imposed: Json | None = None
        """Why nodeagent stopped it. Followers are told even if that cannot be stored."""
        self.changed = asyncio.Event()
        """Set and replaced whenever there is more to read."""
        self.ended = asyncio.Event()
        self._storage = storage
        self._space = space
        self._record = record
        self._lease_keeper = lease_keeper
        self._transcript = transcript
        self._files = TurnFiles(record, number, lease_keeper, space)
        self._can_write = True
        self._stepping = asyncio.Lock()
        self._has_finished = asyncio.Event()
        self._is_stopping = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._deadlines: dict[str, asyncio.Task[None]] = {}

    async def begin(self, header: TurnHeader) -> None:
        await self._storage.run(self._files.begin, header)
        self.info = self._record.info_of(self.number, header)

    def attach(self, sandbox: Sandbox, make_prompt: Callable[[], Prompt], actor: str) -> None:
        """Takes the sandbox in which its harness has been launched. `make_prompt` may block."""
        self._sandbox = sandbox
        self._start(self._guarded(self._prompt(make_prompt, actor)))

    async def abandon(self) -> None:
        """Removes the files of a turn whose harness never started."""
        if self._files.exist:
            await self._storage.run(self._files.remove)

    def cancel(self, actor: str) -> None:
        self._wind_down(responses.CANCELLED, "it was cancelled", actor)

    async def answer(self, approval_id: str, answer: Answer) -> Answer | None:
        """Returns the answer that stands, which may be an earlier one, or None if there is none."""
        await asyncio.shield(aio.spawn(self._answer(approval_id, answer)))
        return self._transcript.approvals.answered.get(approval_id) if self._can_write else None

    async def record_to_the_end(self) -> None:
        sandbox = self._sandbox
        try:
            async for event in self.events:
                if isinstance(event, Output):
                    await self._take(event)
                else:
                    self._note_verdict(event)
            await sandbox.wait()
            async with self._stepping:
                await aio.cancel(*self._tasks)
                await self._write_the_end()
        finally:
            self._can_write = False
            await aio.cancel(*self._tasks)
            await self._storage.run(self._files.close)
            await self._lease_keeper.release()
            self.ended.set()
            self._notify_followers()

    def give_up(self, error: NodeagentError) -> None:
        self._can_write = False
        failure = responses.failed(error.reason.lower(), f"cannot record the turn: {error}")
        self._impose(failure)
        self._sandbox.stop(outcomes.stopped("its turn could not be recorded"), grace=0)

    async def _prompt(self, make_prompt: Callable[[], Prompt], actor: str) -> None:
        adapter, sandbox = self._transcript.adapter, self._sandbox
        plan, prompt = sandbox.context.plan, await volume_steps.step(make_prompt)
        files = SandboxFiles(sandbox, actor)
        try:
            own = {path: await files.read(path) for path in adapter.own_settings()}
            context = HarnessContext(plan.cwd, plan.env | sandbox.egress.env, own)
            settings = await fair_share.run(adapter.settings, context)
            attached = await fair_share.run(lambda: {a.path: a.data for a in prompt.attachments})
            await files.write({path: text.encode() for path, text in settings.items()} | attached)
        except NodeagentError as error:
            if not sandbox.is_ending:  # Otherwise the turn ends for the sandbox's reason.
                self._impose(responses.failed("harness_error", f"cannot prepare it: {error}"))
                sandbox.stop(outcomes.stopped("it could not be prepared"), grace=0)
            return
        self.input.put(b"\n" if settings else b"")
        async with self._stepping:
            if not self._is_stopping:
                await self._step(lambda: adapter.begin(prompt, context))

    async def _take(self, output: Output) -> None:
        transcript = self._transcript
        read = transcript.read_errors if output.stream is Stream.STDERR else transcript.read
        async with self._stepping:
            await self._step(lambda: read(output.data), output)

    async def _answer(self, approval_id: str, answer: Answer) -> None:
        async with self._stepping:
            pending = self._transcript.approvals.pending.get(approval_id)
            if not (pending and self._can_write):
                return
            fields: dict[str, Any] = {"actor": answer.actor or "expiry", "allowed": answer.allowed}
            receipt = self._sandbox.trail.record(
                "approval", approval=approval_id, tool=pending.tool, **fields
            )
            async with receipt.before() if answer.allowed else contextlib.nullcontext():
                await self._step(lambda: self._transcript.answer(approval_id, answer))

    async def _step(
        self, work: Callable[[], list[Json] | None], output: Output | None = None
    ) -> None:
        """Hold `_stepping`. The work runs in the team's thread, and the writing in another."""

        async def step() -> None:
            lines = await fair_share.run(lambda: Lines.of(work() or []))
            if self._space.latest.margin < 1:
                await self._space.make_room()
            if output or lines.data:
                await self._storage.run(self._files.store, lines, output)
            self._pass_on()

        if self._can_write:
            await self._guarded(step())

    def _pass_on(self) -> None:
        """Acts on what a step has changed."""
        adapter, approvals = self._transcript.adapter, self._transcript.approvals
        said, adapter.outbox = b"".join(adapter.outbox), []
        # A harness that is being stopped must not exit by itself, or no one would have stopped it.
        self.input.put(said, ends=adapter.has_said_all and not self._is_stopping)
        for approval_id in self._deadlines.keys() - approvals.pending.keys():
            self._deadlines.pop(approval_id).cancel()
        for approval_id in approvals.pending.keys() - self._deadlines.keys():
            self._deadlines[approval_id] = self._start(self._deny_when_late(approval_id))
        if adapter.report.finished and not self._has_finished.is_set():
            self._has_finished.set()
            if adapter.is_server:
                self._start(self._dismiss_when_late())

    async def _deny_when_late(self, approval_id: str) -> None:
        with self._sandbox.in_use():  # To wait for an answer is not to be idle.
            await asyncio.sleep(self._transcript.approvals.timeout)
        await self.answer(approval_id, TOO_LATE)

    async def _dismiss_when_late(self) -> None:
        await asyncio.sleep(EXIT_SECONDS)
        self._sandbox.stop(outcomes.stopped("its harness did not exit after its turn"))

    def _note_verdict(self, verdict: Verdict) -> None:
        if verdict.cause is Cause.BUDGET:
            self._wind_down(responses.OVER_BUDGET, "it has used its budget of tokens")

    def _wind_down(self, end: Json, why: str, actor: str = "") -> None:
        """Lets a harness that can be interrupted save its state, and then stops the sandbox."""
        will_report = False

        def interrupt() -> list[Json]:
            nonlocal will_report
            will_report = self._transcript.adapter.interrupt()
            return self._transcript.close_approvals()

        async def step() -> None:
            async with self._stepping:
                await self._step(interrupt)

        async def stop() -> None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(INTERRUPT_SECONDS):
                    await asyncio.shield(self._start(step()))
                    if will_report:
                        await self._has_finished.wait()
            self._sandbox.stop(outcomes.stopped(why), GRACE_SECONDS, actor)

        self._impose(end)
        if not self._is_stopping:
            self._is_stopping = True
            self._start(stop())

    def _impose(self, end: Json) -> None:
        if self._lease_keeper.is_held:
            self.imposed = self.imposed or end

    async def _write_the_end(self) -> None:
        summary = self._sandbox.summary
        outcome, usage = summary.outcome, summary.usage or Usage()
        assert outcome
        await self._step(lambda: self._transcript.last_rows(outcome))
        counted = Tokens(
            usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.reasoning_tokens
        )
        rows = self._transcript.ending(outcome, self.imposed, counted)
        if rows[-1]["end"]["status"] == "completed":
            rows[-1]["end"]["completed_at"] = int(time.time())
        await self._guarded(self._storage.run(self._files.end, rows))

    async def _guarded(self, work: Awaitable[None]) -> None:
        try:
            await work
        except NodeagentError as error:
            self.give_up(error)
        except Exception as error:
            _log.error("a turn failed", exc_info=error)
            self.give_up(NodeagentError(f"internal error: {error!r}"))
        self._notify_followers()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts a task that is cancelled when the sandbox has ended."""
        self._tasks.add(task := aio.spawn(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _notify_followers(self) -> None:
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()
