"""Several supervisors, each in a network namespace of its own, behind one name."""

import asyncio
import contextlib
import itertools
import json
import os
import subprocess

import pytest

from nodeagent import AsyncClient, Client
from nodeagent.model import errors
from tests.governance.test_identity import ADMIN, CALLERS
from tests.rigs.identities import Authority
from tests.rigs.network import ip
from tests.rigs.nodes import Node, eventually
from tests.sessions.conftest import SPEC, first_item, said, valid_turn

PORT = 7443
NET = f"10.{100 + int(os.environ.get('PYTEST_XDIST_WORKER', 'gw0')[2:])}"
"""Each test process has its own, since they share a namespace."""


@contextlib.contextmanager
def cluster(root, size, *, shared, **more):
    """Yields a client of them all, and each by its address."""
    authority, volume = Authority(root.directory()), root.directory()
    with contextlib.ExitStack() as stack:
        nodes = {}
        for n in range(size):
            socket, space = root.directory() / "api.sock", stack.enter_context(far_network())
            link = f"veth{space.pid}"
            ip(f"link add {link} type veth peer name eth0 netns {space.pid}")
            stack.callback(ip, f"link delete {link}")
            ip(f"addr add {NET}.{n}.1/24 dev {link}")
            ip(f"link set {link} up")
            enter = ["nsenter", f"--net=/proc/{space.pid}/ns/net"]
            set_up = f"ip addr add {NET}.{n}.2/24 dev eth0; ip link set eth0 up; ip link set lo up"
            subprocess.run([*enter, "sh", "-ec", set_up], check=True)
            config = {
                "listen": [f"0.0.0.0:{PORT}", f"unix:{socket}"],
                "tls": authority.for_server(),
                "callers": CALLERS,
                "volume": {"shared": shared, "lease": 3},
                **({"state_dir": str(volume)} if shared else {}),
            }
            env = {
                "NODEAGENT_NODE_NAME": f"node-{n}",
                "NODEAGENT_HOST_IPS": "203.0.113.9,2001:db8::9",
            }
            nodes[f"{NET}.{n}.2:{PORT}"] = stack.enter_context(
                Node(root, config | more, enter, env, socket)
            )
        tls = authority.for_client(ADMIN)
        client = stack.enter_context(Client([*nodes], tls=tls))
        client.tls = tls
        yield client, nodes


@contextlib.contextmanager
def far_network():
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield holder


def holder_of(nodes):
    return next(
        each for each in nodes.values() if each.process.poll() is None and each.client.sandboxes()
    )


def notice_the_loss(client):
    """A call sent before the client sees that a socket has closed may have arrived, so it fails."""
    with pytest.raises(errors.IncompleteError):
        client.sandboxes()


def turn_once_free(session, prompt):
    def attempt():
        with contextlib.suppress(errors.SessionBusyError):
            return session.start(prompt, "one", SPEC)

    return eventually(attempt)


@pytest.mark.soak
def test_a_session_passes_between_nodes_and_never_has_two_writers(root):
    write = """
call(1)
while not os.path.exists("stop"):
    with open("/home/agent/log", "a") as log: log.write(turn["input"][0]["id"] + "\\n")
    time.sleep(0.005)
"""
    with cluster(root, 3, shared=True) as (client, nodes):
        session = client.session("a", "s")
        first_item(session, session.start(write, "one", SPEC).id)
        (killed := holder_of(nodes)).process.kill()
        killed.process.wait()
        notice_the_loss(client)

        first_item(session, turn_once_free(session, write).id)
        (hung := holder_of(nodes)).supervisor.suspend()
        try:
            (last,) = (each for each in nodes.values() if each not in (killed, hung))
            elsewhere = last.client.session("a", "s")
            first_item(elsewhere, turn_once_free(elsewhere, write).id)
        finally:
            hung.supervisor.resume()
        eventually(lambda: not hung.client.sandboxes())
        last.sh("touch stop", agent="a")
        assert session.wait()["status"] == "completed"
        turns = session.history().turns
        assert [valid_turn(each)["status"] for each in turns] == [
            "incomplete",
            "incomplete",
            "completed",
        ]
        log = said(session.turn("say(open('/home/agent/log').read())", "one", SPEC))[0]
        assert [key for key, _ in itertools.groupby(log.split())] == [
            each.input[0]["id"] for each in turns
        ]
        assert client.verify_audit().problems == ()


