"""The `mcp` command, which gives an assistant a sandbox."""

import contextlib
import functools
import sys

import click

from nodeagent.cli.context import Options, pass_options, require_extra, say, wait_for_room_flag
from nodeagent.cli.spec_flags import SpecFlags, spec_flags


@click.command()
@spec_flags
@wait_for_room_flag
@pass_options
def mcp(options: Options, flags: SpecFlags, wait_for_room: float) -> None:
    """Give an assistant a sandbox, as an MCP server on standard input and output.

    Its tools run commands, and read, write and list files. None can change the spec. The sandbox
    ends when this command does. An assistant's own settings start it.

    \b
    Examples:
      claude mcp add sandbox -- nodeagent mcp --allow pypi.example.com
      codex mcp add sandbox -- nodeagent mcp -f ~/sandbox.yaml --workspace ~/repo
    """
    found = options.find(may_start=True)  # A private node starts while the SDK is loaded.
    with contextlib.closing(found):
        with require_extra("mcp"):
            from nodeagent.integrations.mcp.server import serve
        import asyncio

        from nodeagent.client.asynchronous import AsyncClient
        from nodeagent.integrations.mcp.keeper import Launch, SandboxKeeper

        connect = functools.partial(AsyncClient, reconnect=options.reconnect)

        if sys.stdin.isatty():
            say("this waits for an MCP client on standard input; see `nodeagent mcp --help`")
        launch = Launch(flags.spec, **flags.identity, wait_for_room=wait_for_room)
        new_node = functools.partial(connect, config=options.config) if found.private else None
        asyncio.run(serve(SandboxKeeper(connect(found), launch, _log, new_node)))


def _log(text: str) -> None:
    with contextlib.suppress(OSError):  # A client that has died no longer reads these.
        say(text)
