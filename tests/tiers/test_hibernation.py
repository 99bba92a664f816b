"""Sandboxes that are saved, released and woken again."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent import Client
from nodeagent.model import errors
from nodeagent.model.status import Reason, State
from tests.conftest import CONFIG
from tests.rigs.nodes import Node, eventually
from tests.rigs.trees import sh, tree_of
from tests.tiers.conftest import BACKENDS
from tests.tiers.test_snapshots import ODD_TREE, changes

SLEEPER = {"hibernate": True}
COUNTS_STARTS = ["sh", "-c", "echo start >>starts; echo up; exec sleep 999"]


def starts_of(sandbox, count):
    eventually(
        lambda: (
            sandbox.files.exists("starts") and sandbox.files.read("starts").count(b"\n") >= count
        )
    )
    return sandbox.files.read("starts").count(b"\n")


def is_saved(node, sandbox):
    return (node.volume / "hibernated" / sandbox.id).exists()


def test_it_wakes_with_its_files_labels_and_rules_but_no_process(everywhere, origin):
    client = everywhere.client
    box = client.launch(COUNTS_STARTS, SLEEPER | {"labels": {"chat": "7"}, "env": {"A": "1"}})
    box.set_egress([{"allow": f"api.test:{origin.port}"}])
    deadline, created = box.set_timeout("1h").deadline, box.info().created
    sh(box, ODD_TREE)
    assert starts_of(box, 1) == 1
    process, before, changed = box.spawn(["sleep", "999"]), tree_of(box), changes(box)

    asleep = box.hibernate()
    assert (asleep.state, asleep.outcome.reason) == (State.HIBERNATED, Reason.HIBERNATED)
    assert "ends its processes" in asleep.outcome.message
    assert (everywhere.sandbox_processes(box.id), everywhere.cgroups(box.id)) == ([], [])
    assert client.describe().capacity.sandboxes == 0
    assert box.hibernate().state is box.wait().state is box.info().state is State.HIBERNATED
    assert [(each.id, each.state) for each in client.sandboxes(labels={"chat": "7"})] == [
        (box.id, State.HIBERNATED)
    ]
    assert (box.processes(), next(box.attach()).data) == ([], b"up\n")
    assert box.info().state is State.HIBERNATED

    assert starts_of(box, 2) == 2
    after, awake = tree_of(box), box.info()
    assert after | {"/workspace/starts": 0} == before | {"/workspace/starts": 0}
    assert (awake.state, awake.labels, awake.created) == (State.RUNNING, {"chat": "7"}, created)
    assert abs((awake.deadline - deadline).total_seconds()) < 5
    assert changes(box) == changed
    fetched = box.shell(f"curl -s http://{{api,other}}.test:{origin.port}/ >&2; echo $A")
    verdicts = {each.host: each.allowed for each in fetched.egress}
    assert (fetched.stdout, verdicts) == (b"1\n", {"api.test": True, "other.test": False})
    with pytest.raises(errors.NotFoundError, match="none outlives a hibernation"):
        process.wait()
    rows = everywhere.rows("launch", "hibernate", "teardown", sandbox=box.id)
    assert [(row["event"].partition(".")[2], row.get("woken")) for row in rows] == [
        ("launch", False),
        ("hibernate", None),
        ("teardown", None),
        ("launch", True),
    ]
    assert (box.stop(0).state, is_saved(everywhere, box)) == (State.ENDED, False)


def test_a_fork_in_an_image_hibernates_and_its_diff_goes_on(everywhere):
    with everywhere.client.launch(spec={"image": "small"}) as first:
        sh(first, "echo 1 >edited; echo 1 >same; echo 1 >/data/new")
        first.snapshot("base")
    box = everywhere.client.launch(spec=SLEEPER | {"snapshot": "base"})
    sh(box, "echo 2 >edited; echo 2 >same; rm /data/kept")
    box.hibernate()
    everywhere.client.delete_snapshot("base")
    everywhere.client.delete_image("small")
    sh(box, "echo 1 >same; echo 3 >/data/new")
    assert changes(box) == ["D /data/kept", "M /data/new", "M /workspace/edited"]


def test_it_hibernates_when_idle_and_stop_discards_it(everywhere):
    box = everywhere.client.launch(spec=SLEEPER | {"idle_timeout": "0.4s"})
    box.files.write("file", b"kept")
    box.spawn(["sleep", "999"])
    assert box.wait().state is State.HIBERNATED
    assert box.files.read("file") == b"kept"
    assert box.wait().state is State.HIBERNATED
    stopped = box.stop()
    assert (stopped.state, stopped.outcome.reason, box.info()) == (
        State.ENDED,
        Reason.STOPPED,
        stopped,
    )
    assert (is_saved(everywhere, box), everywhere.client.sandboxes()) == (False, [])
    with pytest.raises(errors.SandboxStateError, match="has ended"):
        box.files.read("file")


def test_only_a_sandbox_on_its_own_that_asked_for_it_hibernates(node):
    with pytest.raises(errors.SandboxStateError, match="launched without `hibernate`"):
        node.client.launch().hibernate()
    with pytest.raises(errors.InvalidInputError, match=r"hibernate: .* use `run -d`"):
        node.client.run(["true"], SLEEPER)


def test_its_deadline_and_its_commands_end_are_for_good(node):
    late = node.client.launch(spec=SLEEPER)
    late.set_timeout("2s")
    late.hibernate()
    eventually(lambda: late.info().state is State.ENDED)
    assert (late.info().outcome.reason, is_saved(node, late)) == (Reason.TIMEOUT, False)

    job = node.client.launch(["sh", "-c", "until [ -e go ]; do sleep 0.02; done; exit 7"], SLEEPER)
    job.hibernate()
    with contextlib.suppress(errors.SandboxStateError):  # Its end may cut the answer off.
        job.files.write("go", b"")
    assert (job.wait().outcome.exit_code, is_saved(node, job)) == (7, False)


def test_it_wakes_under_the_policy_then_in_force(everywhere, agent):
    client = everywhere.client
    client.set_agent(agent, {"hibernate": True, "env": {"V": "1"}, "limits": {"memory": "1Gi"}})
    assert client.run(["true"], agent=agent).exit_code == 0
    box = client.launch(spec={"limits": {"memory": "900Mi"}}, agent=agent, session="s")
    sh(box, "echo 1 >in-workspace; echo 2 >~/in-home")
    box.hibernate()
    client.set_agent(agent, {"env": {"V": "2"}, "limits": {"memory": "512Mi"}}, disabled=True)
    with pytest.raises(errors.RefusedError, match="is disabled"):
        box.shell("true")
    assert everywhere.rows("refuse", agent=agent)[0]["sandbox"] == box.id
    client.set_agent(agent, disabled=False, reason="it may go on")
    with client.launch(agent=agent, session="s"), pytest.raises(errors.SessionBusyError):
        box.shell("true")
    assert sh(box, "echo $V $(cat in-workspace ~/in-home)") == "2 1 2"
    assert box.info().limits.memory_bytes == 512 << 20


@pytest.fixture(params=["bubblewrap", "gvisor", "ordinary user"])
def pair(request, root):
    """Two nodes of their own on one volume."""
    account = root if request.param in BACKENDS else request.getfixturevalue("user")
    config = CONFIG | BACKENDS.get(request.param, {}) | {"volume": {"shared": True}}
    with Node(account, config, env={"NODEAGENT_NODE_NAME": "one"}) as one:
        config |= {"state_dir": str(one.volume), "cache_dir": str(account.directory())}
        with Node(account, config, env={"NODEAGENT_NODE_NAME": "two"}) as two:
            yield one, two


def test_it_passes_between_nodes_and_survives_a_drain_a_halt_and_a_kill(pair):
    one, two = pair
    sandbox_id = one.client.launch(COUNTS_STARTS, SLEEPER).id
    assert starts_of(one.client.sandbox(sandbox_id), 1) == 1
    one.restart()
    assert two.client.sandbox(sandbox_id).info().state is State.HIBERNATED

    def wake(node):
        try:
            return node.client.sandbox(sandbox_id).exec(["true"]).exit_code == 0
        except errors.NotFoundError as error:
            return "is awake on" not in str(error) and pytest.fail(str(error))

    with ThreadPoolExecutor(6) as threads:
        woke = [*threads.map(wake, [one, two] * 3)]
    assert woke in ([True, False] * 3, [False, True] * 3)
    holder, other = (one, two) if woke[0] else (two, one)
    with Client([one.address, two.address]) as both:
        box = both.sandbox(sandbox_id)
        assert starts_of(box, 2) == 2
        box.hibernate()
        assert [each.id for each in both.sandboxes(all=True)] == [sandbox_id]

        other.client.halt("an emergency")
        with pytest.raises(errors.HaltedError):
            box.exec(["true"])
        other.client.lift("it is over")
        holder.client.cordon()
        box.files.write("unsaved", bytes(600_000))
        assert starts_of(box, 3) == 3
        assert other.client.describe().capacity.sandboxes == 1

        other.crash()
        eventually(other.client.sandboxes)
        assert "ended there without being saved" in box.info().warnings[-1]
        assert (box.files.exists("unsaved"), starts_of(box, 3)) == (False, 3)
        box.hibernate()
        assert (box.stop().state, both.sandboxes()) == (State.ENDED, [])
