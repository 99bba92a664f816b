"""`same_path`, writable mounts, mounts within others, and git's other checkouts."""

import pytest

from nodeagent.model.errors import HostError, InvalidInputError, RefusedError
from tests.repository.conftest import GIT, Project, which_succeed
from tests.rigs.trees import sh

REPOSITORY = f"{GIT} init -q; echo a >a; git add a; {GIT} commit -qm one"
COMMIT = f"echo b >b; git status --porcelain; git add b; {GIT} commit -qm inside"


def test_a_venv_and_absolute_links_work_on_both_sides_with_same_path(project):
    make = "python3 -m venv --without-pip {0}; echo {0} >{0}/file; ln -s $PWD/{0}/file {0}/link"
    use = "cat {0}/link; . {0}/bin/activate; python -c 'import sys; print(sys.prefix)'"
    project.host(make.format("outer"))
    inside = project.run(f"{make.format('inner')}; {use.format('outer')}", same_path=True)
    assert inside.stdout.decode().split() == ["outer", f"{project.path}/outer"]
    assert project.host(use.format("inner")).split() == ["inner", f"{project.path}/inner"]
    assert project.node.sh("cat outer/link", project.spec()).exit_code == 1


def test_a_mount_is_writable_only_if_it_says_so(project):
    project.host("mkdir cache; echo a >file")
    mounts = [{"path": str(project.path / name), "at": f"/{name}"} for name in ("cache", "file")]
    ways = {"directory": "echo b >/cache/new", "file": "echo b >>/file"}
    with project.client.launch(spec={"mounts": mounts}) as sandbox:
        assert which_succeed(sandbox, ways) == []
    with project.client.launch(
        spec={"mounts": [m | {"writable": True} for m in mounts]}
    ) as sandbox:
        assert which_succeed(
            sandbox, ways | {"setuid": "chmod u+s /cache/new; test -u /cache/new"}
        ) == [*ways]
    assert project.host("cat file cache/new; stat -c %u cache/new") == f"a\nb\nb\n{project.uid}"


def test_mounts_go_inside_a_workspace_and_a_sessions_home_and_leave_nothing(project, agent):
    project.host("mkdir ../data; echo [user] >../gitconfig")
    mounts = [
        {"path": str(project.above / "gitconfig"), "at": "/home/agent/.gitconfig"},
        {"path": str(project.above / "data"), "at": "/workspace/in/data", "writable": True},
        {"path": str(project.above / "gitconfig"), "at": "/workspace/in/data/again"},
    ]
    with project.client.launch(spec=project.spec(mounts=mounts), agent=agent, session="s") as box:
        assert sh(box, "cat ~/.gitconfig in/data/again; touch in/data/new") == "[user]\n[user]"
        assert which_succeed(box, {"write": "echo >~/.gitconfig", "rm": "rm ~/.gitconfig"}) == []
    assert (project.names(), project.host("ls ../data")) == ([], "new")
    assert b".gitconfig" not in project.node.sh("ls -A ~", agent=agent, session="s").stdout


def test_a_link_that_is_planted_on_the_way_to_a_mount_point_is_not_followed(project):
    project.host("mkdir ../data ../victim; ln -s ../victim in")
    mounts = [{"path": str(project.above / "data"), "at": "/workspace/in/data"}]
    with pytest.raises(HostError, match="'in/data': there is a link on the way"):
        project.launch(mounts=mounts)
    assert project.host("ls ../victim; rm in") == ""
    project.run("test -d in/data", mounts=mounts)


def test_nor_is_a_link_in_a_snapshot(project):
    project.host("echo a >file")
    with project.client.launch() as sandbox:
        sh(sandbox, "mkdir real; ln -s /tmp in; ln -s /tmp ~/in")
        sandbox.snapshot("linked")

    def read_at(at):
        spec = {"snapshot": "linked", "mounts": [{"path": str(project.path), "at": at}]}
        return project.node.out(f"cat {at}/file", spec)

    for at in ("/workspace/in/data", "/home/agent/in"):
        with pytest.raises(HostError, match=f"'{at}': there is a link on the way"):
            read_at(at)
    assert read_at("/workspace/real/data") == "a"


def test_a_read_only_mount_protects_its_own_place_and_warns_elsewhere(one_project):
    one_project.host("mkdir -p .git/hooks")
    mounts = [{"path": str(one_project.path / ".git/hooks")}]
    ways = {"write": "touch .git/hooks/post-commit", "parent": "mv .git x"}
    with one_project.launch(mounts=mounts, same_path=True) as sandbox:
        assert (which_succeed(sandbox, ways), sandbox.info().warnings) == ([], ())
    with one_project.launch(mounts=mounts) as sandbox:
        assert "protects nothing" in sandbox.info().warnings[0]
        assert which_succeed(sandbox, ways) == [*ways]


def test_a_workspace_can_lie_in_a_read_only_mount(project):
    mounts = [{"path": str(project.above)}]
    with project.launch(mounts=mounts, same_path=True) as sandbox:
        assert which_succeed(sandbox, {"in": "touch a", "above": "touch ../a"}) == ["in"]


