"""`hide` and `protect`, each beside a control, on both backends and as an ordinary user."""

import os

import pytest

from nodeagent.model.errors import FileAccessError, HostError, InvalidInputError, RefusedError
from tests.repository.conftest import GIT, Project, which_succeed
from tests.rigs.nodes import Node, eventually
from tests.rigs.trees import sh

SECRETS = """
mkdir -p app/deep keys real; echo s3cret | tee .env app/deep/.env keys/a real/target >/dev/null
ln .env hard; ln -s real/target linked.pem; echo s3cret >$'caf\\xe9 [1]\\n.pem'; echo open >app/code
""".replace("\\\\", "\\")
READS = {
    "file": "grep s3cret .env",
    "deep": "grep s3cret app/deep/.env",
    "directory": "grep s3cret keys/a",
    "hard_link": "grep s3cret hard",
    "link_target": "grep s3cret real/target",
    "odd_name": "grep s3cret caf*.pem",
    "new_link": "ln -s .env s && grep s3cret s",
    "new_hard_link": "ln .env h && grep s3cret h",
    "by_proc": "grep s3cret /proc/self/root/workspace/.env",
    "chmod": "chmod 644 .env && grep s3cret .env",
    "anywhere": "grep -rs s3cret /workspace /run /tmp | grep .",
    "rename": "mv .env moved && grep s3cret moved",
    "parent": "mv app other && grep s3cret other/deep/.env",
    "delete": "rm real/target",
}
WRITES = {
    "append": "echo x >>conf/sub/file",
    "truncate": "perl -e 'truncate \"conf/sub/file\", 0'; test ! -s conf/sub/file",
    "chmod": "chmod 777 conf/sub/file; test -x conf/sub/file",
    "hard_link": "ln conf/sub/file h && echo x >>h",
    "old_hard_link": "echo x >>hard",
    "in_directory": "echo x >hooks/new",
    "link_target": "echo x >>scripts/check",
    "dangling_link": "echo x >scripts/later",
    "absent": "echo x >absent",
    "absent_below": "mkdir -p new/er && echo x >new/er/file",
    "link": "rm alias && echo x >alias",
    "file_in_the_way": "rm plain && mkdir plain",
    "rename_over": 'echo x >t && python3 -c \'import os; os.rename("t", "conf/sub/file")\'',
    "delete": "rm conf/sub/file",
    "parent": "mv conf/sub conf/other",
    "grandparent": 'python3 -c \'import os; os.rename("conf", "gone")\'',
    "link_parent": "mv scripts gone2",
    "directory": "mv hooks gone3",
}
FILES = """
mkdir -p conf/sub hooks scripts; echo kept | tee conf/sub/file scripts/check plain >/dev/null
ln conf/sub/file hard; ln -s conf/sub/file alias
ln -s ../scripts/check hooks/check; ln -s ../scripts/later hooks/later
"""
PROTECTED = ["conf/sub/file", "hooks", "absent", "new/er/file", "alias", "plain/inside"]


def test_a_hidden_path_cannot_be_read_in_any_way(project):
    project.host(SECRETS)
    before = project.names()
    with project.launch(hide=["**/.env", "keys", "*.pem"]) as sandbox:
        assert which_succeed(sandbox, READS) == []
        assert sh(sandbox, "rm -f s; cat app/code; echo more >app/deep/new") == "open"
        with pytest.raises(FileAccessError):
            sandbox.files.read(".env")
    assert project.names() == sorted([*before, "app/deep/new"])
    with project.launch() as control:
        assert which_succeed(control, READS) == [*READS]


def test_a_protected_path_cannot_be_changed_in_any_way(project):
    project.host(FILES)
    before = project.names()
    with project.launch(protect=PROTECTED) as sandbox:
        assert which_succeed(sandbox, WRITES) == []
        assert sh(sandbox, "rm t; cat alias hooks/check") == "kept\nkept"
        # What lies beside it is as free as ever, even for a bare rename, as in `git mv`.
        sh(
            sandbox,
            'touch conf/sub/a; python3 -c \'import os; os.rename("conf/sub/a", "a")\'; rm a',
        )
    assert (project.names(), project.host("cat hard scripts/check")) == (before, "kept\nkept")
    with project.launch() as control:
        assert which_succeed(control, WRITES) == [*WRITES]


