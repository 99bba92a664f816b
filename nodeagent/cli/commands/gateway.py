"""The `gateway` command. The server loads only when it is run, since it needs an extra."""

import asyncio
import logging

import click

from nodeagent.cli.context import Options, pass_options, require_extra, say


@click.command()
@click.option("-f", "--file", metavar="FILE", required=True, help="The gateway's config.")
@pass_options
def gateway(options: Options, /, file: str) -> None:
    """Serve OpenAI's Responses API and E2B's API over HTTP, as a client of the nodes.

    \b
    Examples:
      nodeagent gateway -f gateway.yaml
      nodeagent --address nodes.example.com:7443 gateway -f gateway.yaml
    """
    with require_extra("gateway"):
        from nodeagent.gateway.server import Server
    from nodeagent.client.asynchronous import AsyncClient

    logging.basicConfig(format="nodeagent: %(message)s")
    logging.getLogger("nodeagent.gateway").setLevel(logging.INFO)
    server = Server(file)
    found = options.find(may_start=True)
    if found.private:
        say("no node answers, so this uses a private one, which ends when the gateway does")
    asyncio.run(server.serve(AsyncClient(found, reconnect=options.reconnect)))
