"""The `top` command, which shows what each sandbox uses."""

import itertools
import shlex
import shutil
import sys
import time
from typing import Any

import click

from nodeagent.cli.context import Options, json_flag, pass_options, print_json
from nodeagent.cli.display.tables import print_table
from nodeagent.model.errors import IncompleteError, printable
from nodeagent.model.status import SandboxInfo, State, Usage
from nodeagent.model.units import rounded_size

_HEADINGS = ("ID", "TEAM", "AGENT", "STATE", "CPU", "MEMORY", "TASKS", "DENIED", "COMMAND")
_COMMAND_WIDTH = 30
_FIRST_SECONDS = 0.3


@click.command()
@click.option("--once", is_flag=True, help="Print one table, as it does into a pipe.")
@json_flag
@pass_options
def top(options: Options, once: bool, as_json: bool) -> None:
    """Show each sandbox's CPU, memory, tasks and denials, busiest first, each second.

    \b
    Example:
      nodeagent top
    """
    is_live = sys.stdout.isatty() and not (once or as_json)
    earlier: dict[str, Usage] = {}
    with options.connect(may_start=False) as node:
        for look in itertools.count():
            try:
                found, problem = node.sandboxes(with_usage=True), None
            except IncompleteError as error:
                found, problem = error.partial, error
            found = [each for each in found if each.state is not State.HIBERNATED]
            figures = [_figures(each, earlier.get(each.id, Usage())) for each in found]
            figures.sort(key=lambda each: (-each["cpus"], -each["memory_bytes"]))
            earlier = {each.id: each.usage or Usage() for each in found}
            if look and is_live:
                click.clear()
                _show(figures[: shutil.get_terminal_size().lines - 3])
                click.echo(printable(str(problem or "")))
            elif look:
                print_json(figures) if as_json else _show(figures)
                if problem:
                    raise problem
                return
            time.sleep(1 if look else _FIRST_SECONDS)


def _figures(info: SandboxInfo, before: Usage) -> dict[str, Any]:
    now = info.usage or Usage()
    seconds = now.wall_seconds - before.wall_seconds
    return {
        **{name: getattr(info, name) for name in ("id", "team", "agent", "state", "command")},
        "cpus": round((now.cpu_seconds - before.cpu_seconds) / seconds, 3) if seconds > 0 else 0,
        **{name: getattr(now, name) for name in ("memory_bytes", "tasks", "egress_denied")},
        "memory_limit_bytes": info.limits.memory_bytes,
    }


def _show(figures: list[dict[str, Any]]) -> None:
    print_table(_HEADINGS, map(_row, figures), unless_empty="TEAM")


def _row(each: dict[str, Any]) -> tuple[str, ...]:
    memory = f"{rounded_size(each['memory_bytes'])} / {rounded_size(each['memory_limit_bytes'])}"
    command = printable(shlex.join(each["command"]))[:_COMMAND_WIDTH]
    counts = (f"{each['cpus']:.0%}", memory, f"{each['tasks']}", f"{each['egress_denied']}")
    return (
        each["id"],
        each["team"] or "-",
        each["agent"] or "-",
        each["state"],
        *counts,
        command or "-",
    )
