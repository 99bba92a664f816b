"""Workspaces and homes, their limits, and copies."""

import os

import pytest

from tests.nfs.conftest import out
from tests.rigs.needs import need_program
from tests.rigs.nfs import NOBODY

SMALL = {"limits": {"disk": "4Mi"}}


def test_the_mounts_are_real_and_their_caches_differ(server, stored, one, two, agent):
    """This is the control for every test in which one node must see the other's change."""
    (one.volume / agent).mkdir()
    assert agent in os.listdir(two.volume)
    assert not (two.volume / agent / "file").exists()
    (one.volume / agent / "file").touch()
    assert not (two.volume / agent / "file").exists()
    assert (stored / agent / "file").stat().st_uid == (NOBODY if server.squashes_root else 0)
    assert one.client.describe().warnings == ()


def test_an_agents_files_and_uid_follow_it_to_the_other_node(stored, one, two, agent):
    names = {"agent": agent, "session": "s"}
    out(two, "echo old >kept; test ! -e new; test ! -e ~/state", **names)
    out(one, "echo more >>kept; echo new >new; echo state >~/state; chmod 600 new", **names)
    assert out(two, "cat new ~/state kept", **names) == ["new", "state", "old", "more"]
    uid = int((stored / "agents" / agent / "uid").read_text())
    assert {
        (stored / "agents" / agent / "workspace" / n).stat().st_uid for n in ("new", "kept")
    } == {uid}


def test_a_workspace_and_a_home_are_the_agents_own(one, agent):
    """git refuses a repository of another owner, and ssh a home that others can write."""
    script = "git init -q; git status -s; id -u; stat -c %u . ~; find . ~ -maxdepth 0 -perm /022"
    own, *found = out(one, script, agent=agent, session="s")
    assert found == [own, own]


def test_a_sandbox_that_locks_itself_out_is_let_in_again(one, two, agent):
    out(one, "touch file; chmod 0 /workspace ~", agent=agent, session="s")
    assert out(two, "ls . ~ | grep file", agent=agent, session="s") == ["file"]


def test_a_tree_is_copied_in_on_one_node_and_out_on_the_other(one, two, agent, tmp_path):
    (tree := tmp_path / "tree/deep").mkdir(parents=True)
    (tree / "data").write_bytes(data := os.urandom(300_000))
    (tree / "data").chmod(0o500)
    (tree / "link").symlink_to("data")
    with one.client.launch(agent=agent) as writer, two.client.launch(agent=agent) as reader:
        writer.upload(tmp_path / "tree", "tree")
        for text in (b"first", b"second"):
            writer.write_file("note", text)
            assert reader.read_file("note") == text
        reader.download("tree", tmp_path / "back")
        assert reader.exec(["ls", "-A"]).stdout.split() == [b"note", b"tree"]
    back = tmp_path / "back/deep"
    assert ((back / "link").read_bytes(), (back / "data").stat().st_mode & 0o777) == (data, 0o500)


def test_a_lock_holds_between_nodes(one, two, agent):
    with one.client.launch(["flock", "lock", "sh", "-c", "echo; sleep 999"], agent=agent) as holder:
        next(holder.attach())
        assert two.sh("flock -n lock true", agent=agent).exit_code == 1
    out(two, "flock lock true", agent=agent)


def test_gvisor_shares_the_workspace(one, two, agent):
    need_program("runsc")
    names = {"agent": agent, "session": "s"}
    out(one, "mkdir d; echo first >d/file; chmod 700 d", **names)
    out(two, "echo second >>d/file; mkdir ~/d; cp d/file ~/d", {"tier": "untrusted"}, **names)
    assert out(one, "echo third >>~/d/file; cat ~/d/file", **names) == ["first", "second", "third"]


HIDING = {
    "plain": "exec >file",
    "deleted": "exec >file; rm file",
    "private": "chmod 700 .; exec >file",
    "unreadable": "mkdir d; exec >d/file; chmod 0 d",
}


@pytest.mark.parametrize("how", HIDING)
def test_a_sandbox_that_passes_its_disk_limit_ends(server, one, two, agent, how):
    if how == "unreadable" and server.squashes_root:
        pytest.skip("no uid may read it, so it is not counted, as docs/nfs.md says")
    out(one, "head -c 3M /dev/zero >fits", SMALL, agent=agent)
    script = f"{HIDING[how]}; head -c 2M /dev/zero; while sleep 1; do :; done"
    result = two.sh(script, SMALL | {"timeout": "90s"}, agent=agent)
    assert (result.reason, "disk limit of 4Mi" in result.message) == ("disk_full", True), result
    out(one, "chmod -R u+rwx .; rm -rf ./*", SMALL, agent=agent)


def test_guards_hold_in_an_agents_workspace_and_leave_no_placeholder(stored, one, two, agent):
    out(one, "echo s3cret >key", agent=agent)
    script = "cat key || echo hidden; echo x >absent || echo protected"
    guards = {"hide": ["key"], "protect": ["absent"]}
    assert out(two, script, guards, agent=agent) == ["hidden", "protected"]
    assert os.listdir(stored / "agents" / agent / "workspace") == ["key"]
    assert out(two, script, agent=agent) == ["s3cret"]


def test_held_changes_lie_on_the_nodes_own_disk(one, two):
    workspace = one.workspace()
    held = one.client.run(["touch", "new"], {"workspace": str(workspace), "review": True}).id
    assert (len(os.listdir(one.cache_dir / "changes")), two.client.held_changes()) == (1, [])
    one.client.changes(held).apply()
    assert os.listdir(workspace) == ["new"]
