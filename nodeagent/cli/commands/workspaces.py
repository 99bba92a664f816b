"""The `workspace` commands, for an agent's files with no live sandbox."""

import contextlib
import os
import posixpath
import stat
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from nodeagent.cli.commands.snapshots import keep_flag
from nodeagent.cli.console import unwinding_at_signals
from nodeagent.cli.context import Options, json_flag, pass_options, print_json
from nodeagent.cli.display.tables import age_of, print_table
from nodeagent.model.errors import InvalidInputError, printable
from nodeagent.model.files import FileInfo
from nodeagent.model.units import rounded_size

if TYPE_CHECKING:
    from nodeagent.client.blocking import Files

_agent = click.argument("agent")
_session = click.option("--session", metavar="NAME", help="Use this session's home instead.")


@click.group()
def workspace() -> None:
    """Read and change an agent's files, with no live sandbox.

    \b
    Examples:
      nodeagent workspace put helper in.csv sales.csv
      nodeagent workspace get helper chart.png chart.png
    """


@contextlib.contextmanager
def _files(options: Options, agent: str, session: str | None) -> Iterator["Files"]:
    if session == "":  # As from an unset variable, when the call would land in the workspace.
        raise InvalidInputError("is empty; give a name", source="--session")
    with options.connect(may_start=True) as node:
        yield node.session(agent, session).home if session else node.workspace(agent)


@workspace.command()
@_session
@click.option("--limit", metavar="N", type=click.IntRange(0), help="List only the first N entries.")
@json_flag
@_agent
@click.argument("path", default=".")
@pass_options
def ls(
    options: Options, agent: str, path: str, session: str | None, limit: int | None, as_json: bool
) -> None:
    """List a directory, or describe a file.

    \b
    Example:
      nodeagent workspace ls helper results
    """

    def row(each: FileInfo) -> tuple[str, ...]:
        name = each.name + "/" * each.is_directory + (f" -> {each.target}" if each.target else "")
        size = "-" if each.is_directory else rounded_size(each.size)
        return f"{each.mode:04o}", size, age_of(each.modified), printable(name)

    with _files(options, agent, session) as files:
        itself = files.stat(path)
        is_directory = itself.is_directory or (itself.target and files.exists(f"{path}/."))
        found = files.list(path, limit=limit) if is_directory else [itself]
    if as_json:
        print_json(found)
    else:
        print_table(("MODE", "SIZE", "AGE", "NAME"), map(row, found))


@workspace.command()
@_session
@_agent
@click.argument("path")
@click.argument("file", default="-", type=click.Path(readable=False, allow_dash=True))
@pass_options
def get(options: Options, agent: str, path: str, file: str, session: str | None) -> None:
    """Print the file at PATH, or save it as the local FILE.

    \b
    Example:
      nodeagent workspace get helper chart.png chart.png
    """
    from nodeagent.client.saving import whole_file

    if file != "-" and os.path.isdir(file):
        file = os.path.join(file, posixpath.basename(path))
    destination = sys.stdout.buffer if file == "-" else file
    with (
        unwinding_at_signals(),
        _files(options, agent, session) as files,
        whole_file(destination, 0o666) as local,
    ):
        local.writelines(files.stream(path))


@workspace.command()
@_session
@_agent
@click.argument("path")
@click.argument("file", default="-", type=click.Path(readable=False, allow_dash=True))
@pass_options
def put(options: Options, agent: str, path: str, file: str, session: str | None) -> None:
    """Write standard input, or the local FILE, to PATH.

    \b
    Example:
      nodeagent workspace put helper in.csv sales.csv
    """
    from nodeagent.client.calls import local_errors

    if file == "-" and sys.stdin.isatty():
        raise click.UsageError("name a local FILE, or pipe one in", click.get_current_context())
    with local_errors(file), click.open_file(file, "rb") as local:
        is_program = file != "-" and os.stat(file).st_mode & stat.S_IXUSR
        if file != "-" and (path.endswith("/") or path == "."):
            path = posixpath.join(path, os.path.basename(file))
        with _files(options, agent, session) as files:
            files.write(path, local, 0o755 if is_program else None)


@workspace.command()
@click.option("-r", "--recursive", is_flag=True, help="Remove a directory with all that it holds.")
@_session
@_agent
@click.argument("path")
@pass_options
def rm(options: Options, agent: str, path: str, recursive: bool, session: str | None) -> None:
    """Remove a file, a link or an empty directory.

    \b
    Example:
      nodeagent workspace rm -r helper results
    """
    with _files(options, agent, session) as files:
        files.remove(path, recursive=recursive)


@workspace.command()
@_session
@_agent
@click.argument("path")
@pass_options
def mkdir(options: Options, agent: str, path: str, session: str | None) -> None:
    """Make a directory and its missing parents.

    \b
    Example:
      nodeagent workspace mkdir helper results
    """
    with _files(options, agent, session) as files:
        files.mkdir(path)


@workspace.command()
@_session
@_agent
@click.argument("path")
@click.argument("destination")
@pass_options
def mv(options: Options, agent: str, path: str, destination: str, session: str | None) -> None:
    """Give a file or a directory another path.

    \b
    Example:
      nodeagent workspace mv helper in.csv done/in.csv
    """
    with _files(options, agent, session) as files:
        files.move(path, destination)


@workspace.command()
@keep_flag
@json_flag
@_agent
@click.argument("name")
@pass_options
def snapshot(options: Options, agent: str, name: str, keep: str | None, as_json: bool) -> None:
    """Save a whole copy of the workspace, which no sandbox may be using.

    \b
    Example:
      nodeagent workspace snapshot helper before-turn
    """
    with options.connect(may_start=True) as node:
        info = node.workspace(agent).snapshot(name, keep=keep)
    if as_json:
        print_json(info)


@workspace.command()
@_agent
@click.argument("name")
@pass_options
def restore(options: Options, agent: str, name: str) -> None:
    """Replace the workspace with a snapshot's. No sandbox may be using it.

    \b
    Example:
      nodeagent workspace restore helper before-turn
    """
    with options.connect(may_start=True) as node:
        node.workspace(agent).restore(name)
