"""Polls the volume and the config file for what other nodes, or an operator, have changed."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError, shortage
from nodeagent.model.status import EXIT_FAILED, Reason
from nodeagent.supervisor.audit import upkeep
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.governance.enforcement import Enforcer
from nodeagent.supervisor.governance.halting import HaltController
from nodeagent.supervisor.governance.reloading import ConfigReloader
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.storage import Storage

_log = logging.getLogger(__name__)

_HALT_SECONDS, _POLICY_SECONDS, _CONFIG_SECONDS, _UPKEEP_SECONDS = 0.1, 0.5, 0.5, 60


Poll = Callable[[], Awaitable[object]]


@contextlib.asynccontextmanager
async def polling(
    halts: HaltController,
    enforcer: Enforcer,
    reloader: ConfigReloader,
    settings: LiveSettings,
    storage: Storage,
    trail: Trail,
) -> AsyncIterator[None]:
    """Catches up with the volume, and then polls for as long as the block runs."""
    options, tidy = settings.options, functools.partial(_tidy_volume, settings, storage, trail)
    await halts.follow_volume()
    await _attempt(tidy)
    if not options.private:
        await _attempt(reloader.audit_start)
    polls: list[tuple[Poll, float]] = [
        (halts.follow_volume, _HALT_SECONDS),
        (enforcer.enforce, _POLICY_SECONDS),
        (tidy, _UPKEEP_SECONDS),
    ]
    if options.config_path and not options.private:
        polls.append((reloader.poll, _CONFIG_SECONDS))
    loops = [aio.spawn(_repeat(*each)) for each in polls]
    try:
        yield
    finally:
        await aio.cancel(*loops)


async def _repeat(poll: Poll, seconds: float) -> None:
    problem = ""
    while True:
        await asyncio.sleep(seconds)
        problem = await _attempt(poll, problem)


async def _attempt(poll: Poll, known: str = "") -> str:
    """Returns the problem, if any, and logs it unless it is known. Nothing may end a loop."""
    try:
        await poll()
    except Exception as error:
        if str(error) != known:
            is_bug = not (isinstance(error, NodeagentError) or shortage(error))
            _log.error("%s", error, exc_info=error if is_bug else None)
        return str(error)
    return ""


async def _tidy_volume(settings: LiveSettings, storage: Storage, trail: Trail) -> None:
    """Cleans up after supervisors that have died, and removes audit rows past their retention."""
    directory = storage.layout.audit
    orphans = await storage.run(lambda: [*upkeep.orphans(directory, storage.liveness)])
    for sandbox, agent in orphans:
        end = {"reason": Reason.NODE_LOST, "exit_code": EXIT_FAILED, "message": "its node died"}
        trail.record("teardown", actor="recovery", sandbox=sandbox, agent=agent, **end)
    await storage.run(storage.images.tidy)
    if keep := settings.config.audit.keep:
        await storage.run(upkeep.prune, directory, keep)
