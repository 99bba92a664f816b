"""Writes that are held, and what `changes` then does with them."""

import contextlib
import json
import os
import stat
import struct
import threading

import psutil
import pytest

from nodeagent.model.errors import (
    ConflictError,
    InUseError,
    InvalidInputError,
    NodeagentError,
    NotFoundError,
    RefusedError,
)
from tests.governance.test_identity import TlsNode
from tests.repository.conftest import GIT, Project, which_succeed
from tests.rigs.nodes import Node, eventually
from tests.rigs.trees import sh, tree_of, tree_on_host

FILES = "mkdir dir; echo one | tee a b dir/c .env >/dev/null; echo .env >.gitignore"


def reviewed(project, script, **more):
    return project.client.changes(project.run(script, review=True, **more).id)


def listed(changes, *paths):
    return {each.path: each.change + "!" * each.conflict for each in changes.list(paths)}


def test_writes_are_held_shown_and_applied(project):
    project.host(FILES)
    before = tree_on_host(project.path)
    with project.launch(review=True) as sandbox:
        changes = project.client.changes(sandbox.id)
        sh(
            sandbox,
            "echo two >>a; rm -r .env dir; mkdir new; echo x >new/f; touch b; chmod +x new/f",
        )
        seen = tree_of(sandbox, ".")
        assert (listed(changes, "a"), changes.info().in_use) == ({"a": "modified"}, True)
        for call in (changes.apply, changes.discard):
            with pytest.raises(InUseError):
                call()
    assert tree_on_host(project.path) == before
    deleted = dict.fromkeys([".env", "dir", "dir/c"], "deleted")
    assert listed(changes) == deleted | {"a": "modified", "new": "added", "new/f": "added"}
    assert b"+two\n" in changes.patch()
    assert [each.path for each in changes.apply(["new/f", "./dir/"])] == [
        "dir",
        "dir/c",
        "new",
        "new/f",
    ]
    assert (project.host("cat a .env"), [*listed(changes)]) == ("one\none", [".env", "a"])
    changes.apply()
    assert tree_on_host(project.path) == seen
    assert project.host("stat -c %u:%g a new new/f | uniq") == f"{project.uid}:{project.uid}"
    assert project.client.held_changes() == []


def test_a_discard_leaves_the_directory_as_it_was_and_so_does_a_run_that_writes_nothing(project):
    project.host(FILES)
    before = tree_on_host(project.path)
    reviewed(project, "mkdir -p x/y; rm a; chmod 0 x/y x").discard()
    unchanged = reviewed(project, "touch a; cp b t; mv t b", protect=["absent/deep"], hide=[".env"])
    with pytest.raises(NotFoundError, match="no changes are held"):
        unchanged.list()
    assert tree_on_host(project.path) == before
    eventually(lambda: not os.listdir(project.node.volume / "changes"))


ON_THE_HOST = {
    "edit": "echo host >dir/c",
    "same size and time": "touch -r dir/c t; echo ONE >dir/c; touch -r t dir/c; rm t",
    "delete": "rm dir/c",
    "mode": "chmod 600 dir/c",
}


@pytest.mark.parametrize("when", ["during", "after"])
@pytest.mark.parametrize("how", ON_THE_HOST)
def test_a_file_that_changed_on_the_host_is_refused(any_node, how, when):
    project = Project(any_node, FILES)
    with project.launch(review=True) as sandbox:
        sh(sandbox, "echo two | tee -a a dir/c")
        project.host(ON_THE_HOST[how] * (when == "during"))
    project.host(ON_THE_HOST[how] * (when == "after"))
    changes, hosts = project.client.changes(sandbox.id), tree_on_host(project.path)
    with pytest.raises(ConflictError, match="'dir/c' changed on the host"):
        changes.apply()
    assert tree_on_host(project.path) == hosts
    assert [each.path for each in changes.apply(conflicts="skip")] == ["a"]
    assert tree_on_host(project.path).get("./dir/c") == hosts.get("./dir/c")
    changes.apply(conflicts="overwrite")
    assert project.host("cat dir/c") == "one\ntwo"


MEANWHILE = {
    "moved into a deleted directory": ("rm -r dir", "mv other dir/", "dir/other/c"),
    "and then added to": ("rm -r dir", "mv other dir/; touch dir/other/d", "dir/other/c"),
    "swapped": ("echo two >>dir/c", "rm -r dir; mv other dir", "dir/c"),
    "directory removed": ("echo two >>dir/c", "rm -r dir", "dir"),
    "directory's mode": ("echo two >>dir/c", "chmod 700 dir", "dir"),
}


