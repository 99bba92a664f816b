"""The commands about the background processes that `exec -d` starts."""

import contextlib
import os
import signal
import threading
from typing import TYPE_CHECKING

import click

from nodeagent.cli.commands.sandboxes import command_words, print_output
from nodeagent.cli.console import Console, unwinding_at_signals
from nodeagent.cli.context import Options, id_argument, json_flag, pass_options, print_json, say
from nodeagent.cli.display.tables import age_of, print_table
from nodeagent.model.errors import InvalidInputError, NodeagentError, quoted
from nodeagent.model.status import ProcessInfo, TerminalSize

if TYPE_CHECKING:
    from nodeagent.client.blocking import Process

_SIGNALS = {
    "HUP": 1,
    "INT": 2,
    "QUIT": 3,
    "KILL": 9,
    "USR1": 10,
    "USR2": 12,
    "TERM": 15,
    "CONT": 18,
    "STOP": 19,
}
"""These are Linux's numbers, which the machine that runs this command may not share."""

_DETACH_KEY = b"\x1d"
"""This is Ctrl-]. On a raw terminal, Ctrl-C goes to the process."""

_process = click.argument("process")


@click.command()
@json_flag
@id_argument
@pass_options
def ps(options: Options, sandbox_id: str, as_json: bool) -> None:
    """List a sandbox's background processes, which `exec -d` starts.

    \b
    Example:
      nodeagent ps 3f2a9c1b7d40
    """

    def row(each: ProcessInfo) -> tuple[str, ...]:
        end = each.outcome
        state = f"{end.reason} ({end.exit_code})" if end else "running"
        return each.id, state, age_of(each.started), command_words(each.command)

    with options.connect(may_start=False) as node:
        found = node.sandbox(sandbox_id).processes()
    if as_json:
        print_json(found)
    else:
        print_table(("PROCESS", "STATE", "AGE", "COMMAND"), map(row, found))


@click.command()
@click.option("-i", "--interactive", is_flag=True, help="Pass standard input on, and then end it.")
@click.option("--offset", type=click.IntRange(0), default=0, metavar="N", help="Skip N bytes.")
@id_argument
@_process
@pass_options
def attach(options: Options, sandbox_id: str, process: str, interactive: bool, offset: int) -> int:
    """Rejoin a background process, and exit as it does. Leaving does not stop it.

    Leave with Ctrl-C, or with Ctrl-] if you are typing at the process's terminal.

    \b
    Example:
      nodeagent attach -i 3f2a9c1b7d40 5e1f09ab
    """
    with unwinding_at_signals(), options.connect(may_start=False) as node:
        handle = node.sandbox(sandbox_id).process(process)
        with Console(
            interactive=interactive, terminal=interactive and handle.info().terminal
        ) as console:
            if interactive:
                console.attach(None)
                threading.Thread(target=_pass_input, args=[console, handle], daemon=True).start()
            print_output(handle.output(offset), offset)
        end = handle.wait(max_output=0)
    if end.message:
        say(end.message)
    return end.exit_code


def _pass_input(console: Console, process: "Process") -> None:
    with contextlib.suppress(NodeagentError):  # It has ended, or closed its input.
        for item in console.input():
            if isinstance(item, TerminalSize):
                process.resize(item)
            elif isinstance(item, bytes):
                typed, leaves, _ = (
                    item.partition(_DETACH_KEY) if console.is_raw else (item, b"", b"")
                )
                process.write(typed)
                if leaves:
                    os.kill(os.getpid(), signal.SIGINT)
                    return
        process.close_stdin()


@click.command()
@click.option("-s", "--signal", "name", default="TERM", metavar="SIGNAL", help="Like INT, or 2.")
@id_argument
@_process
@pass_options
def kill(options: Options, sandbox_id: str, process: str, name: str) -> None:
    """Send a signal, TERM unless given, to a background process and its group.

    \b
    Example:
      nodeagent kill -s KILL 3f2a9c1b7d40 5e1f09ab
    """
    number = int(name) if name.isdecimal() else _SIGNALS.get(name.upper().removeprefix("SIG"))
    if number is None:
        problem = f"{quoted(name)} is unknown; give its number, or one of {', '.join(_SIGNALS)}"
        raise InvalidInputError(problem, source="--signal")
    with options.connect(may_start=False) as node:
        node.sandbox(sandbox_id).process(process).signal(number)
