"""`nodeagent serve`: the supervisor's life, from its first fork to its last clean-up."""

import asyncio
import contextlib
import json
import logging
import os
import resource
import signal
import sys
from collections.abc import Sequence

import uvloop

from nodeagent.linux import aio
from nodeagent.model.config import ApiAddress, Config
from nodeagent.model.errors import HostError, NodeagentError, UnavailableError
from nodeagent.model.spec import Workload
from nodeagent.sandbox import outcomes
from nodeagent.sandbox.cgroups.own import restart_in_scope_if_needed
from nodeagent.sandbox.launcher_link import LOST
from nodeagent.sandbox.machinery import Machinery
from nodeagent.sandbox.node import Node
from nodeagent.sandbox.sandbox import GRACE_SECONDS, Wiring

_log = logging.getLogger(__name__)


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
    logging.basicConfig(format="nodeagent: %(message)s")
    logging.getLogger("nodeagent").setLevel(logging.WARNING if private else logging.INFO)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(_supervise(config, config_path, addresses, private))


async def _supervise(
    config: Config, config_path: str, addresses: Sequence[ApiAddress], private: bool
) -> None:
    asked_to_stop = asyncio.Event()
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in (signal.SIGTERM, signal.SIGINT, *([] if under_nohup else [signal.SIGHUP])):
        asyncio.get_running_loop().add_signal_handler(number, asked_to_stop.set)
    async with contextlib.AsyncExitStack() as running:
        machinery = Machinery(config, config_path, addresses, private=private)
        running.push_async_callback(machinery.close)
        await machinery.start()
        node = Node(machinery)

        # Only now, with the launcher started, and while the proxy loads on another core.
        from nodeagent.server.api import serving_api

        await _check_defaults(node)
        if not private:
            await _prove_ready(node)
            if config.metrics:
                from nodeagent.server.metrics import serving_metrics

                running.enter_context(serving_metrics(node, config.metrics))
        api = await running.enter_async_context(serving_api(node, addresses))
        ends: list[asyncio.Task[object]] = [
            aio.spawn(event.wait()) for event in (asked_to_stop, machinery.launcher.lost)
        ]
        if private:
            print(json.dumps({}), flush=True)
            ends.append(aio.spawn(aio.readable(sys.stdin.fileno())))
        _log.info("listening on %s", ", ".join(addresses))

        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        lost = machinery.launcher.lost.is_set()
        await api.turn_unready()
        await node.close(outcomes.stopped("the node shut down"), GRACE_SECONDS)
        await api.sessions.close(GRACE_SECONDS)
    if lost:
        raise UnavailableError(f"{LOST}, and every sandbox with it")


async def _check_defaults(node: Node) -> None:
    try:
        await node.plan(Workload())
    except NodeagentError as error:
        error.field = f"defaults.{error.field}"
        raise


async def _prove_ready(node: Node) -> None:
    """A node that cannot launch must not look like one that can."""
    uncapped = node.machinery.host.not_enforced
    if uncapped and not node.machinery.config.allow_uncapped:
        raise HostError(
            f"caps on {', '.join(uncapped)} cannot be enforced: {next(iter(uncapped.values()))}; "
            "or, to serve without them, set `allow_uncapped: true` in the config"
        )
    trial = await Node(node.machinery).launch(Workload(("/bin/true",)), Wiring())
    await trial.wait()
    if trial.summary.outcome and trial.summary.outcome.exit_code:
        raise HostError(f"a trial launch failed: {trial.summary.outcome.message}")
    for warning in trial.summary.warnings:
        _log.warning("%s", warning)