@pytest.mark.parametrize("how", MEANWHILE)
def test_a_directory_that_the_host_changes_during_the_run_is_a_conflict(any_node, how):
    inside, outside, conflict = MEANWHILE[how]
    project = Project(any_node, f"{FILES}; mkdir other; echo only copy >other/c")
    with project.launch(review=True) as sandbox:
        sh(sandbox, inside)
        project.host(outside)
    assert listed(project.client.changes(sandbox.id))[conflict].endswith("!")


def test_the_hosts_passing_files_do_not_make_a_rename_or_an_edit_a_conflict(any_node):
    project = Project(any_node, FILES)
    with project.launch(review=True) as sandbox:
        sh(sandbox, "mv a renamed; mkdir new; mv b new; echo two >>dir/c; rm .env")
        project.host("touch swap dir/swap; rm swap dir/swap")
    project.client.changes(sandbox.id).apply()
    assert project.names() == [".gitignore", "dir", "dir/c", "new", "new/b", "renamed"]


def test_another_users_unreadable_file_can_be_deleted(user_node):
    project = Project(user_node)
    (project.path / "roots").touch(0o600)
    reviewed(project, "rm -f roots; touch a").apply()
    assert project.names() == ["a"]


def test_an_edited_file_keeps_its_acl_and_attributes(one_project):
    one_project.host("echo one >a")
    entries = [(1, 6, -1), (2, 6, 999), (4, 0, -1), (16, 6, -1), (32, 0, -1)]  # u:999:rw, g::-
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)
    attributes = {"system.posix_acl_access": acl, "user.note": b"kept"}
    for name, value in attributes.items():
        os.setxattr(one_project.path / "a", name, value)
    reviewed(one_project, "echo two >>a").apply()
    assert {name: os.getxattr(one_project.path / "a", name) for name in attributes} == attributes


def test_changes_are_not_applied_to_a_workspace_that_the_policy_has_lost(one_project, agent):
    client = one_project.client
    client.set_agent(agent, one_project.spec(review=True))
    changes = client.changes(one_project.node.sh("touch a", {}, agent=agent).id)
    client.set_agent(agent, {}, reason="a test")
    with pytest.raises(RefusedError, match="policy no longer lists"):
        changes.apply()
    client.set_agent(agent, one_project.spec(review=True), reason="a test")
    assert [each.path for each in changes.apply()] == ["a"]


def test_a_caller_reaches_only_the_held_changes_of_its_own_agents(root):
    callers = [
        {"identity": f"{name}.test", "permissions": ["launch", "read"], "agents": [name]}
        for name in ("red", "blue")
    ]
    with TlsNode(root, callers=callers) as node:
        project = Project(node)
        held = node.sh("touch a", project.spec(review=True), agent="red").id
        with node.as_caller("blue.test") as blue, node.as_caller("red.test") as red:
            theirs = blue.changes(held)
            assert blue.held_changes() == []
            for call in (theirs.info, theirs.list, theirs.patch, theirs.apply, theirs.discard):
                with pytest.raises(NotFoundError):
                    call()
            assert [each.path for each in red.changes(held).apply()] == ["a"]


def test_what_the_host_does_to_other_files_is_no_conflict(one_project):
    one_project.host(FILES)
    changes = reviewed(one_project, "echo two >>a; touch b; mv dir/c dir/d")
    one_project.host("touch a; echo host | tee b dir/new")
    changes.apply()
    assert one_project.host("cat a b; ls dir").split() == ["one", "two", "host", "d", "new"]


def test_a_file_that_the_host_adds_to_a_deleted_directory_is_not_lost(one_project):
    one_project.host(FILES)
    changes = reviewed(one_project, "rm -r dir")
    one_project.host("echo host >dir/new")
    changes = reviewed(one_project, "test ! -e dir")
    assert listed(changes) == {"dir": "deleted", "dir/c": "deleted", "dir/new": "deleted!"}
    changes.apply(conflicts="skip")
    assert one_project.host("cat dir/*") == "host"


def test_an_apply_follows_no_link_on_either_side(any_node):
    project = Project(
        any_node, f"{FILES}; mkdir ../victim; echo safe >../victim/c; ln -s ../victim out"
    )
    script = "echo x | tee dir/c dir/new; rm out; mkdir out; echo x >out/c; ln -sf ../victim/c a"
    changes = reviewed(project, script)
    project.host("rm -r dir; ln -s ../victim dir")
    assert b"safe" not in changes.patch()
    with pytest.raises(ConflictError, match="'dir'"):
        changes.apply(["dir/new"])
    changes.apply(conflicts="skip")
    changes.apply(conflicts="overwrite")
    assert project.host("cat ../victim/* out/c dir/new; readlink a").split() == [
        "safe",
        "x",
        "x",
        "../victim/c",
    ]


