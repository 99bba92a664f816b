"""The `image` commands, for the root filesystems that a node has."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping

import click

from nodeagent.cli.context import (
    Options,
    json_flag,
    pass_options,
    plain,
    print_json,
    say,
    show_listing,
)
from nodeagent.cli.display.tables import age_of, print_table
from nodeagent.client.outcomes import require_imported, require_removed
from nodeagent.model.errors import NodeagentError, UnavailableError
from nodeagent.model.images import ImageInfo, ImportProgress
from nodeagent.model.units import rounded_size

_team_flag = click.option(
    "--team",
    default="",
    metavar="TEAM",
    help="The image is this team's. A caller who governs only one team need not name it.",
)


@click.group()
def image() -> None:
    """Import, pull, list and remove images.

    \b
    Example:
      docker save -o python.tar python:3.13 && nodeagent image import python.tar python-3.13
    """


@image.command("import")
@_team_flag
@json_flag
@click.argument("file", type=click.Path())
@click.argument("name")
@pass_options
def import_(options: Options, file: str, name: str, team: str, as_json: bool) -> int:
    """Check and unpack an OCI or `docker save` archive, onto each volume.

    \b
    Example:
      nodeagent image import python.tar python-3.13
    """
    with options.connect(may_start=True) as node, _showing_progress() as show:
        outcomes = node.import_image_on_each(file, name, show, team=team)
    return _report_stored(outcomes, "imported", as_json)


@image.command()
@_team_flag
@json_flag
@click.argument("ref")
@click.argument("name", default="")
@pass_options
def pull(options: Options, ref: str, name: str, team: str, as_json: bool) -> int:
    """Pull an image from a registry that the node's config lists, onto each volume.

    REF has a tag or a digest. The image is stored as NAME, or else as REF.

    \b
    Example:
      nodeagent image pull registry.example.com/python:3.13 python-3.13
    """
    with options.connect(may_start=True) as node, _showing_progress() as show:
        outcomes = node.pull_image_on_each(ref, name, show, team=team)
    return _report_stored(outcomes, "pulled", as_json)


@image.command()
@json_flag
@pass_options
def ls(options: Options, as_json: bool) -> None:
    """List images.

    \b
    Example:
      nodeagent image ls
    """

    def show(found: list[ImageInfo]) -> None:
        rows = [
            (i.name, i.digest[:19], rounded_size(i.size_bytes), age_of(i.imported), i.team or "-")
            for i in found
        ]
        heads = ("NAME", "DIGEST", "SIZE", "IMPORTED", "TEAM")
        end = None if any(each.team for each in found) else -1
        print_table(heads[:end], (row[:end] for row in rows))

    with options.connect(may_start=True) as node:
        show_listing(node.images, print_json if as_json else show)


@image.command()
@_team_flag
@json_flag
@click.argument("name")
@pass_options
def rm(options: Options, name: str, team: str, as_json: bool) -> int:
    """Remove an image that no sandbox uses, from each volume.

    \b
    Example:
      nodeagent image rm python-3.13
    """
    with options.connect(may_start=True) as node:
        outcomes = node.delete_image_on_each(name, team=team)
    if as_json:
        print_json({"name": name, "nodes": _by_node(outcomes, "removed")})
    elif len(outcomes) > 1:
        _say_each(outcomes, "removed")
    return _status(lambda: require_removed(outcomes), as_json or len(outcomes) == 1)


def _report_stored(
    outcomes: Mapping[str, ImageInfo | NodeagentError], done: str, as_json: bool
) -> int:
    if len(outcomes) == 1:
        stored = require_imported(outcomes)
        print_json(stored) if as_json else click.echo(stored.digest)
        return 0
    made = next((each for each in outcomes.values() if isinstance(each, ImageInfo)), None)
    if as_json:
        print_json((plain(made) or {}) | {"nodes": _by_node(outcomes, done)})
    else:
        _say_each(outcomes, done)
        click.echo(made.digest if made else "", nl=bool(made))
    return _status(lambda: require_imported(outcomes, done), as_json)


def _by_node(outcomes: Mapping[str, object], done: str) -> dict[str, dict[str, object]]:
    return {
        node: {done: False, "reason": each.reason, "message": str(each)}
        if isinstance(each, NodeagentError)
        else {done: True}
        for node, each in outcomes.items()
    }


def _say_each(outcomes: Mapping[str, object], done: str) -> None:
    for node, each in outcomes.items():
        is_silent = isinstance(each, UnavailableError)
        told = each if isinstance(each, NodeagentError) else done
        say(f"{node} did not answer: {told}" if is_silent else f"{node}: {told}")


def _status(require_success: Callable[[], object], is_untold: bool) -> int:
    try:
        require_success()
    except NodeagentError:
        if is_untold:
            raise
        return 1
    return 0


@contextlib.contextmanager
def _showing_progress() -> Iterator[Callable[[ImportProgress], None]]:
    """Shows progress in one line on a terminal, and elsewhere in a line for each quarter.

    Where the total is not known, that is a line each time that the amount has doubled.
    """
    is_terminal, shown = sys.stderr.isatty(), [""]

    def show(progress: ImportProgress) -> None:
        percent = 100 * progress.done_bytes // max(progress.total_bytes, 1)
        percent -= 0 if is_terminal else percent % 25
        line = f"{progress.step} {rounded_size(progress.total_bytes)}: {percent}%"
        if not progress.total_bytes:
            done = progress.done_bytes
            done = done if is_terminal else 1 << done.bit_length() >> 1
            line = progress.step + (f": {rounded_size(done)}" if done else "")
        if line != shown[0]:
            say(line.ljust(30 * is_terminal), end="\r" if is_terminal else "\n")
            shown[0] = line

    try:
        yield show
    finally:
        click.echo(err=True, nl=is_terminal)
