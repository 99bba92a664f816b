"""The `code` command and its flags. The rest loads only where a node can run."""

from typing import Any

import click

from nodeagent.cli.context import Options, pass_options, say
from nodeagent.cli.spec_flags import SpecFlags, spec_flags
from nodeagent.client.discovery import HOW_TO_INSTALL_A_NODE, can_run_a_node
from nodeagent.model.errors import HostError

_HARNESSES = ("claude", "codex", "gemini", "opencode")


@click.command()
@spec_flags
@click.option(
    "--allow-mirrors", is_flag=True, help="Allow the hosts that your pip, npm and git use."
)
@click.option(
    "--unguard", metavar="GLOB", multiple=True, help="Do not hide or protect this unasked. Repeats."
)
@click.option(
    "--no-review", is_flag=True, help="Do not hold writes, though --review is remembered."
)
@click.option("--remember", is_flag=True, help="Keep these flags for this project.")
@click.option("--fresh", is_flag=True, help="Start a new conversation, and do not resume the last.")
@click.option("--install", is_flag=True, help="Use the tested version, and install it if need be.")
@click.argument("harness", type=click.Choice(_HARNESSES), metavar="|".join(_HARNESSES))
@click.argument("arguments", nargs=-1, metavar="[-- ARG...]")
@pass_options
def code(options: Options, /, flags: SpecFlags, **given: Any) -> int:
    """Open a coding agent on the current directory, in a sandbox.

    The agent can change this directory and reach its model. It cannot read the usual secret files,
    change git's hooks or config, or see your key. Its conversation is kept for each directory, and
    is resumed unless you give --fresh or an ARG, which goes to the harness.

    \b
    Examples:
      nodeagent code claude
      nodeagent code codex --review
      nodeagent code gemini --max-tokens 2000000
      nodeagent code claude --allow docs.example.com --hide 'data/**' --remember
      nodeagent code claude -- --model opus
    """
    if not can_run_a_node():
        raise HostError(HOW_TO_INSTALL_A_NODE)
    if options.address:
        say(f"the agent runs on this machine, and not at {options.address}")
    from nodeagent.cli.code.run import Request, run

    spec_file = next(iter(click.get_current_context().params["file"]), None)
    return run(flags, Request(options.config, spec_file, **given))