def test_what_would_run_on_the_host_is_pointed_out(one_project):
    one_project.host(f"{GIT} init -q")
    risky = [".git/hooks/post-commit", ".git/commondir", "sub/.git/config", ".vscode/tasks.json"]
    harmless = [".git/refs/heads/config", ".git/hooks/x.sample", "config", "hooks/a", "Makefile"]
    script = f"for f in {' '.join(risky + harmless)}; do mkdir -p $(dirname $f); echo . >$f; done"
    changes = reviewed(one_project, script)
    assert {each.path for each in changes.list() if each.runs_on_host} == {*risky}
    said = one_project.node.cli("changes", "apply", changes.id)
    assert (said.returncode, said.stderr.count("the host would run")) == (0, len(risky))


def test_a_sandbox_with_a_lower_uid_goes_on_from_the_changes_to_a_workspace_of_roots(root):
    high, low = (
        {"uids": {"first": first, "count": 100}} for first in (1_810_000_000, 1_805_000_000)
    )
    with (
        Node(root, high) as one,
        one.sibling(**low, mounts=[{"path": str(one.shared), "writable": True}]) as other,
    ):
        spec = {"workspace": str(workspace := one.workspace()), "review": True}
        (workspace / "a").touch()
        one.out("rm a; echo held >b", spec)
        assert other.out("mv b a; cat a", spec) == "held"


def test_held_changes_outlive_the_node_and_the_next_run_goes_on_from_them(anyone):
    with Node(anyone, {}) as node:
        project = Project(node, FILES)
        first = project.launch(review=True, protect=["absent"])
        sh(first, "echo two >>a; rm .env; touch b")
        node.crash()
        project.client = node.client
        assert listed(node.client.changes(first.id)) == {".env": "deleted", "a": "modified"}
        project.host("echo host >dir/c")
        second = project.run("cat a; test ! -e .env; echo more >>dir/c", review=True)
        assert second.stdout == b"one\ntwo\n"
        assert f"changes held for {first.id}" in node.client.sandbox(second.id).info().warnings[0]
        apart = project.run("cat a; touch own", review=True, changes="new")
        assert (apart.stdout, [each.id for each in node.client.held_changes()]) == (
            b"one\n",
            [second.id, apart.id],
        )
        with project.launch(review=True, changes=first.id) as third:
            with pytest.raises(InUseError, match=third.id):
                project.launch(review=True, changes=second.id)
            assert project.run("ls own || true", review=True).stdout == b""
        node.client.changes(first.id).apply()
        assert project.host("cat a dir/c").split() == ["one", "two", "host", "more"]


def test_a_sandbox_keeps_its_held_changes_through_hibernation(one_project):
    with one_project.launch(
        review=True, hibernate=True, protect=["absent"], changes="new"
    ) as sandbox:
        sh(sandbox, "echo one >a")
        sandbox.hibernate()
        assert which_succeed(sandbox, {"kept": "cat a", "guarded": "echo >absent"}) == ["kept"]
    assert (one_project.names(), listed(one_project.client.changes(sandbox.id))) == (
        [],
        {"a": "added"},
    )


def test_an_apply_that_is_killed_loses_nothing(any_node, dice):
    project = Project(
        any_node, "for i in $(seq 300); do echo old >f$i; mkdir d$i; touch d$i/x k$i; done"
    )
    script = """
        for i in $(seq 300); do echo new >f$i; done; rm -r d* k*
        for i in $(seq 300); do echo file >d$i; echo k$i; done | xargs mkdir
        head -c 20M /dev/zero >big
    """
    with project.launch(review=True) as sandbox:
        sh(sandbox, script)
        seen = tree_of(sandbox, ".")
    changes, kills = project.client.changes(sandbox.id), 0

    def kill_when(condition):
        while not (done.is_set() or condition()):
            pass
        for each in any_node.sandbox_processes():
            with contextlib.suppress(psutil.Error):
                if "nodeagent.applier" in each.cmdline():
                    each.kill()

    path = project.path
    for condition in (
        lambda: not (path / f"k{dice.randrange(200, 299)}").exists(),
        (path / "big").exists,
        (path / "d150").is_file,
        (path / "k150").is_dir,
    ):
        done = threading.Event()
        (killer := threading.Thread(target=kill_when, args=[condition])).start()
        try:
            changes.apply()
        except NotFoundError:
            break
        except NodeagentError as error:
            kills += "applier was killed" in str(error)
        finally:
            done.set()
            killer.join()
        assert {each.read_text() for each in path.glob("f*")} <= {"old\n", "new\n"}
    with contextlib.suppress(NotFoundError):
        changes.apply()
    assert (tree_on_host(path), kills > 0) == (seen, True)


