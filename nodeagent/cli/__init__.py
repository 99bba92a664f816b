"""This package is the `nodeagent` command line. It reaches a node only through the client.

    commands/       most commands, with a module for each subject
    code/           `nodeagent code`
    node.py         `nodeagent serve`; forking.py starts that as a private node
    context.py      what all commands share; spec_flags.py has the flags that make a spec
    console.py      joins the terminal to a command; approvals.py asks about a harness's tools
    suggesting.py   finds the rules that would have allowed what was denied
    display/        prints tables, patches and conversations

A command's module is imported only when it is run.
"""

import importlib
import os
import signal
import sys

import click

import nodeagent
from nodeagent.cli.context import Options, read_time, say
from nodeagent.model.errors import NodeagentError
from nodeagent.model.status import EXIT_FAILED

_MODULES = {
    "agents": ["agent"],
    "audit": ["audit"],
    "changes": ["changes"],
    "doctor": ["doctor"],
    "gateway": ["gateway"],
    "images": ["image"],
    "mcp": ["mcp"],
    "nodes": ["completion", "cordon", "halt", "nodes", "uncordon"],
    "plan": ["plan"],
    "policy": ["policy"],
    "port_forward": ["port-forward"],
    "processes": ["attach", "kill", "ps"],
    "running": ["exec", "run"],
    "sandboxes": ["cp", "inspect", "logs", "ls", "pause", "set-timeout", "stop", "unpause"],
    "sessions": ["history", "session"],
    "snapshots": ["hibernate", "snapshot"],
    "top": ["top"],
    "turn": ["turn"],
    "usage": ["usage"],
    "workspaces": ["workspace"],
}
_MODULE_OF = {"code": "code", "serve": "node"} | {
    name: f"commands.{module}" for module, names in _MODULES.items() for name in names
}


class _Commands(click.Group):
    """This group imports only the command that is run, which keeps start-up short."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULE_OF)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # For an unknown name all are loaded, so that click can suggest the nearest.
        for name in [cmd_name] if cmd_name in _MODULE_OF else _MODULE_OF:
            found = vars(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}")).values()
            self.add_command(
                next(c for c in found if isinstance(c, click.Command) and c.name == name)
            )
        return self.commands.get(cmd_name)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option(
    "--config",
    metavar="FILE",
    envvar="NODEAGENT_CONFIG",
    type=click.Path(),
    help="The node's config. Also NODEAGENT_CONFIG.",
)
@click.option(
    "--address",
    metavar="ADDRESS",
    envvar="NODEAGENT_ADDRESS",
    help="unix:PATH or HOST:PORT; for many nodes, a list or a name. Also NODEAGENT_ADDRESS.",
)
@click.option("--tls-cert", "cert", metavar="FILE", help="Yours. Also NODEAGENT_TLS_CERT.")
@click.option("--tls-key", "key", metavar="FILE", help="Its key. Also NODEAGENT_TLS_KEY.")
@click.option("--tls-ca", "ca", metavar="FILE", help="The nodes' CA. Also NODEAGENT_TLS_CA.")
@click.option("--tls-server-name", "server_name", metavar="NAME", help="If it is not the HOST.")
@click.option(
    "--reconnect", metavar="TIME", help="How long a command that reads waits for a lost node."
)
@click.version_option(nodeagent.__version__, message="%(prog)s %(version)s")
@click.pass_context
def cli(
    context: click.Context,
    /,
    config: str | None,
    address: str | None,
    reconnect: str | None,
    **tls: str | None,
) -> None:
    """Run untrusted commands in sandboxes.

    With no address, a command uses the node at the configured or default socket. If none answers,
    it starts a private one for as long as it runs.

    \b
    Examples:
      nodeagent code claude
      nodeagent run -- uname -a
      nodeagent run --workspace ~/repo --allow api.example.com --memory 1Gi -- make test
      nodeagent doctor
    """
    options = context.ensure_object(Options)
    options.config, options.address, options.tls = config, address, tls
    options.reconnect = None if reconnect is None else read_time(reconnect, "--reconnect")
    options.command = context.invoked_subcommand


def main() -> int:
    # gRPC's core would otherwise write its own notes among the command's standard error.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # A closed standard stream would give its number to the next descriptor that is opened.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
        setattr(sys, ("stdin", "stdout", "stderr")[spare], open(spare, "w" if spare else "r"))  # noqa: SIM115
    os.close(spare)
    options = Options()
    try:
        return cli.main(prog_name="nodeagent", standalone_mode=False, obj=options) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else "nodeagent"
        say(f"{error.format_message().removesuffix('.')}; see `{where} --help`")
        status = 2
    except (click.Abort, KeyboardInterrupt):
        return 128 + signal.SIGINT
    except NodeagentError as error:
        say(str(error))
        status = 1
    except OSError as error:
        say(str(error))
        status = 1
    except Exception as error:
        if os.environ.get("NODEAGENT_DEBUG"):
            raise
        say(f"{type(error).__name__}: {error} (NODEAGENT_DEBUG=1 shows where)")
        status = 1
    # Any other status could be mistaken for the command's own.
    return EXIT_FAILED if options.command in ("run", "exec", "attach", "code") else status