CHECKOUTS = {
    "worktree": ("git worktree add -q ../work; git worktree add -q ../other", "../work"),
    "submodule": (
        "git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib lib",
        "lib",
    ),
}


@pytest.mark.parametrize("kind", CHECKOUTS)
def test_a_worktree_or_a_submodule_can_be_committed_to_with_same_path(project, kind):
    project.host(f"{REPOSITORY}; {CHECKOUTS[kind][0]}")
    main, project.path = project.path, (project.path / CHECKOUTS[kind][1]).resolve()
    ways = {
        "hook": "echo x >$(git rev-parse --git-path hooks)/post-commit",
        "config": "git config core.fsmonitor x",
        "commondir": "echo /tmp >$(git rev-parse --git-dir)/commondir",
        "pointer": "echo 'gitdir: /tmp' >.git",
        "main": f"cat {main}/a",
    }
    with project.launch(same_path=True) as sandbox:
        assert sh(sandbox, f"{COMMIT}; git worktree prune; git gc -q") == "?? b"
        assert which_succeed(sandbox, ways) == []
    assert project.host("git log -1 --format=%s; git status --porcelain") == "inside"
    assert project.host("git worktree list | wc -l", main) == ("3" if kind == "worktree" else "1")
    with project.launch() as sandbox:
        assert "git needs `same_path`" in sandbox.info().warnings[0]


def test_a_forged_pointer_mounts_no_other_repository(one_project):
    project = one_project
    project.host(f"mkdir ../victim; cd ../victim; {REPOSITORY}; git worktree add -q ../theirs")
    for target in ("victim/.git", "victim/.git/worktrees/theirs"):
        project.host(f"echo 'gitdir: {project.above}/{target}' >.git")
        plan = project.client.plan(spec=project.spec(same_path=True))
        assert [each.source for each in plan.mounts if each.kind == "host"] == [str(project.path)]


@pytest.mark.parametrize("same_path", [False, True])
def test_pruning_in_the_main_checkout_leaves_the_hosts_worktrees(project, same_path):
    project.host(f"{REPOSITORY}; git worktree add -q ../work")
    own = "git worktree add -q own; rm -r own"
    prune = "git worktree prune; git -c gc.worktreePruneExpire=now gc -q"
    with project.launch(same_path=same_path) as sandbox:
        assert sh(sandbox, f"{own}; {prune}; ls .git/worktrees") == "work"
        assert project.host("git -C ../work status --porcelain; git worktree remove ../work") == ""
        assert sh(sandbox, "echo alive") == "alive"


def test_a_policy_bounds_each_new_key(node, agent):
    project = Project(node, f"{REPOSITORY}; git worktree add -q ../work; echo s3cret >key")
    client, data = node.client, {"path": str(node.workspace())}
    policy = project.spec(mounts=[data], hide=["key"], protect=["a"], review=True)
    client.set_agent(agent, policy)
    plan = client.plan(spec={"hide": ["more"], "protect": []}, agent=agent)
    assert [(each.kind, each.glob) for each in plan.guards if each.kind != "keep"] == [
        ("hide", "key"),
        ("hide", "more"),
        ("protect", "a"),
    ]
    assert plan.review
    assert not client.plan(spec={"ephemeral": True, "mounts": []}, agent=agent).review
    for asked, words in (
        ({"review": False}, "review"),
        ({"mounts": [data | {"writable": True}]}, "writable"),
    ):
        with pytest.raises(RefusedError, match=words):
            client.plan(spec=asked, agent=agent)
    looser = {
        "key is no longer guarded": {"hide": []},
        "a is no longer guarded": {"protect": []},
        "review": {"review": False},
        "writable mount": {"mounts": [data | {"writable": True}]},
        "same_path": {"same_path": True},
    }
    for words, change in looser.items():
        (way,) = client.set_agent(agent, policy | change, reason="a test").weakening
        assert words in way
        assert client.set_agent(agent, policy).weakening == ()

    worktree = {"workspace": str(project.above / "work")}
    client.set_agent(agent, worktree, reason="a test")
    with pytest.raises(RefusedError, match="repository too"):
        client.plan(spec={"same_path": True}, agent=agent)
    client.set_agent(agent, worktree | {"same_path": True}, reason="a test")
    assert node.sh("git status", agent=agent).exit_code == 0


@pytest.mark.parametrize("tighter", [{"hide": ["b"]}, {"protect": ["b"]}, {"review": True}])
def test_a_live_sandbox_that_lacks_a_new_guard_is_stopped(one_project, agent, tighter):
    client, policy = one_project.client, one_project.spec(hide=["a"])
    client.set_agent(agent, policy)
    sandbox = client.launch(agent=agent)
    client.set_agent(agent, policy | {"timeout": "1h"})
    assert sandbox.info().state == "running"
    client.set_agent(agent, policy | tighter, reason="a test")
    assert f"{next(iter(tighter))}: " in sandbox.wait().outcome.message


@pytest.mark.parametrize("key", ["same_path", "review"])
def test_a_key_that_needs_a_host_workspace_is_refused_without_one(node, key):
    with pytest.raises(InvalidInputError, match=f"{key}: is for a directory of the node"):
        node.client.plan(spec={key: True})