def test_on_a_shared_volume_an_agent_keeps_to_one_node_until_that_cannot_take_it(root):
    with cluster(root, 2, shared=True, ceilings={"sandboxes": 1}, drain="1h") as (client, nodes):
        for _ in range(3):
            assert client.run(["cat"], stdin="in", agent="a").stdout == b"in"
        (home,) = (each for each in nodes.values() if each.client.sandboxes(all=True))
        (other,) = (each for each in nodes.values() if each is not home)
        with client.launch(agent="a") as first:
            assert client.run(["cat"], stdin="moved", agent="a").stdout == b"moved"
            with client.launch(agent="a") as second:
                assert [each.id for each in client.sandboxes()] == [first.id, second.id]
                assert {each.id for each in itertools.islice(client.watch(), 2)} == {
                    first.id,
                    second.id,
                }
                assert second.exec(["true"]).exit_code == 0
                with pytest.raises(errors.NodeFullError):
                    client.launch(agent="a")

        async def watch_and_move():
            async with (
                AsyncClient([*nodes], tls=client.tls) as each,
                each.launch(agent="a") as held,
            ):
                assert (await anext(each.watch())).id == held.id
                return (await each.run(["cat"], stdin="async", agent="a")).stdout

        assert asyncio.run(watch_and_move()) == b"async"
        session = client.session("a", "s")
        first_item(session, session.start("call(1); until('never')", "one", SPEC).id)
        home.supervisor.terminate()
        eventually(lambda: home.client.describe().draining)
        assert other.client.sandbox(client.run(["true"], agent="a").id).info().outcome
        assert session.cancel()["status"] == "incomplete"
        home.process.wait()
        notice_the_loss(client)
        assert client.run(["true"], agent="a").exit_code == 0

        with pytest.raises(errors.IncompleteError) as raised:
            client.halt("drill")
        assert [nodes[each] for each in raised.value.silent] == [home]
        assert other.client.describe().halt.reason == "drill"


def test_with_volumes_of_their_own_an_agent_never_moves(root):
    with cluster(root, 2, shared=False) as (client, nodes):
        for n, node in enumerate(nodes.values()):
            node.sh(f"echo {n} >where", agent=f"a{n}", session="s")
        assert [client.run(["cat", "where"], agent=f"a{n}").stdout for n in range(2)] == [
            b"0\n",
            b"1\n",
        ]
        assert [each.agent for each in client.sessions()] == ["a0", "a1"]
        assert {row["node"] for row in client.audit()} == {"node-0", "node-1"}
        (gone, first), (_, second) = nodes.items()
        live = second.client.launch()
        first.close()
        notice_the_loss(client)
        for agent in ("a0", "new"):
            with (
                Client([*nodes], tls=client.tls) as fresh,
                pytest.raises(errors.IncompleteError, match=gone),
            ):
                fresh.run(["true"], agent=agent)
        assert client.run(["true"]).exit_code == 0

        # As a headless Service does, one name gives both addresses.
        hosts = root.file(root.directory() / "hosts", f"{NET}.0.2 node.test\n{NET}.1.2 node.test\n")
        before = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            f'mount --bind {hosts} /etc/hosts && exec "$@"',
            "sh",
        ]
        env = {
            f"NODEAGENT_TLS_{name.upper()}": str(getattr(client.tls, name))
            for name in ("cert", "key", "ca")
        }
        env["RESOLV_MULTI"] = "on"
        listed = root.cli("--address", f"node.test:{PORT}", "ls", "--json", before=before, env=env)
        assert [each["id"] for each in json.loads(listed.stdout)] == [live.id]
        assert (listed.returncode, f"{gone} did not answer" in listed.stderr) == (1, True)


def test_the_async_client_asks_every_node_and_names_a_silent_one(root):
    async def use(nodes, tls):
        (gone, first), (left, second) = nodes.items()
        async with AsyncClient([*nodes], tls=tls) as client:
            ids = [each.client.launch(agent=f"a{n}").id for n, each in enumerate((first, second))]
            assert [each.id for each in await client.sandboxes()] == ids
            async with contextlib.aclosing(client.watch()) as events:
                assert {(await anext(events)).id for _ in ids} == set(ids)
            for each in map(client.sandbox, ids):
                await each.write_file("id", each.id.encode())
            assert (await client.run(["cat", "id"], agent="a1")).stdout.decode() == ids[1]
            assert {row["node"] async for row in client.audit()} == {"node-0", "node-1"}
            assert (await client.verify_audit()).chains == 2
            first.close()
            with pytest.raises(errors.IncompleteError) as raised:
                await client.nodes()
            assert ([*raised.value.silent], [*raised.value.partial]) == ([gone], [left])
            with pytest.raises(errors.IncompleteError) as raised:
                await client.halt("drill")
            assert raised.value.partial == 1

    with cluster(root, 2, shared=False) as (client, nodes):
        asyncio.run(use(nodes, client.tls))


def test_the_addresses_of_the_pod_and_of_the_machine_around_it_are_refused(root):
    with cluster(root, 1, shared=False, network={"private": ["0.0.0.0/0", "::/0"]}) as (client, _):
        addresses = [f"{NET}.0.2", "203.0.113.9", "2001:db8::9", f"{NET}.0.3"]
        verdicts = client.check("a.test", {"egress": [{"allow": "a.test"}]}, resolves_to=addresses)
        assert [each.allowed for each in verdicts] == [False, False, False, True]


def test_a_retry_with_no_agent_comes_to_the_same_node(root):
    with cluster(root, 2, shared=True) as (client, _):
        assert len({client.launch(["true"], request_id="same").id for _ in range(12)}) == 1