def test_a_guard_holds_in_every_mount_that_shows_the_path(project):
    project.host("mkdir sub; echo s3cret >sub/key; echo kept >sub/file")
    mounts = [
        {"path": str(project.above), "at": "/above"},
        {"path": str(project.path / "sub"), "at": "/again", "writable": True},
        {"path": str(project.path / "sub/key"), "at": "/key"},
    ]
    ways = {
        "above": "grep s3cret /above/repo/sub/key",
        "below": "grep s3cret /again/key",
        "itself": "grep s3cret /key",
        "write": "echo x >/again/file",
    }
    with project.launch(mounts=mounts, hide=["sub/key"], protect=["sub/file"]) as sandbox:
        assert which_succeed(sandbox, ways) == []
    with project.launch(mounts=mounts) as control:
        assert which_succeed(control, ways) == [*ways]


def test_a_directory_that_an_earlier_sandbox_locked_gives_nothing_away(project):
    project.host("mkdir a b; echo s3cret | tee a/.env b/key; chmod 0 a b")
    ways = {"glob": "chmod 700 a; grep s3cret a/.env", "named": "chmod 700 b; grep s3cret b/key"}
    with project.launch(hide=["**/.env", "b/key"]) as sandbox:
        assert which_succeed(sandbox, ways) == []
    with project.launch() as control:
        assert which_succeed(control, ways) == [*ways]


def test_placeholders_do_not_disturb_git_on_either_side(project):
    project.host(f"{GIT} init -q; rm -r .git/hooks; echo a >a; git add a; {GIT} commit -qm one")
    names = [".git/hooks", ".git/commondir", ".git/config.worktree", ".vscode/tasks.json", ".envrc"]
    with project.launch(protect=names) as sandbox:
        sh(sandbox, f"echo b >b; git add -A; {GIT} commit -qm inside")
        assert (
            project.host(f"echo c >c; git add -A; {GIT} commit -qm out; git ls-files") == "a\nb\nc"
        )
        assert sh(sandbox, "git status --porcelain") == ""
    assert not any((project.path / name).exists() for name in [*names, ".vscode"])


def test_a_placeholder_stays_until_the_last_sandbox_that_needs_it_has_ended(one_project):
    project, spec = one_project, {"protect": ["a/b"]}
    with project.node.sibling(mounts=[{"path": str(project.above), "writable": True}]) as other:
        first = project.launch(**spec)
        with other.client.launch(spec=project.spec(**spec)) as second:
            first.stop(0)
            assert which_succeed(second, {"write": "echo x >a/b || echo x >a/b/c"}) == []
            assert not other.rows("guard", sandbox=second.id)
    assert project.names() == []


def test_the_next_node_removes_the_placeholders_of_one_that_was_killed(anyone):
    with Node(anyone, {}) as node:
        project = Project(node)
        project.launch(protect=["a/b", "c", "used"])
        project.host("touch used/file")
        assert project.names() == ["a", "a/b", "c", "used", "used/file"]
        node.crash()
        assert project.names() == ["used", "used/file"]


REPLACEMENTS = {
    "rename over": "echo s3cret >sub/new; mv sub/new sub/key",
    "move away": "mv sub/key sub/old; echo s3cret >sub/key",
    "remove": "rm sub/key",
    "new parent": "mv sub old; mkdir -p sub; echo s3cret >sub/key",  # The node may make it first.
    "a link": "echo s3cret >target; ln -sf ../target sub/key",
}


@pytest.mark.parametrize("how", REPLACEMENTS)
def test_a_path_that_the_host_replaces_is_guarded_again(any_node, how):
    project = Project(any_node, "mkdir sub; echo s3cret >sub/key")
    with project.launch(hide=["sub/key"]) as sandbox:
        project.host(REPLACEMENTS[how])
        eventually(lambda: any_node.rows("guard", sandbox=sandbox.id))
        project.host("echo s3cret >sub/key")
        ways = {"read": "grep s3cret sub/key", "delete": "rm sub/key", "parent": "mv sub elsewhere"}
        assert which_succeed(sandbox, ways | {"control": "touch sub/other"}) == ["control"]
    assert (project.path / "sub/key").read_text() == "s3cret\n"


