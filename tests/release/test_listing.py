"""The names, commands, flags and file keys of each release still work. Never edit a listing."""

import asyncio
import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from nodeagent import AsyncClient, Client, Tls
from tests.release import listing

RELEASES = sorted(Path(__file__).parent.glob("*/listing.json"))


def listing_after(change=""):
    """Lists in a process of its own, since the command's entry point alters its process."""
    program = f"import runpy\n{change}\nrunpy.run_path({listing.__file__!r}, run_name='__main__')"
    return json.loads(subprocess.check_output([sys.executable, "-c", program]))


@pytest.fixture(scope="module")
def current():
    return listing_after()


def test_all_that_was_released_still_works(current):
    assert RELEASES
    for path in RELEASES:
        assert [*listing.breaks(json.loads(path.read_text()), current)] == [], path.parent.name


def test_real_changes_to_the_code_are_caught_and_additions_are_not(current):
    changed = listing_after("""
from nodeagent import Client
from nodeagent.model import errors
del errors.InUseError
Client.halt = lambda self, why: None
Client.session = (lambda made: lambda self, session, agent: made(self, agent, session))(Client.session)
Client.sandboxes = lambda self, *, all=True, with_usage=False, labels=None: None
Client.images = lambda self, *, registry: None
Client.lift = lambda self, reason, quietly=False, *, later=None: None
Client.added = lambda self, anything: None
""")  # noqa: E501
    assert sorted(listing.breaks(current, changed)) == [
        "Client().halt lost reason",
        "Client().halt now requires why",
        "Client().halt: the order was ['reason'], and is ['why']",
        "Client().images now requires registry",
        "Client().sandboxes: the default of all was False, and is True",
        "Client().session: the order was ['agent', 'session'], and is ['session', 'agent']",
        "nodeagent.model.errors.InUseError is gone",
    ]


@pytest.mark.parametrize(
    ("name", "fact", "value", "complaint"),
    [
        ("$ nodeagent --help", "names", ["--help"], "lost -h"),
        ("$ nodeagent --config", "takes", 0, "takes was 1"),
        ("$ nodeagent ls", "required", ["--agent"], "now requires --agent"),
        ("config file.pool", "names", [], "lost size"),
        ("config file.pool", "defaults", {"size": 0}, "the default of size was 4"),
        ("spec file.tier (values)", "choices", ["trusted", "standard"], "lost untrusted"),
    ],
)
def test_a_changed_flag_or_key_is_caught(current, name, fact, value, complaint):
    changed = current | {name: current[name] | {fact: value}}
    assert any(complaint in each for each in listing.breaks(current, changed))


def test_the_classes_can_still_be_imported_from_their_released_modules(node):
    """The docs never gave these paths, but an annotation in a user's code needs one."""
    client, asynchronous = node.client, AsyncClient(node.address)
    classes = {
        "blocking:Client": Client,
        "blocking:Sandbox": type(client.sandbox("id")),
        "asynchronous:AsyncClient": AsyncClient,
        "asynchronous:AsyncSandbox": type(asynchronous.sandbox("id")),
        "sessions:Session": type(client.session("a", "s")),
        "sessions:AsyncSession": type(asynchronous.session("a", "s")),
        "calls:Result": type(client.run(["true"])),
        "tls:Tls": Tls,
    }
    assert {path: pkgutil.resolve_name(f"nodeagent.client.{path}") for path in classes} == classes


def test_streams_can_be_stepped_and_closed_and_a_launch_awaited_or_entered(node):
    """A signature does not show these, since they belong to what a call returns."""
    stream = node.client.stream(["sleep", "999"])
    started = next(stream)
    stream.close()
    assert node.client.sandbox(started.id).wait().outcome.reason == "stopped"

    async def asynchronously():
        async with AsyncClient(node.address) as client:
            stream = client.stream(["sleep", "999"])
            started = await anext(stream)
            await stream.aclose()
            awaited = await client.launch(["true"])
            async with client.launch() as entered:
                assert (await entered.exec(["echo", "in"])).stdout == b"in\n"
            ended = [await each.wait() for each in (client.sandbox(started.id), awaited, entered)]
            return [each.outcome.reason for each in ended]

    assert asyncio.run(asynchronously()) == ["stopped", "exited", "stopped"]
