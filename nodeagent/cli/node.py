"""`serve`, and shell completion."""

import json
import os
import re

import click
from click.shell_completion import get_completion_class

from nodeagent.cli.context import Options, pass_options
from nodeagent.model import locations
from nodeagent.model.config import ApiAddress, Config, load_config
from nodeagent.model.decode import decode
from nodeagent.model.errors import NodeagentError


@click.command()
@click.option("--private", is_flag=True, hidden=True)
@pass_options
def serve(options: Options, private: bool) -> None:
    """Run the supervisor until SIGTERM or Ctrl-C, which stops its sandboxes.

    It listens on the config's `listen` and on --address; with neither, on the default socket.

    \b
    Examples:
      nodeagent serve
      nodeagent --config /etc/nodeagent/config.yaml serve
    """
    from nodeagent.server.main import serve

    try:
        config = load_config(options.config)
        path = os.path.realpath(options.config) if options.config else ""
        serve(config, path, _addresses(options, config, private), private=private)
    except NodeagentError as error:
        if re.split(r"[.\[]", error.field)[0] in Config.__struct_fields__:
            error.source = options.config or ""
        if not private:
            raise
        print(json.dumps({"reason": error.reason, **vars(error)}), flush=True)


def _addresses(options: Options, config: Config, private: bool) -> list[ApiAddress]:
    addresses = [] if private else list(config.listen)
    if options.address:
        addresses.append(decode(ApiAddress, options.address, field="address", base=os.getcwd()))
    return list(dict.fromkeys(addresses)) or [locations.default_address()]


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
