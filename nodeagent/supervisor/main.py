"""`nodeagent serve`: the supervisor's life, from its first fork to its last clean-up."""

import asyncio
import contextlib
import gc
import json
import logging
import os
import resource
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import uvloop
from msgspec.structs import replace

from nodeagent.linux import aio
from nodeagent.model.config import ApiAddress, Config
from nodeagent.model.errors import HostError, UnavailableError
from nodeagent.supervisor import logs
from nodeagent.supervisor.audit.chain import Chain
from nodeagent.supervisor.audit.trail import Trail
from nodeagent.supervisor.cgroups.own import restart_in_scope_if_needed
from nodeagent.supervisor.governance.governor import Governor
from nodeagent.supervisor.node.node import Node
from nodeagent.supervisor.node.trial import trial_launch
from nodeagent.supervisor.planning.planner import check_defaults
from nodeagent.supervisor.planning.settings import Invoked
from nodeagent.supervisor.processes.launcher_link import LOST
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.machinery import Machinery
from nodeagent.supervisor.sandbox.watchdog import GRACE_SECONDS

if TYPE_CHECKING:
    from nodeagent.supervisor.api.server import Api

_log = logging.getLogger(__name__)

_GC_THRESHOLD = 2000


def serve(
    config: Config, config_path: str, addresses: Sequence[ApiAddress], *, private: bool
) -> None:
    """Returns after SIGTERM, SIGINT or SIGHUP.

    A private node has one caller, its parent. It says `{}` on standard output when it is ready,
    and also ends when its standard input does.
    """
    restart_in_scope_if_needed()
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    os.environ["LOCALDOMAIN"] = "."  # So that it looks names up as the proxy does.
    logs.set_up(config.logs, quiet=private)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if private:  # Its standard output is its parent's.
        config = replace(config, audit=replace(config.audit, stdout=False))
    uvloop.run(_supervise(config, Invoked(config_path, addresses, private)))


class _Signals:
    """The first SIGTERM asks for a drain. Any other signal, or a second, is in a hurry."""

    def __init__(self) -> None:
        self.stop, self.hurry = asyncio.Event(), asyncio.Event()
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        for number in (signal.SIGTERM, signal.SIGINT, *([] if under_nohup else [signal.SIGHUP])):
            asyncio.get_running_loop().add_signal_handler(number, self._take, number)

    def _take(self, number: int) -> None:
        if self.stop.is_set() or number != signal.SIGTERM:
            self.hurry.set()
        self.stop.set()


async def _supervise(config: Config, invoked: Invoked) -> None:
    signals = _Signals()
    async with contextlib.AsyncExitStack() as running:
        machinery = Machinery(config, invoked)
        running.push_async_callback(machinery.close)
        await machinery.start()
        chain = Chain(machinery.storage.layout.audit, machinery.presence.name)
        node = Node(machinery, Trail(chain, machinery.name, config.audit))
        running.push_async_callback(node.trail.close)

        # Only now, with the launcher started, and while the proxy loads on another core.
        from nodeagent.supervisor.api.server import Api

        check_defaults(config, machinery.host)
        if not invoked.private:
            await _prove_ready(machinery)
        governor = Governor(node)
        running.push_async_callback(governor.close)
        await governor.start()
        if not invoked.private:
            node.pool.start()
            running.push_async_callback(node.pool.close)
        api = Api(node, governor)
        if config.metrics and not invoked.private:
            from nodeagent.supervisor.api.metrics import serving_metrics

            running.enter_context(serving_metrics(node, governor, api.certificates, config.metrics))
        await api.start()
        gc.freeze()  # Or each full collection would stop the node to look through its own code.
        gc.set_threshold(_GC_THRESHOLD)
        running.push_async_callback(api.stop)

        lost = aio.spawn(machinery.launcher.lost.wait())
        ends: list[asyncio.Task[object]] = [aio.spawn(signals.stop.wait()), lost]
        if invoked.private:
            print(json.dumps({}), flush=True)
            ends.append(aio.spawn(aio.readable(sys.stdin.fileno())))
        _log.info("listening on %s", ", ".join(invoked.addresses))
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        was_lost = lost.done()
        await _drain(node, api, signals.hurry)
    if was_lost:
        raise UnavailableError(f"{LOST}, and every sandbox with it")


async def _drain(node: Node, api: "Api", hurry: asyncio.Event) -> None:
    node.is_draining = True
    await api.turn_unready()
    if not node.machinery.invoked.private:
        _log.info("shutting down; turns have %s to finish", patience := node.machinery.config.drain)
        waits = [aio.spawn(api.sessions.settle(patience)), aio.spawn(hurry.wait())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    await node.stop_all(outcomes.stopped("the node shut down"), GRACE_SECONDS)
    await api.sessions.settle(GRACE_SECONDS)


async def _prove_ready(machinery: Machinery) -> None:
    """A node that cannot launch must not look like one that can."""
    uncapped = machinery.host.not_enforced
    if uncapped and not machinery.config.allow_uncapped:
        raise HostError(
            f"caps on {', '.join(uncapped)} cannot be enforced: {next(iter(uncapped.values()))}; "
            "or, to serve without them, set `allow_uncapped: true` in the config"
        )
    for warning in await trial_launch(machinery):
        _log.warning("%s", warning)
    if machinery.config.tls and not machinery.config.callers:
        _log.warning("the config has no `callers`, so no certificate has any permission")