def test_a_link_that_the_host_replaces_still_hides_what_it_leads_to(one_project):
    project = one_project
    project.host("mkdir a b; echo s3cret | tee a/key b/key one two; ln -s a dir; ln -s one file")
    with project.launch(hide=["dir/key", "file"]) as sandbox:
        for count, script in enumerate(["ln -sfn b dir", "ln -sf two file", "sed -i '' file"], 1):
            project.host(script)
            eventually(lambda n=count: len(project.node.rows("guard", sandbox=sandbox.id)) >= n)
            ways = {"dir": "grep s3cret dir/key", "file": "grep s3cret file", "control": "ls dir"}
            assert which_succeed(sandbox, ways) == ["control"]


def test_a_hidden_link_in_a_protected_directory_is_guarded_again(any_node):
    project = Project(any_node, "mkdir conf; echo s3cret | tee one two; ln -s ../one conf/key")
    with project.launch(protect=["conf"], hide=["conf/key"]) as sandbox:
        ways = {"link": "grep s3cret conf/key", "other": "grep s3cret two"}
        assert which_succeed(sandbox, ways) == ["other"]
        project.host("ln -sf ../two conf/key")
        eventually(lambda: any_node.rows("guard", sandbox=sandbox.id))
        assert which_succeed(sandbox, ways) == []


@pytest.mark.parametrize("path", ["sub/key", "sub"])
def test_under_review_a_hidden_path_that_the_host_moves_stops_the_sandbox(project, path):
    project.host("mkdir sub; echo s3cret | tee sub/key other")
    with project.launch(review=True, hide=["sub/key"]) as sandbox:
        project.host("mv other moved; echo s3cret >sub/new; mv sub/new sub/key")
        assert which_succeed(sandbox, {"list": "ls -l sub", "read": "cat sub/key"}) == ["list"]
        project.host(f"mv {path} old")
        assert f"the host replaced '{path}'" in sandbox.wait().outcome.message


def test_a_request_cannot_get_round_a_policys_guards(one_project, agent):
    project = one_project
    project.host("mkdir sub ../data; echo s3cret >sub/key")
    above = {"path": str(project.above), "at": "/src"}
    data = {"path": str(project.above / "data"), "at": "/data"}
    project.client.set_agent(agent, project.spec(mounts=[above, data], hide=["sub/key"]))
    with pytest.raises(RefusedError, match="ephemeral: would drop the guards"):
        project.client.launch(spec={"ephemeral": True}, agent=agent)
    with pytest.raises(RefusedError, match="beneath the mount at '/workspace/sub'"):
        project.client.launch(
            spec={"mounts": [above, data | {"at": "/workspace/sub"}]}, agent=agent
        )
    for spec in ({}, {"ephemeral": True, "mounts": []}):
        result = project.node.sh("cat /src/repo/sub/key; echo ran", spec, agent=agent)
        assert result.stdout == b"ran\n"


def test_a_guard_reaches_into_a_mount_in_the_workspace_and_leaves_nothing_there(one_project):
    one_project.host("mkdir ../data")
    mounts = [{"path": str(one_project.above / "data"), "at": "/workspace/data", "writable": True}]
    with one_project.launch(mounts=mounts, protect=["data/conf"], hide=["data/.env"]) as sandbox:
        ways = {"make": "echo x >data/conf", "list": "ls data/.env", "other": "touch data/other"}
        assert which_succeed(sandbox, ways) == ["list", "other"]
    assert one_project.host("ls -A ../data") == "other"


def test_git_config_on_the_host_leaves_the_config_protected_each_time(any_node):
    project = Project(any_node, f"{GIT} init -q")
    with project.launch(protect=[".git/config"]) as sandbox:
        for count in range(1, 4):
            if count == 3:
                sandbox.pause()
            project.host(f"git config a.b {count}")
            eventually(lambda n=count: len(any_node.rows("guard", sandbox=sandbox.id)) == n)
            assert (sandbox.info().state == "paused") is (count == 3)
            sandbox.unpause()
            ways = {"write": "echo x >>.git/config", "read": f"git config a.b | grep {count}"}
            assert which_succeed(sandbox, ways) == ["read"]


