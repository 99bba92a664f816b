"""The `port-forward` command, which relays local connections into a sandbox."""

import contextlib
import re
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from nodeagent.cli.context import Options, id_argument, pass_options, say
from nodeagent.model.errors import NodeagentError, SandboxStateError
from nodeagent.model.status import State

if TYPE_CHECKING:
    from nodeagent.client.blocking import Sandbox

_CHUNK = 64 * 1024
_POLL_SECONDS = 2
_NO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)


@click.command("port-forward")
@id_argument
@click.argument("ports", metavar="LOCAL:REMOTE")
@click.argument("more", metavar="[LOCAL:REMOTE]...", nargs=-1)
@pass_options
def port_forward(options: Options, sandbox_id: str, ports: str, more: tuple[str, ...]) -> None:
    """Reach servers inside a sandbox from 127.0.0.1, until Ctrl-C or the sandbox's end.

    Any user of this machine can connect to a local port. With LOCAL left empty, a free one is
    chosen.

    \b
    Examples:
      nodeagent port-forward 3f2a9c1b7d40 8080:3000
      nodeagent port-forward 3f2a9c1b7d40 :3000 5432
    """
    pairs = [*map(_parse, (ports, *more))]
    with options.connect(may_start=False) as node, contextlib.ExitStack() as held:
        sandbox = node.sandbox(sandbox_id)
        if sandbox.info().state is State.ENDED:
            raise SandboxStateError(f"sandbox {sandbox_id} has ended")
        listeners = [held.enter_context(socket.create_server(("127.0.0.1", at))) for at, _ in pairs]
        for listener, (_, remote) in zip(listeners, pairs, strict=True):
            click.echo(f"Forwarding from 127.0.0.1:{listener.getsockname()[1]} -> {remote}")
            threading.Thread(target=_accept, args=[listener, sandbox, remote], daemon=True).start()
        while sandbox.wait().state is State.HIBERNATED:  # The next connection wakes it.
            time.sleep(_POLL_SECONDS)
    say("the sandbox has ended")


def _parse(ports: str) -> tuple[int, int]:
    if match := re.fullmatch("(?:([0-9]{0,5}):)?([0-9]{1,5})", ports):
        local, remote = int(match[2] if match[1] is None else match[1] or 0), int(match[2])
        if local < 65536 and 0 < remote < 65536:
            return local, remote
    raise click.UsageError("write the ports like 8080:3000", click.get_current_context())


def _accept(listener: socket.socket, sandbox: "Sandbox", port: int) -> None:
    with contextlib.suppress(OSError):
        while True:
            client, _ = listener.accept()
            threading.Thread(target=_relay, args=[client, sandbox, port], daemon=True).start()


def _relay(client: socket.socket, sandbox: "Sandbox", port: int) -> None:
    def received() -> Iterator[bytes]:
        while data := client.recv(_CHUNK):
            yield data

    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with client, contextlib.closing(sandbox.connect(port, received())) as replies:
        try:
            for data in replies:
                if data:
                    client.sendall(data)
                else:
                    client.shutdown(socket.SHUT_WR)
        except (NodeagentError, OSError, ValueError) as error:
            if isinstance(error, SandboxStateError):
                say(str(error))
            # A reset, so that a failure is not taken for an end.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_RD)  # Wakes the thread that is reading it.
