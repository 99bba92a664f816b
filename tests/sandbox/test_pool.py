"""The warm pool: a launch from it is like any other, and it is never in the way."""

import subprocess
import time

import pytest

from nodeagent.model.errors import NodeFullError
from nodeagent.model.units import MI
from tests.rigs.nodes import POOL, Node, eventually
from tests.rigs.overrides import with_overrides

VIEW = """
    cat /proc/self/limits /proc/self/oom_score_adj
    grep -E '^(Cap|Sec|NoNew|Sig[BI]|Uid)' /proc/self/status
    cut -d' ' -f5,6 /proc/self/mountinfo; ls -A /proc/self/fd /workspace /tmp ~; env | sort; umask
"""


def ready(node):
    return node.client.describe().capacity.ready_sandboxes


def served(node):
    return node.metrics()["nodeagent_warm_launches_total",]


def fill(node, size=2):
    eventually(lambda: ready(node) == len(node.inits()) == size)
    return node.inits()


def test_it_is_on_by_default_and_no_sandbox_is_used_twice(anyone):
    with Node(anyone, {"pool": {}}) as node:
        seen = []
        for _ in range(6):
            fill(node, 4)
            seen.append(result := node.sh("ls -A /workspace /tmp | wc -w; touch a /tmp/a"))
            assert result.stdout == b"2\n"
        fill(node, 4)
        assert (served(node), node.metrics()["nodeagent_ready_sandboxes",]) == (6, 4)
        assert [row["sandbox"] for row in node.rows("launch")] == [each.id for each in seen]
        assert (len({each.id for each in seen}), node.client.sandboxes()) == (6, [])
        trees = {path.parent for path in node.cgroups(node.client.launch().id)}
    assert trees
    assert not any(tree.exists() for tree in trees)


@pytest.fixture
def pooled(root):
    with Node(root, POOL) as node:
        yield node


def test_a_warm_sandbox_is_the_same_as_a_cold_one(pooled, root):
    fill(pooled)
    before, spec = served(pooled), {"env": {"ASKED": "1"}, "egress": [{"allow": "api.test"}]}
    with Node(root, {}) as cold:
        assert pooled.out(VIEW, spec) == cold.out(VIEW, spec)
        assert (served(pooled), served(cold)) == (before + 1, 0)


@pytest.mark.parametrize("memory", [64 * MI, 2560 * MI])
def test_it_gets_the_caps_that_were_asked_for(pooled, memory):
    fill(pooled)
    before = served(pooled)
    with pooled.client.launch(spec={"limits": {"memory": memory, "pids": 9}}) as sandbox:
        files = {file.name: file for path in pooled.cgroups(sandbox.id) for file in path.iterdir()}
        cap = files.get("memory.max") or files["memory.limit_in_bytes"]
        assert (int(cap.read_text()), int(files["pids.max"].read_text())) == (memory, 9)
        eventually(lambda: sandbox.info().usage.tasks == 2)
    assert served(pooled) == before + 1


def test_only_a_sandbox_of_the_same_kind_is_handed_out(pooled):
    fill(pooled)
    before = served(pooled)
    for _ in range(2):
        pooled.sh("true", agent="someone")
        pooled.sh("true", {"workspace": str(pooled.workspace())})
        pooled.sh("true", {"limits": {"pids": 7}})
    assert (served(pooled), ready(pooled)) == (before, 2)
    for from_pool in range(2):
        assert pooled.out("df -m --output=size /tmp | tail -1", {"limits": {"disk": "7Mi"}}) == "7"
        assert served(pooled) == before + from_pool
        fill(pooled, 3)
    assert pooled.out("echo $(id -un) /home/*", {"user_name": "ada"}) == "ada /home/ada"
    assert served(pooled) == before + 1


def test_it_gives_way_to_launches_and_follows_the_config_and_a_halt(root):
    with Node(root, POOL | {"ceilings": {"sandboxes": 2}}) as node:
        fill(node)
        sandboxes = [node.client.launch(agent=name) for name in "ab"]
        eventually(lambda: (ready(node), len(node.inits())) == (0, 2))
        with pytest.raises(NodeFullError):
            node.client.launch()
        for sandbox in sandboxes:
            sandbox.stop()
        old = fill(node)
        assert not node.reconfigure(pool={"size": 1})["weakening"]
        eventually(lambda: not any(each.is_running() for each in old))
        fill(node, 1)
        node.client.halt("a drill")
        eventually(lambda: node.sandbox_processes() == [])
        node.client.lift("it is over")
        fill(node, 1)


def test_one_that_died_while_it_waited_is_replaced(root):
    with Node(root, POOL) as node:
        old = fill(node)
        for process in (old[0], old[1].parent()):
            process.kill()
        eventually(lambda: not any(each.is_running() for each in old))
        fill(node)
        assert (node.out("echo alive"), served(node)) == ("alive", 1)


def test_it_stays_as_it_is_when_uids_run_short(root):
    with Node(root, {"pool": {"size": 4}, "uids": {"first": 1_800_000_000, "count": 130}}) as node:
        waiting = fill(node, 2)
        time.sleep(1.2)
        assert node.inits() == waiting


def test_it_is_kept_until_a_file_of_the_nodes_system_is_replaced(root):
    path, new = "/etc/ssl/openssl.cnf", root.file(root.directory() / "new", "# new")
    often = with_overrides({"nodeagent.supervisor.node.pool._RECHECK_SECONDS": 0.1})
    with Node(root, POOL, before=["unshare", "--mount", *often]) as node:
        old = fill(node)
        node.sh("true", {"limits": {"disk": "7Mi"}})  # One of this kind is built, and not kept.
        time.sleep(1.2)
        assert fill(node) == old
        its_mounts = ["nsenter", "--mount", "--target", str(node.process.pid)]
        subprocess.run([*its_mounts, "mount", "--bind", new, path], check=True)
        eventually(lambda: not any(each.is_running() for each in old))
        fill(node)
        assert (node.out(f"cat {path}"), served(node)) == ("# new", 1)
