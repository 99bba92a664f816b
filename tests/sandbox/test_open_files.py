"""What each sandbox takes of each process's limit on open files, and a node that is at it."""

import contextlib
import os
import resource
import time
from types import SimpleNamespace

import pytest

from nodeagent.linux import descriptors
from nodeagent.model.errors import NodeFullError
from tests.rigs.nodes import Node, eventually
from tests.rigs.overrides import with_overrides

SLEEP, LOOK_UP = ["sleep", "999"], ["getent", "hosts", "api.test"]
ALLOWING = {"egress": [{"allow": "api.test"}]}
STORE_AFTER = "nodeagent.supervisor.processes.descriptor_store.STORE_AFTER_SECONDS"
IN_STORE = 4


@pytest.fixture(scope="module")
def shared_node(root):
    with Node(root, {}, before=with_overrides({STORE_AFTER: 0})) as node:
        yield node


@pytest.fixture
def node(shared_node):
    yield shared_node
    for each in live(shared_node):
        each.stop(0)


def live(node):
    return [node.client.sandbox(each.id) for each in node.client.sandboxes()]


@contextlib.contextmanager
def limited(process, limit):
    before = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        process.rlimit(resource.RLIMIT_NOFILE, before)


def store_of(node):
    return node.launcher.parent()


def until_stored(node, launch):
    before = store_of(node).num_fds()
    sandbox = launch()
    eventually(lambda: store_of(node).num_fds() == before + IN_STORE)
    return sandbox


def least_open(processes):
    """A process has a few more open now and then, for a moment."""
    looks = [time.sleep(0.01) or [each.num_fds() for each in processes] for _ in range(10)]
    return [*map(min, zip(*looks, strict=True))]


def test_what_each_kind_of_sandbox_takes_of_the_supervisor_the_store_and_the_proxy(node):
    launch = node.client.launch
    # The first opens what all of them then share.
    first = until_stored(node, lambda: launch(spec=ALLOWING, agent="first", session="s"))
    first.exec(LOOK_UP)
    processes = node.supervisor, store_of(node), node.proxy
    kinds = [
        (launch, [3, IN_STORE, 0]),
        (lambda: launch(SLEEP), [5, IN_STORE, 0]),
        (lambda: launch(spec=ALLOWING).exec(LOOK_UP), [3, IN_STORE, 4]),
        (lambda: launch(agent="second", session="s"), [4, IN_STORE, 0]),
    ]
    expected = before = least_open(processes)
    for make, taken in kinds:
        make()
        expected = [*map(sum, zip(expected, taken, strict=True))]
        eventually(lambda: least_open(processes) == expected)  # noqa: B023
    for each in live(node):
        if each.id != first.id:
            each.stop(0)
    eventually(lambda: least_open(processes) == before)


def test_a_full_node_says_so_and_still_runs_commands_stops_and_halts(node):
    first = node.client.launch(SLEEP)
    node.client.launch(SLEEP, ALLOWING)
    first.stop(0)  # It leaves a gap among the numbers.
    with limited(node.supervisor, limit := node.supervisor.num_fds() + 160):
        with pytest.raises(NodeFullError, match=f"near its limit of {limit} open files"):
            [until_stored(node, lambda: node.client.launch(SLEEP, ALLOWING)) for _ in range(9)]
        assert len(sandboxes := live(node)) > 4
        assert {each.exec(LOOK_UP).exit_code for each in sandboxes} == {0}
        assert sandboxes.pop().stop().outcome.reason == "stopped"
        assert node.client.halt("a test") == len(sandboxes)
    node.client.lift("it is over")


def test_no_more_are_admitted_than_one_proxy_could_serve(root):
    low = with_overrides({"nodeagent.supervisor.sandbox.limits.open_files._PROXY_SHARE": 0.01})
    with Node(root, {}, before=["prlimit", "--nofile=900", *low]) as node:
        first, _ = node.client.launch(), node.client.launch()
        with pytest.raises(NodeFullError, match="near its limit of 900 open files"):
            node.client.launch()
        first.stop(0)
        assert node.out("echo again") == "again"


def test_stored_listeners_reach_the_proxy_and_the_next_one_and_files_are_still_measured(any_node):
    spec = ALLOWING | {"limits": {"disk": "4Mi"}}
    with any_node.client.launch(spec=spec) as sandbox:
        init = any_node.inits(sandbox.id)[0]
        scratch = os.stat(f"/proc/{init.pid}/root/tmp").st_dev
        eventually(lambda: scratch in devices_open_in(store_of(any_node)))
        eventually(lambda: scratch not in devices_open_in(any_node.supervisor))
        assert sandbox.exec(LOOK_UP).exit_code == 0
        (proxy := any_node.proxy).kill()
        eventually(lambda: any_node.proxy not in (None, proxy))
        assert sandbox.exec(LOOK_UP).exit_code == 0
        assert sandbox.exec(["cp", "/dev/zero", "/tmp/all"]).reason == "disk_full"
        assert sandbox.stop(0).usage.disk_bytes == 4 << 20
    assert scratch not in devices_open_in(store_of(any_node))


def devices_open_in(process):
    found = set()
    for name in os.listdir(directory := f"/proc/{process.pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            found.add(os.stat(f"{directory}/{name}").st_dev)
    return found


def test_a_sandbox_that_the_store_has_no_room_for_is_served_all_the_same(node):
    before = (store := store_of(node)).num_fds()
    with limited(store, IN_STORE):
        assert node.client.launch(spec=ALLOWING).exec(LOOK_UP).exit_code == 0
        assert least_open([store]) == [before]


def test_a_first_connection_waits_while_the_supervisor_has_no_descriptor_to_borrow_into(node):
    script = "while ! test -e go; do sleep .02; done; : >asked; getent hosts api.test"
    spec = ALLOWING | {"workspace": (workspace := node.workspace())}
    sandbox = until_stored(node, lambda: node.client.launch(["sh", "-c", script], spec))
    [served] = least_open([node.proxy])
    with limited(node.supervisor, 3):
        (workspace / "go").touch()
        eventually((workspace / "asked").exists)
        assert least_open([node.proxy]) == [served]
    assert sandbox.wait().outcome.exit_code == 0


@pytest.mark.parametrize("kernel_counts", [True, False])
def test_free_descriptors_are_counted_across_gaps(monkeypatch, kernel_counts):
    with contextlib.ExitStack() as held:
        gap = os.dup(0)
        for _ in range(50):
            held.callback(os.close, os.dup(0))
        os.close(gap)
        used = [*map(int, os.listdir("/proc/self/fd"))]  # One is the listing's own.
        most = max(used) + 20
        free = most - len(used) + 1
        with monkeypatch.context() as patched:
            patched.setattr(descriptors, "limit", lambda: most)
            if not kernel_counts:
                patched.setattr(os, "stat", lambda _: SimpleNamespace(st_size=0))
            answers = [descriptors.are_free(n) for n in (10, free, free + 1, most + 1)]
    assert answers == [True, True, False, False]
