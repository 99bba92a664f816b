"""`nodeagent serve` sets up the process, starts the node, and drains it when told to stop.

The supervisor loads in stages. Little comes before a restart in a systemd scope, which would waste
it, and the rest loads while the launcher and the proxy do.
"""

import asyncio
import gc
import json
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import uvloop
from msgspec.structs import replace

from nodeagent.linux import aio
from nodeagent.model import locations
from nodeagent.model.config import ApiAddress, Config
from nodeagent.model.errors import UnavailableError
from nodeagent.supervisor import fair_share, logs
from nodeagent.supervisor.cgroups.own import restart_in_scope_if_needed

if TYPE_CHECKING:
    from nodeagent.supervisor.settings import ServeOptions

_log = logging.getLogger(__name__)

_GC_THRESHOLD = 2000


def serve(
    config: Config,
    config_path: str,
    addresses: Sequence[ApiAddress],
    *,
    private: bool,
    workstation: bool = False,
) -> None:
    """Returns after SIGTERM, SIGINT or SIGHUP.

    A private node has one caller, its parent. It says `{}` on standard output when it is ready,
    and also ends when its standard input does.
    """
    restart_in_scope_if_needed()
    from nodeagent.supervisor.settings import ServeOptions

    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    os.environ["LOCALDOMAIN"] = "."  # So that it looks names up as the proxy does.
    logs.set_up(config.logs, quiet=private)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if private:  # Its standard output is its parent's.
        config = replace(config, audit=replace(config.audit, stdout=False))
    name = os.environ.get("NODEAGENT_NODE_NAME") or socket.gethostname()
    uvloop.run(_supervise(config, ServeOptions(name, config_path, addresses, private, workstation)))


class _Signals:
    """This turns signals into two events: `stop`, and `hurry`.

    The first SIGTERM asks for a drain. Any other signal, or a second one, also asks not to wait for
    running commands.
    """

    def __init__(self) -> None:
        self.stop, self.hurry = asyncio.Event(), asyncio.Event()
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        for number in (signal.SIGTERM, signal.SIGINT, *([] if under_nohup else [signal.SIGHUP])):
            asyncio.get_running_loop().add_signal_handler(number, self._take, number)

    def _take(self, number: int) -> None:
        if self.stop.is_set() or number != signal.SIGTERM:
            self.hurry.set()
        self.stop.set()


async def _supervise(config: Config, options: "ServeOptions") -> None:
    from nodeagent.supervisor.backends.search import BackendSearch
    from nodeagent.supervisor.processes.launcher_link import LOST, LauncherLink
    from nodeagent.supervisor.settings import Settings
    from nodeagent.supervisor.storage.storage import open_volume

    signals = _Signals()
    fair_share.meter_tasks(asyncio.get_running_loop())
    settings = Settings(config, options)
    layout, liveness = open_volume(config, private=options.private)
    runtime_dir = os.path.realpath(locations.claim_runtime_dir())
    launcher = LauncherLink(liveness.fd)
    backends = BackendSearch()

    # Most of the supervisor loads only now, while the launcher and the search use another core.
    from nodeagent.supervisor.startup import running_node

    running = running_node(options, settings, launcher, layout, liveness, runtime_dir, backends)
    async with running as drain:
        gc.freeze()  # Or each full collection would stop the node to look through its own code.
        gc.set_threshold(_GC_THRESHOLD)
        lost = aio.spawn(launcher.lost.wait())
        ends: list[asyncio.Task[object]] = [aio.spawn(signals.stop.wait()), lost]
        if options.private:
            print(json.dumps({}), flush=True)
            ends.append(aio.spawn(aio.readable(sys.stdin.fileno())))
        _log.info("listening on %s", ", ".join(options.addresses))
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        was_lost = lost.done()
        await drain(signals.hurry)
    if was_lost:
        raise UnavailableError(f"{LOST}, and every sandbox with it")
