"""The client's own distribution, which `./dev test install` installs with no compiler."""

import json
import tomllib
from pathlib import Path

import pytest

import nodeagent
from tests.gateway.conftest import sdk
from tests.governance.test_identity import ADMIN, CALLERS
from tests.rigs.gateways import Gateway
from tests.rigs.identities import Authority
from tests.rigs.installs import client_floors
from tests.rigs.needs import cannot_run
from tests.rigs.nodes import Node, free_port

pytestmark = pytest.mark.install

ELSEWHERE = Path(__file__).with_name("elsewhere.py").resolve()
BOTH_CLIENTS = """
import asyncio, sys
from nodeagent import AsyncClient, Client
from nodeagent.model.errors import RefusedError

with Client(sys.argv[1]) as node, node.launch(spec={"egress": [{"allow": "a.test"}]}) as sandbox:
    sandbox.write_file("a", b"written")
    print(sandbox.exec(["cat", "a"], env={"A": "b"}).stdout, sandbox.info().state)
    try:
        node.run(["true"], {"workspace": "/etc"})
    except RefusedError as error:
        print(error.field)
    harnesses = {"own": {"kind": "command", "command": ["echo", "said"]}}
    print(node.session("helper", "s").turn("hi", "own", {"harnesses": harnesses})["status"])
    print(next(node.audit(sandbox=sandbox.id, since=sandbox.info().created))["event"])

async def main():
    async with AsyncClient(sys.argv[1]) as node:
        print((await node.run(["cat"], stdin="typed")).stdout)

asyncio.run(main())
"""


def installed(name):
    if not (venv := Path(".cache/installs", name).resolve()).exists():
        cannot_run("nothing is installed; use ./dev test install")
    return venv


@pytest.fixture(params=["client-oldest", "client-latest"])
def venv(request):
    return installed(request.param)


@pytest.fixture(scope="module")
def remote(root):
    """A real node, and the flags that reach it over TCP."""
    authority, address = Authority(root.directory()), f"127.0.0.1:{free_port()}"
    socket, tls = root.directory() / "api.sock", authority.for_client(ADMIN)
    listen = {"listen": [address, f"unix:{socket}"], "tls": authority.for_server()}
    with Node(root, listen | {"callers": CALLERS}, socket=socket) as node:
        node.flags = ["--address", address, "--tls-server-name", tls.server_name]
        node.flags += ["--tls-cert", tls.cert, "--tls-key", tls.key, "--tls-ca", tls.ca]
        yield node


def versions_in(venv):
    found = venv.glob("lib/*/site-packages/*.dist-info")
    return dict(each.stem.lower().split("-") for each in found)


def test_it_holds_only_the_client_and_brings_no_package_of_the_nodes(venv):
    (package,) = venv.glob("lib/*/site-packages/nodeagent")
    callers = {"cli", "client", "gateway", "integrations"}
    assert {each.parent.name for each in package.glob("*/*.py")} == callers | {"model", "v1"}
    assert {each.suffix for each in package.rglob("*") if each.is_file()} == {
        ".py",
        ".pyi",
        ".typed",
    }
    versions = versions_in(venv)
    whole = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    assert versions["nodeagent_client"] == nodeagent.__version__ == whole["version"]
    assert not versions.keys() & {"python_prctl", "pyseccomp", "uvloop", "cryptography", "psutil"}


def test_the_oldest_install_has_protobuf_5():
    versions = versions_in(installed("client-oldest"))
    assert versions.items() >= client_floors().items()
    assert versions["protobuf"].startswith("5.")


def test_it_drives_a_real_node(root, remote, venv):
    used = root.cli("-W", "error", "-c", BOTH_CLIENTS, remote.address, program=venv / "bin/python")
    assert used.stdout.splitlines() == [
        "b'written' running",
        "workspace",
        "completed",
        "agent_sandbox.launch",
        "b'typed'",
    ], used.stderr
    ran = root.cli(
        *remote.flags, "run", "--json", "--", "echo", "hi", program=venv / "bin/nodeagent"
    )
    assert (json.loads(ran.stdout)["stdout"], ran.stderr) == ("hi\n", "")


@pytest.mark.parametrize("command", [["serve"], ["run", "--", "true"], ["doctor"]])
def test_a_command_that_needs_a_node_here_says_what_to_install(root, command):
    refused = root.cli(*command, program=installed("client-latest") / "bin/nodeagent")
    assert refused.returncode
    assert "install the whole of nodeagent" in refused.stdout + refused.stderr


@pytest.mark.parametrize("command", [["gateway", "-f", "gateway.yaml"], ["mcp"]])
def test_a_command_that_needs_an_extra_says_which(root, remote, command):
    refused = root.cli(
        *remote.flags, *command, program=installed("client-oldest") / "bin/nodeagent"
    )
    assert refused.returncode
    assert f"packaging/client[{command[0]}]" in refused.stderr


def test_both_distributions_have_the_same_extras_and_entry_points():
    whole, alone = (
        tomllib.loads(Path(each, "pyproject.toml").read_text())["project"]
        for each in (".", "packaging/client")
    )
    del whole["optional-dependencies"]["dev"]
    assert whole["optional-dependencies"].keys() == {"gateway", "mcp", "inspect", "deepagents"}
    for key in ("optional-dependencies", "entry-points", "scripts"):
        assert whole[key] == alone[key]


def test_with_its_extra_it_runs_a_gateway_for_a_node_elsewhere(remote):
    program = installed("client-latest") / "bin/nodeagent"
    spec = {"harnesses": {"own": {"command": ["echo", "said"]}}}
    with Gateway(remote, {"helper": spec}, program=program, flags=remote.flags) as gateway:
        assert (
            sdk(gateway, "helper").responses.create(model="own", input="hi").output_text == "said"
        )


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_it_works_without_what_only_linux_has(root, remote, platform):
    def cli(*arguments, **options):
        python = installed("client-latest") / "bin/python"
        return root.cli("-P", ELSEWHERE, platform, *arguments, program=python, **options)

    ran = cli(*remote.flags, "run", "-i", "--", "cat", input="typed")
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "typed", "")
    assert "a node runs only on Linux" in cli("ls").stderr
    with remote.client.launch() as sandbox:
        sandbox.write_file("tree/file", b"content")
        here = root.directory()
        assert cli(*remote.flags, "cp", f"{sandbox.id}:tree/file", here).stderr == ""
        assert (here / "file").read_text() == "content"
        copied = cli(*remote.flags, "cp", f"{sandbox.id}:tree", here)
    if platform == "win32":
        assert "copy single files" in copied.stderr
    else:
        assert (here / "tree/file").read_text() == "content"