def test_held_changes_count_against_the_disk_limit(project):
    spec = project.spec(review=True, limits={"disk": "8Mi"})
    result = project.node.sh("head -c 30M /dev/zero >big", spec)
    assert (result.reason, "held changes" in result.message) == ("disk_full", True)
    assert listed(project.client.changes(result.id)) == {"big": "added"}


def test_what_would_get_round_a_review_is_refused(one_project):
    mounts = [{"path": str(one_project.above), "writable": True, "at": "/above"}]
    with pytest.raises(RefusedError, match=r"review: the writable mount .* would get round it"):
        one_project.launch(review=True, mounts=mounts)
    changes = reviewed(one_project, "touch a")
    for path in ("../a", "/a", ""):
        with pytest.raises(InvalidInputError, match="from the top of the workspace"):
            changes.apply([path])
    with pytest.raises(NotFoundError, match="nothing has changed at 'b'"):
        changes.apply(["a", "b"])
    with one_project.node.sibling() as other, pytest.raises(RefusedError, match="not under a root"):
        other.client.changes(changes.id).apply()
    assert one_project.names() == []


def test_a_purge_erases_an_agents_held_changes(one_project, agent):
    one_project.node.sh("touch a", one_project.spec(review=True), agent=agent)
    assert agent in [each.agent for each in one_project.client.held_changes()]
    one_project.client.purge_agent(agent, "a test")
    assert agent not in [each.agent for each in one_project.client.held_changes()]


def test_the_commands_need_no_daemon(user):
    repo = user.directory()
    user.file(repo / "a", "one\n")
    script = "echo two >>a; printf x >$'\\e[2Jodd\\xff'"
    ran = user.cli("run", "--workspace", repo, "--review", "--", "bash", "-c", script)
    (held,) = (
        e
        for e in json.loads(user.cli("changes", "ls", "--json").stdout)
        if e["workspace"] == str(repo)
    )
    assert f"2 changes are held; see `nodeagent changes diff {held['id']}`" in ran.stderr
    assert "  A \\x1b[2Jodd\\udcff\n  M a\n" in user.cli("changes", "ls", held["id"]).stdout
    assert "+two" in user.cli("changes", "diff", held["id"], repo / "a").stdout
    assert user.cli("changes", "apply", held["id"], "a").stdout == "M a\n"
    assert user.cli("changes", "discard", held["id"]).returncode == 0
    assert (os.listdir(repo), (repo / "a").read_text()) == (["a"], "one\ntwo\n")
    rows = user.cli("audit", "--sandbox", held["id"], "--event", "changes.apply", "--json").stdout
    assert json.loads(rows)["paths"] == ["a"]


def test_held_changes_in_the_first_format_are_applied(one_project):
    """This spells out what a node stores. Every later version must read it."""
    one_project.host("echo one | tee edited deleted both; echo host >both")
    files = one_project.node.volume / "changes/0123456789ab.01234567/files"
    (upper := files / "upper").mkdir(parents=True)
    for name in ("edited", "both"):
        (upper / name).write_text("two\n")
    os.mknod(upper / "deleted", stat.S_IFCHR)
    base = "f644:2c8b08da5ce60398e1f19af0e5dccc74"
    bases = dict.fromkeys(["edited", "deleted", "both"], base)
    (files / "bases.json").write_text(json.dumps({"started_ns": 1, "bases": bases}))
    record = {"workspace": str(one_project.path), "agent": "", "started_ns": 1}
    record["sandboxes"] = ["0123456789ab"]
    files.with_name("record.json").write_text(json.dumps(record))
    for path in (files, *files.rglob("*")):
        os.chown(path, one_project.uid, one_project.uid)
    changes = one_project.client.changes("0123456789ab")
    assert listed(changes) == {"both": "modified!", "deleted": "deleted", "edited": "modified"}
    changes.apply(conflicts="overwrite")
    assert one_project.host("cat *") == "two\ntwo"
