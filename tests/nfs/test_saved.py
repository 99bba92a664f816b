"""Snapshots, hibernated sandboxes and an agent's data, saved by one node and used by the other."""

import io
import tarfile

import pytest

from nodeagent.model.errors import InUseError, NotFoundError
from nodeagent.model.status import State
from tests.nfs.conftest import out
from tests.rigs.nodes import eventually
from tests.rigs.trees import sh

# A server that squashes root lets only the owner into a private directory.
PRIVATE_TREE = "mkdir -m 700 d; echo private >d/file; chmod 600 d/file; ln -s d/file link"


def blobs_on(stored):
    return {*stored.rglob("*.tar.zst")}


def test_a_snapshot_made_on_one_node_forks_on_the_other(stored, one, two, agent):
    spec, others = {"snapshot": agent}, blobs_on(stored)
    with pytest.raises(NotFoundError):
        two.client.run(["true"], spec)
    with one.client.launch() as original:
        sh(original, f"{PRIVATE_TREE}; echo home >~/file")
        made = original.snapshot(agent)
    assert made in two.client.snapshots()
    assert blobs_on(stored) > others
    with two.client.launch(spec=spec) as fork:
        found = sh(fork, "cat link ~/file; stat -c %a d d/file; echo changed >d/file")
        assert found.split() == ["private", "home", "700", "600"]
        assert [each.path for each in fork.diff()] == ["/workspace/d/file"]
        with pytest.raises(InUseError, match=fork.id):
            one.client.delete_snapshot(agent)
    one.client.delete_snapshot(agent)
    with pytest.raises(NotFoundError):
        two.client.run(["true"], spec)
    with one.client.launch() as original:
        original.files.write("link", b"another")
        original.snapshot(agent)
    assert out(two, "cat link; test ! -e d", spec) == ["another"]
    two.client.delete_snapshot(agent)
    eventually(lambda: blobs_on(stored) == others)


def test_a_sandbox_hibernates_on_one_node_and_wakes_on_the_other(stored, one, two):
    others = blobs_on(stored)
    on_one = one.client.launch(spec={"hibernate": True})
    on_two = two.client.sandbox(on_one.id)
    sh(on_one, f"{PRIVATE_TREE}; echo one >~/nodes")
    with pytest.raises(NotFoundError):
        on_two.info()
    on_one.hibernate()
    assert [(e.id, e.state) for e in two.client.sandboxes()] == [(on_one.id, State.HIBERNATED)]
    assert sh(on_two, "echo two >>~/nodes; cat link") == "private"
    with pytest.raises(NotFoundError, match="is awake on the node two"):
        on_one.exec(["true"])
    on_two.hibernate()
    assert on_one.files.read("/home/agent/nodes").split() == [b"one", b"two"]
    assert [each.client.describe().capacity.sandboxes for each in (one, two)] == [1, 0]
    on_one.hibernate()
    assert on_two.stop().state is State.ENDED
    assert one.client.sandboxes() == []
    assert not (stored / "hibernated" / on_one.id).exists()
    eventually(lambda: blobs_on(stored) == others)


def test_a_workspace_is_changed_saved_restored_exported_and_purged(stored, one, two, agent):
    on_one, on_two = one.client.workspace(agent), two.client.workspace(agent)
    directory = stored / "agents" / agent
    on_one.write("in/upload", b"first", 0o600)
    on_two.move("in/upload", "note")
    on_two.remove("in")
    assert [(each.name, each.mode) for each in on_one.list()] == [("note", 0o600)]
    with two.client.launch(agent=agent, session="s") as user:
        sh(user, f"{PRIVATE_TREE}; echo home >~/file; chmod 600 ~/file")
        with pytest.raises(InUseError, match=user.id):
            on_one.snapshot("before")
    on_one.snapshot("before")

    with two.client.launch(agent=agent) as user:
        sh(user, "echo second >note; echo spoilt >d/file; touch new; mkdir locked; chmod 0 locked")
        with pytest.raises(InUseError, match=user.id):
            on_one.restore("before")
        with pytest.raises(InUseError, match=user.id):
            one.client.purge_agent(agent, "it has left")
        assert on_one.read("note") == b"second\n"
    on_one.restore("before")
    found = out(two, "ls; cat link note; echo more >>d/file", agent=agent)
    assert found == ["d", "link", "note", "private", "first"]
    uid = int((directory / "uid").read_text())
    assert {each.lstat().st_uid for each in (directory / "workspace").rglob("*")} == {uid}
    assert [*directory.glob("workspace.spare-*"), *directory.glob("workspace.next")] == []

    one.client.export_agent(agent, exported := io.BytesIO())
    with tarfile.open(fileobj=io.BytesIO(exported.getvalue())) as archive:
        assert archive.extractfile(f"{agent}/workspace/d/file").read() == b"private\nmore\n"
        assert archive.extractfile(f"{agent}/sessions/s/home/file").read() == b"home\n"
        assert f"{agent}/snapshots/before/snapshot.json" in archive.getnames()

    purged = one.client.purge_agent(agent, "it has left")
    assert (purged.sessions, purged.snapshots) == (1, 1)
    left = [directory, stored / "uids" / f"{uid}", *stored.glob("trash/*")]
    assert [each for each in left if each.exists()] == []
    assert agent not in [each.agent for each in two.client.agent_data()]
    assert out(two, "ls -A . ~ | grep -c file || true; ls -A", agent=agent, session="s") == ["0"]
    assert len(two.rows("agent.purge", agent=agent)) == 1
    assert two.client.verify_audit().problems == ()
