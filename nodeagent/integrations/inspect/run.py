"""One run of Inspect: the client that all of its tasks share, and the sandboxes that it has."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator
from typing import ClassVar

import anyio
import click
from inspect_ai.util import SandboxEnvironment
from pydantic import BaseModel

from nodeagent import AsyncClient, AsyncSandbox
from nodeagent.integrations.inspect import labels
from nodeagent.integrations.inspect.environment import NodeagentEnvironment
from nodeagent.integrations.inspect.templates import Template, read_template
from nodeagent.model.errors import (
    NodeagentError,
    NodeFullError,
    NotFoundError,
    UnsupportedError,
    printable,
)
from nodeagent.model.plan import Plan
from nodeagent.model.spec import Spec

CLEANUP_COMMAND = "inspect sandbox cleanup nodeagent"

_WAIT_FOR_ROOM = "24h"
_LAUNCHES_AT_ONCE = 64
"""A node bounds its queue, so the other samples wait here."""

_log = logging.getLogger(__name__)


def require_asyncio() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        problem = "the sandbox type nodeagent needs asyncio; unset INSPECT_ASYNC_BACKEND"
        raise UnsupportedError(problem) from None


class Run:
    """A run lasts from the set-up of its first task to the clean-up of its last.

    A program that calls `sample_init` with no `task_init` has a run for as long as it has samples.
    """

    _of_loop: ClassVar[dict[asyncio.AbstractEventLoop, "Run"]] = {}

    def __init__(self) -> None:
        self.id = secrets.token_hex(4)
        self._tasks = 0
        self._samples = 0
        self._connecting = anyio.Lock()
        self._launching = anyio.Semaphore(_LAUNCHES_AT_ONCE)
        self._client: AsyncClient | None = None
        self._templates: dict[BaseModel | str | None, Template] = {}
        self._plans: dict[BaseModel | str | None, Plan] = {}
        self._has_launched = False
        self._warnings: set[str] = set()

    @classmethod
    def current(cls) -> "Run":
        """A client belongs to one event loop, and each call of Inspect's `eval` makes its own."""
        if (loop := require_asyncio()) not in cls._of_loop:
            cls._of_loop[loop] = cls()
        return cls._of_loop[loop]

    async def begin_task(self, config: BaseModel | str | None) -> None:
        """Has the node check the spec, so that a mistake fails once and not in each sample."""
        self._tasks += 1
        try:
            await self._plan(config)
        except BaseException:
            await self.end_task(cleanup=True)  # Inspect does not call that after a failure.
            raise

    async def end_task(self, *, cleanup: bool) -> None:
        self._tasks = max(self._tasks - 1, 0)
        if not self._tasks:
            await self._end(cleanup=cleanup)

    async def begin_sample(
        self, config: BaseModel | str | None, task: str, sample: str
    ) -> NodeagentEnvironment:
        self._samples += 1
        try:
            template, plan = self._template(config), await self._plan(config)
            client = await self._connect()
            addresses = await client.addresses()
            spec = template.labelled(labels.for_sample(self.id, task, sample))
            async with self._launched(client, spec, template.agent) as sandbox:
                info = await sandbox.info()
        except BaseException:
            await self._forget_sample()
            raise
        for warning in info.warnings:
            self._warn_once(warning)
        return NodeagentEnvironment(sandbox, addresses, plan)

    async def end_sample(self, environment: SandboxEnvironment) -> None:
        await _stop(environment.as_type(NodeagentEnvironment).sandbox)
        await self._forget_sample()

    def _template(self, config: BaseModel | str | None) -> Template:
        """A file is read once, so that an edit during the run changes none of its samples."""
        if config not in self._templates:
            self._templates[config] = read_template(config)
        return self._templates[config]

    async def _plan(self, config: BaseModel | str | None) -> Plan:
        if config not in self._plans:
            template = self._template(config)
            client = await self._connect()
            self._plans[config] = await client.plan((), template.spec, agent=template.agent)
        return self._plans[config]

    async def _connect(self) -> AsyncClient:
        async with self._connecting:
            if not self._client:
                with anyio.CancelScope(shield=True):  # Or a private node would have no owner.
                    self._client = await AsyncClient().__aenter__()
            assert self._client
            return self._client

    @contextlib.asynccontextmanager
    async def _launched(
        self, client: AsyncClient, spec: Spec, agent: str
    ) -> AsyncIterator[AsyncSandbox]:
        """Yields a new sandbox, and stops it only if the block fails."""
        async with self._launching:
            self._has_launched = True
            try:
                sandbox = await client.launch(spec=spec, agent=agent)
            except NodeFullError as error:
                self._warn_once("samples are waiting for room", f", since {error}")
                sandbox = await client.launch(spec=spec, agent=agent, wait_for_room=_WAIT_FOR_ROOM)
        try:
            yield sandbox
        except BaseException:
            await _stop(sandbox)
            raise

    async def _forget_sample(self) -> None:
        self._samples -= 1
        if self._samples <= 0 and not self._tasks:
            await self._end(cleanup=True)

    async def _end(self, *, cleanup: bool) -> None:
        if self._of_loop.get(loop := asyncio.get_running_loop()) is self:
            del self._of_loop[loop]
        client, self._client = self._client, None
        if not client:
            return
        with anyio.CancelScope(shield=True):
            try:
                if self._has_launched and cleanup:
                    # A launch that was interrupted may have gone on, and told no one its id.
                    await client.stop(labels={labels.RUN: self.id}, grace=0)
                elif self._has_launched:
                    await self._report_kept(client)
            except NodeagentError as error:
                _say(f"sandboxes may be left, since {error}; run `{CLEANUP_COMMAND} {self.id}`")
            finally:
                await client.close()

    async def _report_kept(self, client: AsyncClient) -> None:
        if await client.has_private_node():
            await client.stop(labels={labels.RUN: self.id}, grace=0)  # Or some might hibernate.
            _say(
                "no sandbox is kept, since a private node ends with its run; "
                "to keep them, first start `nodeagent serve --workstation`"
            )
        elif kept := await client.sandboxes(labels={labels.RUN: self.id}):
            for each in kept:
                task, sample = each.labels[labels.TASK], each.labels[labels.SAMPLE]
                _say(f"kept sandbox {each.id} for sample {sample} of {task}")
            _say(f"to stop them, run `{CLEANUP_COMMAND} {self.id}`")

    def _warn_once(self, warning: str, detail: str = "") -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            _log.warning("nodeagent: %s", printable(warning + detail))


async def _stop(sandbox: AsyncSandbox) -> None:
    """A failure here must not cost a sample its score. The end of the run tries again."""
    with anyio.CancelScope(shield=True):
        try:
            await sandbox.stop(0)
        except NotFoundError:  # It has ended, and been forgotten.
            pass
        except NodeagentError as error:
            _log.warning("nodeagent: sandbox %s was not stopped: %s", sandbox.id, error)


def _say(text: str) -> None:
    click.echo(printable(f"nodeagent: {text}"), err=True)
