"""Polls the volume and the config file for what other nodes, or an operator, have changed."""

import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from nodeagent.linux import aio
from nodeagent.model.errors import NodeagentError, shortage
from nodeagent.supervisor.audit import upkeep
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.governance.enforcement import Enforcer
from nodeagent.supervisor.governance.halting import HaltController
from nodeagent.supervisor.governance.recovery import Recovery
from nodeagent.supervisor.governance.reloading import ConfigReloader
from nodeagent.supervisor.settings import LiveSettings
from nodeagent.supervisor.storage.storage import Storage
from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume_steps import to_the_end

_log = logging.getLogger(__name__)

_HALT_SECONDS, _POLICY_SECONDS, _CONFIG_SECONDS, _UPKEEP_SECONDS = 0.1, 0.8, 0.5, 60
_RECOVERY_SECONDS = 10


Poll = Callable[[], Awaitable[object]]


@contextlib.asynccontextmanager
async def polling(
    halts: HaltController,
    enforcer: Enforcer,
    reloader: ConfigReloader,
    settings: LiveSettings,
    storage: Storage,
    trail: Trail,
    tidy_images: Poll,
    others: Sequence[tuple[Poll, float]],
) -> AsyncIterator[None]:
    """Catches up with the volume, and then polls for as long as the block runs.

    `others` are further polls, each with its period in seconds.
    """
    options = settings.options
    writes.sign_as(storage.liveness.name)
    recovery = Recovery(storage, trail, sweeps_first=not options.private)
    tidy = functools.partial(_tidy_volume, settings, storage, tidy_images)
    await halts.follow_volume()
    await _attempt(recovery.run)
    await _attempt(tidy)
    if not options.private:
        await _attempt(reloader.audit_start)
    polls: list[tuple[Poll, float]] = [
        (halts.poll, _HALT_SECONDS),
        (enforcer.poll, _POLICY_SECONDS),
        (recovery.run, _RECOVERY_SECONDS),
        (tidy, _UPKEEP_SECONDS),
        *others,
    ]
    if options.config_path and not options.private:
        polls.append((reloader.poll, _CONFIG_SECONDS))
    loops = [aio.spawn(_repeat(*each)) for each in polls]
    try:
        yield
    finally:
        await aio.cancel(*loops)
        await recovery.close()


async def _repeat(poll: Poll, seconds: float) -> None:
    problem = ""
    while True:
        await aio.next_tick(seconds)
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


async def _tidy_volume(settings: LiveSettings, storage: Storage, tidy_images: Poll) -> None:
    """Removes what is left of images, and audit rows past their retention."""
    await tidy_images()
    if keep := settings.config.audit.keep:
        pruning = upkeep.prune(storage.layout.audit, keep)
        await storage.sweep_in_turn("audit", lambda: to_the_end(pruning))
