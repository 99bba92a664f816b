"""Prints nodes, and their teams' use of their quotas, for people to read."""

from collections.abc import Callable

import click

from nodeagent.cli.display.tables import print_table
from nodeagent.model.errors import printable
from nodeagent.model.status import NodeInfo, TeamUse
from nodeagent.model.units import rounded_size


def print_nodes(nodes: dict[str, NodeInfo]) -> None:
    def row(address: str, info: NodeInfo) -> tuple[str, ...]:
        load = _load(info.capacity.sandboxes, info.capacity.max_sandboxes, info.capacity.waiting)
        return address, printable(info.name), info.version, load, printable(_state_of(info))

    headings = ("ADDRESS", "NAME", "VERSION", "SANDBOXES", "STATE")
    print_table(headings, (row(*each) for each in nodes.items()))


def print_teams(nodes: dict[str, NodeInfo]) -> None:
    def row(team: TeamUse, node: NodeInfo) -> tuple[str, ...]:
        return (
            printable(team.name),
            printable(node.name),
            _load(team.sandboxes, team.max_sandboxes, team.waiting),
            _share(team.memory_bytes, team.max_memory_bytes, rounded_size),
            _share(team.disk_bytes, team.max_disk_bytes, rounded_size),
        )

    if rows := sorted(row(team, node) for node in nodes.values() for team in node.teams):
        click.echo()
        print_table(("TEAM", "NODE", "SANDBOXES", "MEMORY", "DISK"), rows)


def _state_of(info: NodeInfo) -> str:
    halted = f"halted: {info.halt.reason}" if info.halt else ""
    states = ("cordoned" * info.cordoned, "draining" * info.draining, halted)
    return ", ".join(filter(None, states)) or "ready"


def _load(sandboxes: int, most: int | None, waiting: int) -> str:
    return _share(sandboxes, most, str) + (f", {waiting} waiting" if waiting else "")


def _share(used: int, most: int | None, spell: Callable[[int], str]) -> str:
    return spell(used) if most is None else f"{spell(used)} of {spell(most)}"
