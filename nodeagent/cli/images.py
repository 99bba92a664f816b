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
from nodeagent.cli.tables import age_of, print_table
from nodeagent.client.outcomes import require_imported, require_removed
from nodeagent.model.errors import NodeagentError, UnavailableError
from nodeagent.model.images import ImageInfo, ImportProgress
from nodeagent.model.units import rounded_size


@click.group()
def image() -> None:
    """Import, list and remove images.

    \b
    Example:
      docker save -o python.tar python:3.13 && nodeagent image import python.tar python-3.13
    """


@image.command("import")
@json_flag
@click.argument("file", type=click.Path())
@click.argument("name")
@pass_options
def import_(options: Options, file: str, name: str, as_json: bool) -> int:
    """Check and unpack an OCI or `docker save` archive, onto each volume.

    \b
    Example:
      nodeagent image import python.tar python-3.13
    """
    with options.connect(may_start=True) as node, _showing_progress() as show:
        outcomes = node.import_image_on_each(file, name, show)
    if len(outcomes) == 1:
        imported = require_imported(outcomes)
        print_json(imported) if as_json else click.echo(imported.digest)
        return 0
    made = next((each for each in outcomes.values() if isinstance(each, ImageInfo)), None)
    if as_json:
        print_json((plain(made) or {}) | {"nodes": _by_node(outcomes, "imported")})
    else:
        _say_each(outcomes, "imported")
        click.echo(made.digest if made else "", nl=bool(made))
    return _status(lambda: require_imported(outcomes), as_json)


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
        rows = (
            (i.name, i.digest[:19], rounded_size(i.size_bytes), age_of(i.imported)) for i in found
        )
        print_table(("NAME", "DIGEST", "SIZE", "IMPORTED"), rows)

    with options.connect(may_start=True) as node:
        show_listing(node.images, print_json if as_json else show)


@image.command()
@json_flag
@click.argument("name")
@pass_options
def rm(options: Options, name: str, as_json: bool) -> int:
    """Remove an image that no sandbox uses, from each volume.

    \b
    Example:
      nodeagent image rm python-3.13
    """
    with options.connect(may_start=True) as node:
        outcomes = node.delete_image_on_each(name)
    if as_json:
        print_json({"name": name, "nodes": _by_node(outcomes, "removed")})
    elif len(outcomes) > 1:
        _say_each(outcomes, "removed")
    return _status(lambda: require_removed(outcomes), as_json or len(outcomes) == 1)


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
    """Shows progress in one line on a terminal, and elsewhere in a line for each quarter."""
    is_terminal, shown = sys.stderr.isatty(), [""]

    def show(progress: ImportProgress) -> None:
        percent = 100 * progress.done_bytes // max(progress.total_bytes, 1)
        percent -= 0 if is_terminal else percent % 25
        line = f"{progress.step} {rounded_size(progress.total_bytes)}: {percent}%"
        if line != shown[0]:
            say(line.ljust(30 * is_terminal), end="\r" if is_terminal else "\n")
            shown[0] = line

    try:
        yield show
    finally:
        click.echo(err=True, nl=is_terminal)
