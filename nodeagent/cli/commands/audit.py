"""The `audit` commands, which read the audit trail and verify it."""

import json
from typing import Any

import click

from nodeagent.cli.context import (
    Options,
    json_flag,
    label_filter,
    pass_options,
    print_json,
    read_moment,
    say,
)
from nodeagent.model.errors import printable
from nodeagent.model.governance import EVENT_PREFIX
from nodeagent.model.hosts import join_port
from nodeagent.model.units import Duration


@click.group(invoke_without_command=True)
@click.option("--sandbox", metavar="ID", default="", help="Only this sandbox's rows.")
@click.option("--agent", metavar="NAME", default="", help="Only this agent's.")
@click.option("--event", "events", metavar="NAME", multiple=True, help="Like launch. Repeats.")
@label_filter
@click.option("--since", metavar="TIME", help="Like 2026-01-31T12:00Z, or 2h for two hours ago.")
@click.option("--until", metavar="TIME", help="The same.")
@click.option("-f", "--follow", is_flag=True, help="Go on as rows are written.")
@json_flag
@pass_options
def audit(
    options: Options, /, since: str | None, until: str | None, as_json: bool, **wanted: Any
) -> None:
    """Print the audit trail of every node on the volume, oldest first.

    \b
    Examples:
      nodeagent audit --agent helper --since 1h
      nodeagent audit --event egress.deny --follow --json
      nodeagent audit verify
    """
    if click.get_current_context().invoked_subcommand:
        if any([since, until, *wanted.values()]):
            raise click.UsageError("verify checks the whole trail, and takes no filter")
        return
    wanted |= {"since": read_moment(since, "--since"), "until": read_moment(until, "--until")}
    with options.connect(may_start=True) as node:
        for row in node.audit(**wanted):
            click.echo(json.dumps(row, separators=(",", ":")) if as_json else printable(_line(row)))


@audit.command()
@json_flag
@pass_options
def verify(options: Options, as_json: bool) -> int:
    """Check every hash. The exit status is 1 if a row was changed, removed or moved.

    \b
    Example:
      nodeagent audit verify
    """
    with options.connect(may_start=True, governs=True) as node:
        found = node.verify_audit()
    parent = click.get_current_context().parent
    if as_json or (parent and parent.params["as_json"]):
        print_json(found)
    elif not found.problems:
        chains = f"{found.chains:,} chain{'s' * (found.chains != 1)}"
        click.echo(f"{found.rows:,} rows in {chains} are whole; digest {found.digest}")
    for problem in found.problems:
        say(problem)
    return int(bool(found.problems))


def _line(row: dict[str, Any]) -> str:
    from nodeagent.client.calls import as_typed

    event = row["event"].removeprefix(EVENT_PREFIX)
    words = [
        row.get("call") or row.get("target"),
        "lifted" * bool(row.get("lifted")) or "loosened" * bool(row.get("weakening")),
        row.get("host") and join_port(row["host"], row["port"] or None),
        row.get("secret") or (row.get("session") if event == "session.delete" else None),
        "woken" * bool(row.get("woken")),
        as_typed(row.get("command", ()))[:200],
        *(
            f"{key} {row[key]}"
            for key in ("upload", "download", "port_forward", "signal", "process")
            if key in row
        ),
        " ".join(row[key] for key in ("file", "path", "to") if "file" in row and key in row),
        row.get("snapshot"),
        f"in {Duration(row['timeout_seconds'])}" if "timeout_seconds" in row else None,
        row.get("reason"),
        f"({row['exit_code']})" if "exit_code" in row else None,
        f"x{row['count']:,}" if row.get("count", 1) > 1 else None,
    ]
    who = f"{row['sandbox'] or '-':12} {row['agent'] or '-'} {row['actor'] or '-'}"
    return f"{row['time'][:19]}Z {event:17} {who}  {' '.join(map(str, filter(None, words)))}"
