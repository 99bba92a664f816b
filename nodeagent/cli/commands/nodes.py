"""The commands that list, cordon and halt nodes, and shell completion."""

from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import get_completion_class

from nodeagent.cli.context import Options, json_flag, pass_options, print_json, say, show_listing
from nodeagent.cli.display.node_tables import print_nodes, print_teams
from nodeagent.model.status import NodeInfo


@click.command()
@click.option("--reason", metavar="TEXT", required=True, help="Why, for the audit trail.")
@click.option("--lift", is_flag=True, help="End the halt.")
@json_flag
@pass_options
def halt(options: Options, reason: str, lift: bool, as_json: bool) -> None:
    """Cut all egress, kill every sandbox, and refuse launches, on every node of the volume.

    \b
    Examples:
      nodeagent halt --reason 'a key has leaked'
      nodeagent halt --lift --reason 'the key is revoked'
    """

    def show(stopped: int | None) -> None:
        if as_json:
            print_json({"halted": not lift, "stopped": stopped or 0})
        else:
            say("the halt is lifted" if lift else f"halted; sandboxes killed: {stopped}")

    with options.connect(may_start=True, governs=True) as node:
        if lift:
            node.lift(reason)
            show(None)
        else:
            show_listing(lambda: node.halt(reason), show)


@click.command()
@json_flag
@pass_options
def nodes(options: Options, as_json: bool) -> None:
    """List the nodes that the address stands for, and what each team uses of its quota.

    \b
    Example:
      nodeagent --address nodeagent.example.com:7443 nodes
    """

    def show(found: dict[str, NodeInfo]) -> None:
        print_nodes(found)
        print_teams(found)
        for info in found.values():
            for warning in info.warnings:
                say(f"warning: {info.name}: {warning}")

    with options.connect(may_start=False, must_stay=True) as node:
        show_listing(node.nodes, print_json if as_json else show)


def _choosing_nodes(command: Callable[..., None]) -> Callable[..., None]:
    for parameter in (
        pass_options,
        click.argument("node", metavar="[NODE]", required=False),
        json_flag,
        click.option("--all", "every", is_flag=True, help="Every node behind the address."),
        click.option("--reason", metavar="TEXT", default="", help="Why, for the audit trail."),
    ):
        command = parameter(command)
    return command


@click.command()
@_choosing_nodes
def cordon(options: Options, /, **given: Any) -> None:
    """Make a node take no new sandbox, while those that it has carry on.

    If the address stands for several nodes, give the name or address of one, or --all.

    \b
    Examples:
      nodeagent cordon --reason 'kernel upgrade'
      nodeagent --address nodeagent.example.com:7443 cordon worker-3
    """
    _set_cordoned(options, True, **given)


@click.command()
@_choosing_nodes
def uncordon(options: Options, /, **given: Any) -> None:
    """Let a cordoned node take new sandboxes again.

    If the address stands for several nodes, give the name or address of one, or --all.

    \b
    Example:
      nodeagent --address nodeagent.example.com:7443 uncordon worker-3
    """
    _set_cordoned(options, False, **given)


def _set_cordoned(
    options: Options, cordoned: bool, node: str | None, every: bool, reason: str, as_json: bool
) -> None:
    if node == "":  # As from an unset variable.
        raise click.UsageError("NODE is empty; give a name", click.get_current_context())
    with options.connect(may_start=False, must_stay=True) as client:
        change = client.cordon if cordoned else client.uncordon
        show_listing(
            lambda: change(reason, node=node or "", all=every),
            print_json if as_json else print_nodes,
        )


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags and sandbox ids.

    \b
    Examples:
      eval "$(nodeagent completion bash)"
      nodeagent completion fish > ~/.config/fish/completions/nodeagent.fish
    """
    script = get_completion_class(shell)
    assert script
    click.echo(script(context.find_root().command, {}, "nodeagent", "_NODEAGENT_COMPLETE").source())
