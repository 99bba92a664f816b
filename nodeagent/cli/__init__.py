"""The command line: commands and their output. It knows a node only through the client."""

import os
import signal
import sys

import click

import nodeagent
from nodeagent.cli import (
    agents,
    audit,
    images,
    node,
    plan,
    policy,
    port_forward,
    running,
    sandboxes,
    sessions,
    top,
    turn,
)
from nodeagent.cli.context import Options, say
from nodeagent.cli.doctor import doctor
from nodeagent.model.errors import NodeagentError
from nodeagent.model.status import EXIT_FAILED


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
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
@click.version_option(nodeagent.__version__, message="%(prog)s %(version)s")
@click.pass_context
def cli(
    context: click.Context, /, config: str | None, address: str | None, **tls: str | None
) -> None:
    """Run untrusted commands in sandboxes.

    With no address, a command uses the node at the configured or default socket. If none answers,
    it starts a private one for as long as it runs.

    \b
    Examples:
      nodeagent run -- uname -a
      nodeagent run --workspace ~/repo --allow api.example.com --memory 1Gi -- make test
      nodeagent doctor
    """
    options = context.ensure_object(Options)
    options.config, options.address, options.tls = config, address, tls
    options.command = context.invoked_subcommand


for _command in (
    running.run,
    running.exec_,
    sandboxes.ls,
    sandboxes.inspect,
    sandboxes.logs,
    sandboxes.stop,
    sandboxes.pause,
    sandboxes.unpause,
    sandboxes.cp,
    top.top,
    agents.agent,
    audit.audit,
    images.image,
    node.halt,
    node.nodes,
    port_forward.port_forward,
    turn.turn,
    sessions.history,
    sessions.session,
    plan.plan,
    policy.policy,
    node.serve,
    node.completion,
    doctor,
):
    cli.add_command(_command)


def main() -> None:
    # gRPC's core would otherwise write its own notes among the command's standard error.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # A closed standard stream would give its number to the next descriptor that is opened.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
        setattr(sys, ("stdin", "stdout", "stderr")[spare], open(spare, "w" if spare else "r"))  # noqa: SIM115
    os.close(spare)
    options = Options()
    try:
        sys.exit(cli.main(prog_name="nodeagent", standalone_mode=False, obj=options))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else "nodeagent"
        say(f"{error.format_message().removesuffix('.')}; see `{where} --help`")
        status = 2
    except (click.Abort, KeyboardInterrupt):
        sys.exit(128 + signal.SIGINT)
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
    sys.exit(EXIT_FAILED if options.command in ("run", "exec") else status)
