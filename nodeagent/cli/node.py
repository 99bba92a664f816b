"""The `serve` command, which is the only one that runs the supervisor and not a client."""

import gc
import json
import os
import re

import click

from nodeagent.cli.context import Options, pass_options
from nodeagent.client.discovery import ADDITIONS_VARIABLE, HOW_TO_INSTALL_A_NODE, can_run_a_node
from nodeagent.model import locations
from nodeagent.model.config import ApiAddress, Config, load_config
from nodeagent.model.decode import decode
from nodeagent.model.errors import HostError, NodeagentError

_IMPORTED_OBJECTS = 300_000
"""A whole node's imports make fewer than this and no garbage, so a collection would be wasted."""


@click.command()
@click.option("--private", is_flag=True, hidden=True)
@click.option(
    "--workstation", is_flag=True, help="Allow what a private node does, such as any --workspace."
)
@pass_options
def serve(options: Options, private: bool, workstation: bool) -> None:
    """Run the supervisor. SIGTERM lets commands finish first, and Ctrl-C does not.

    It listens on the config's `listen` and on --address; with neither, on the default socket.

    \b
    Examples:
      nodeagent serve --workstation
      nodeagent --config /etc/nodeagent/config.yaml serve
    """
    if not can_run_a_node():
        raise HostError(HOW_TO_INSTALL_A_NODE)
    gc.set_threshold(_IMPORTED_OBJECTS)  # The supervisor lowers it once it is ready.
    from nodeagent.supervisor.main import serve

    try:
        _require_system_calls()
        config = load_config(options.config)
        if private and (added := json.loads(os.environ.get(ADDITIONS_VARIABLE, "{}"))):
            config = config.with_additions(decode(Config, added))
        path = os.path.abspath(options.config) if options.config else ""
        addresses = _addresses(options, config, private)
        serve(config, path, addresses, private=private, workstation=workstation)
    except NodeagentError as error:
        if re.split(r"[.\[]", error.field)[0] in Config.__struct_fields__:
            error.source = options.config or ""
        if not private:
            raise
        said = {name: getattr(error, name) for name in ("reason", "message", "field", "source")}
        print(json.dumps(said), flush=True)


def _require_system_calls() -> None:
    if lacked := [name for name in ("memfd_create", "pidfd_open") if not hasattr(os, name)]:
        raise HostError(
            f"this Python was built without os.{lacked[0]}, which a node needs; "
            "install nodeagent with your distribution's python3"
        )


def _addresses(options: Options, config: Config, private: bool) -> list[ApiAddress]:
    addresses = [] if private else list(config.listen)
    if options.address:
        addresses.append(decode(ApiAddress, options.address, field="address", base=os.getcwd()))
    return list(dict.fromkeys(addresses)) or [locations.default_address()]