def test_without_a_freezer_a_replaced_path_is_guarded_again_too(user_without_cgroup):
    with Node(user_without_cgroup, {"allow_uncapped": True}) as node:
        project = Project(node, "echo s3cret >key")
        with project.launch(hide=["key"]) as sandbox:
            project.host("echo s3cret >new; mv new key")
            eventually(lambda: node.rows("guard"))
            assert which_succeed(sandbox, {"read": "cat key", "control": "ls"}) == ["control"]


def test_gvisor_is_stopped_when_the_host_replaces_a_guarded_path(nodes_by_backend):
    project = Project(nodes_by_backend("gvisor"), "echo a | tee key other")
    with project.launch(protect=["key"]) as sandbox:
        project.host("echo b >new; mv new other; echo c >>key")
        assert sh(sandbox, "cat other") == "b"
        project.host("echo b >new; mv new key")
        outcome = sandbox.wait().outcome
    assert (outcome.reason, "the host replaced 'key'" in outcome.message) == ("stopped", True)


def test_guards_hold_in_an_agents_workspace_and_in_a_fork(everywhere, agent):
    client, make = everywhere.client, "mkdir d; echo s3cret >d/key"
    guards = {"hide": ["*/key"], "protect": ["absent"]}
    ways = {"read": "grep s3cret d/key", "parent": "mv d e", "make": "echo x >absent"}
    with client.launch(agent=agent) as sandbox:
        sh(sandbox, make)
    with client.launch(spec=guards, agent=agent) as sandbox:
        assert which_succeed(sandbox, ways) == []
    assert [each.name for each in client.workspace(agent).list()] == ["d"]
    with client.launch() as sandbox:
        sh(sandbox, make)
        sandbox.snapshot("first")
    with client.launch(spec={"snapshot": "first", **guards}) as fork:
        assert (which_succeed(fork, ways), fork.diff()) == ([], [])
        fork.snapshot("second")
    with client.launch(spec={"snapshot": "second"}) as control:
        assert which_succeed(control, ways) == [*ways]


def test_guards_hold_against_root_in_an_image(project):
    project.host("echo s3cret | tee key file")
    ways = {"read": "grep s3cret key", "write": "echo x >file", "unmount": "umount key"}
    as_root, guards = {"image": "small", "user": "root"}, {"hide": ["key"], "protect": ["file"]}
    with project.launch(**as_root, **guards) as sandbox:
        assert which_succeed(sandbox, ways) == []
    with project.launch(**as_root) as control:
        assert which_succeed(control, ways) == ["read", "write"]
    with project.client.launch(spec=as_root | guards) as own:
        ways = {"write": "echo x >/workspace/file", "move": "mv /workspace /w", "other": "touch /x"}
        assert which_succeed(own, ways) == ["other"]


def test_what_could_not_be_guarded_is_refused(one_project):
    with pytest.raises(RefusedError, match=r"protect: .* mounts of its own"):
        one_project.launch(protect=["a"], tier="trusted")
    one_project.host("mkdir many; cd many; seq 5001 | xargs touch")
    with pytest.raises(HostError, match="over 5,000 paths"):
        one_project.launch(hide=["many/*"], protect=["absent"])
    assert os.listdir(one_project.path) == ["many"]
    with one_project.launch(hide=["many", "*.pem"]) as sandbox:
        (warning,) = sandbox.info().warnings
    assert "'*.pem' matches nothing" in warning


@pytest.mark.parametrize(
    ("glob", "words"),
    [
        ("/home/ada/repo/.env", "from the top of the workspace"),
        ("~/.ssh", "from the top of the workspace"),
        ("../.env", "from the top of the workspace"),
        ("**.pem", "a whole name"),
        ("!.env.example", "no exceptions"),
        ("*.{pem,key}", "braces are not expanded"),
        ("config\\secrets.yml", "backslash"),
        ("", "write a path"),
    ],
)
def test_a_glob_that_would_silently_guard_nothing_is_refused(node, glob, words):
    with pytest.raises(InvalidInputError, match=rf"hide\[0\]: .*{words}"):
        node.client.plan(spec={"hide": [glob]})
