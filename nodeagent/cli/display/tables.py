"""Prints tables and ages for people to read."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta

_NEVER_WRAP = 10_000


def age_of(moment: datetime) -> str:
    return _in_one_unit(datetime.now(UTC) - moment)


def time_until(moment: datetime) -> str:
    """A little is added, so that what was just set to 7d does not show as 6d."""
    left = moment - datetime.now(UTC)
    return _in_one_unit(left + min(left / 100, timedelta(minutes=10)))


def _in_one_unit(span: timedelta) -> str:
    seconds = max(int(span.total_seconds()), 0)
    units = (("d", 86400), ("h", 3600), ("m", 60))
    return next(
        (f"{seconds // size}{unit}" for unit, size in units if seconds >= size), f"{seconds}s"
    )


def print_table(
    headings: Sequence[str] | None, rows: Iterable[Sequence[str]], unless_empty: str = ""
) -> None:
    """`unless_empty` has the headings of the columns to leave out if they hold only dashes."""
    # Loaded here, because `run` should not pay for it.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    for heading in unless_empty.split():
        assert headings
        rows, at = [*rows], headings.index(heading)
        if all(row[at] == "-" for row in rows):
            headings, *rows = ([*row[:at], *row[at + 1 :]] for row in (headings, *rows))
    table = Table(*headings or (), box=None, pad_edge=False, show_header=bool(headings))
    for row in rows:
        table.add_row(*map(Text, row))  # As Text, so that no one's words are read as markup.
    console = Console(width=_NEVER_WRAP)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
