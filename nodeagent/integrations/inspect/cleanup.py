"""`inspect sandbox cleanup nodeagent [ID]`, which stops what runs have left on a node."""

from collections import defaultdict

import click

from nodeagent import AsyncClient
from nodeagent.integrations.inspect import labels
from nodeagent.integrations.inspect.run import CLEANUP_COMMAND, require_asyncio
from nodeagent.model.errors import NodeagentError, NotFoundError, printable, quoted
from nodeagent.model.status import SandboxInfo

_NO_NODE = (
    "no node is running here, and a private one ends with its run; if the run had "
    "NODEAGENT_ADDRESS or NODEAGENT_CONFIG, set the same"
)


async def clean_up(wanted: str | None) -> None:
    """`wanted` is the id of a run or of one of its sandboxes."""
    try:
        require_asyncio()
        async with AsyncClient() as node:
            found = [each for each in await node.sandboxes() if labels.RUN in each.labels]
            if not found and await node.has_private_node():
                if wanted is not None:
                    raise NotFoundError(_NO_NODE)
                _say(f"Nothing was stopped: {_NO_NODE}.")
            elif wanted is None:
                await _stop_abandoned(node, found)
            else:
                await _stop_named(node, found, wanted)
    except NodeagentError as error:
        raise click.ClickException(printable(f"nodeagent: {error}")) from None


async def _stop_named(node: AsyncClient, found: list[SandboxInfo], wanted: str) -> None:
    if any(each.id == wanted for each in found):
        await node.sandbox(wanted).stop(0)
        _say(f"Stopped sandbox {wanted}.")
    elif any(each.labels[labels.RUN] == wanted for each in found):
        await _stop_run(node, {labels.RUN: wanted})
    else:
        raise NotFoundError(f"Inspect has no run or sandbox {quoted(wanted)} on this node")


async def _stop_abandoned(node: AsyncClient, found: list[SandboxInfo]) -> None:
    runs = defaultdict[tuple[str, ...], int](int)
    for each in found:
        marks = (labels.RUN, labels.OWNER, labels.PID_NAMESPACE, labels.PROCESS)
        runs[tuple(each.labels.get(mark, "") for mark in marks)] += 1
    if not runs:
        _say("Inspect has no sandboxes on this node.")
    for (run, owner, namespace, process), count in runs.items():
        if owner != labels.owner():
            why = f"belongs to {owner or 'someone else'}"
        elif namespace != labels.pid_namespace():
            why = "was started in another container, and may still be going"
        elif labels.is_alive(process):
            why = f"is still going, in process {process.partition('@')[0]}"
        else:
            await _stop_run(node, {labels.RUN: run, labels.OWNER: owner})
            continue
        _say(f"Left {_sandboxes(count)} of run {run}, which {why}.")
        if run.isalnum():  # Any caller can write a label, and this line is for pasting.
            _say(f"  To stop that run's too: {CLEANUP_COMMAND} {run}")


async def _stop_run(node: AsyncClient, marks: dict[str, str]) -> None:
    stopped = await node.stop(labels=marks, grace=0)
    _say(f"Stopped {_sandboxes(len(stopped))} of run {marks[labels.RUN]}.")


def _sandboxes(count: int) -> str:
    return "1 sandbox" if count == 1 else f"{count} sandboxes"


def _say(text: str) -> None:
    click.echo(printable(text))
