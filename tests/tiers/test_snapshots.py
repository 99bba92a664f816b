"""Snapshots of sandboxes and of workspaces, the sandboxes that start from them, and diffs."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.model import errors
from nodeagent.model.status import State
from nodeagent.supervisor.snapshots.merging import MAX_LAYERS
from tests.rigs.nodes import PATIENCE, Node, eventually
from tests.rigs.trees import sh, tree_of

ODD_TREE = r"""
    mkdir -p d/sub shut/in ro .wh..wh..opq; echo 1 >d/sub/f; echo 2 >shut/in/f; echo 3 >ro/f
    echo not a whiteout >.wh.d; touch "$(printf 'new\nline')" "$(printf '\377')" ' ' -- -rf empty
    chmod 750 d/sub/f; ln d/sub/f hard; ln shut/in/f z-hard
    ln -s /etc/shadow absolute; ln -s ../../.. up; ln -s loop loop
    echo 4 >private; chmod 0 private shut; chmod 555 ro; chmod 1777 d
    touch -d '2001-02-03 04:05:06.123456789' empty d/sub; echo 5 >~/in-home
"""


def fork(node, name, **spec):
    return node.client.launch(spec={"snapshot": name, **spec})


def changes(sandbox, path=""):
    return [f"{each.change[0].upper()} {each.path}" for each in sandbox.diff(path)]


def test_forks_have_the_snapshots_files_and_none_of_each_others(everywhere):
    origin = everywhere.client.launch()
    sh(origin, ODD_TREE + "echo lost >/tmp/file")
    before, info = tree_of(origin), origin.snapshot("base")
    assert (info.name, info.sandbox, info.has_workspace) == ("base", origin.id, True)
    assert everywhere.client.snapshots() == [info]
    sh(origin, "echo later >hard")
    one, two = fork(everywhere, "base"), fork(everywhere, "base")
    sh(one, "echo one >.wh.d; rm -r .wh..wh..opq ~/in-home")
    assert tree_of(two) == before
    assert (
        sh(two, "ls -A /tmp; stat -c %y empty d/sub").split("\n")
        == ["2001-02-03 04:05:06.123456789 +0000"] * 2
    )
    assert sh(two, "chmod -R u+rX private shut; cat private shut/in/f") == "4\n2"
    assert (two.info().snapshot, everywhere.rows("launch", sandbox=two.id)[0]["snapshot"]) == (
        "base",
        "base",
    )

    with pytest.raises(errors.ConflictError, match="already is a snapshot base"):
        origin.snapshot("base")
    with pytest.raises(errors.InUseError, match=f"sandbox ({one.id}|{two.id}) uses the snapshot"):
        everywhere.client.delete_snapshot("base")
    changed = tree_of(one)
    one.snapshot("next")
    for each in (origin, one, two):
        each.stop(0)
    everywhere.client.delete_snapshot("base")
    with pytest.raises(errors.NotFoundError, match="snapshot: there is no snapshot base"):
        fork(everywhere, "base")
    assert tree_of(fork(everywhere, "next")) == changed


@pytest.mark.parametrize("who", ["agent", "root"])
def test_a_snapshot_has_what_changed_in_its_image_and_outlives_that(everywhere, who):
    origin = everywhere.client.launch(spec={"image": "small", "user": who, "cwd": "/workspace"})
    assert origin.diff() == []
    sh(
        origin,
        "echo w >w; cd /data; echo 3 >>text; mv old /moved; mkdir old; chmod 700 kept",
    )
    assert changes(origin) == [
        "M /data/kept",
        "D /data/old/file",
        "M /data/text",
        "A /moved",
        "A /moved/file",
        "A /workspace/w",
    ]
    assert origin.snapshot("base").size_bytes < 20_000
    origin.stop(0)
    everywhere.client.delete_image("small")
    forked = fork(everywhere, "base")
    seen = sh(
        forked,
        "id -u; ls /data/old; cat /moved/file /data/text /workspace/w; stat -c %a /data/kept",
    )
    assert seen.split() == ["0" if who == "root" else "1000", "old", "one", "two", "3", "w", "700"]
    assert (forked.diff(), forked.info().isolation.image.partition("@")[0]) == ([], "small")
    with pytest.raises(errors.InvalidInputError, match="image: the snapshot has the image small"):
        fork(everywhere, "base", image="other")


def test_a_snapshot_starts_on_another_node_and_the_other_backend(either):
    origin = either.client.launch(spec={"limits": {"disk": "64Mi"}})
    sh(origin, ODD_TREE)
    origin.snapshot("travels")
    tier = "standard" if either.backend == "gvisor" else "untrusted"
    with either.sibling(cache_dir=str(either.account.directory())) as other:
        forked = fork(other, "travels", tier=tier)
        assert forked.info().isolation.backend != either.backend
        assert tree_of(forked) == tree_of(origin)
        with pytest.raises(errors.InUseError):
            either.client.delete_snapshot("travels")
    either.client.delete_snapshot("travels")


WRITER = """
import itertools, os
files = [os.open(name, os.O_WRONLY | os.O_CREAT) for name in ("a", "z")]
open("m", "wb").write(os.urandom(8 << 20))
for count in itertools.count(1):
    for file in files:
        os.pwrite(file, b"%12d" % count, 0)
"""


def assert_is_of_one_instant(node):
    """A large file lies between two counters, which are never more than one step apart."""
    origin = node.client.launch(["python3", "-c", WRITER])
    eventually(lambda: origin.files.exists("z") and origin.files.read("z"))
    origin.snapshot("instant")
    forked = fork(node, "instant")
    first, last = (int(forked.files.read(name)) for name in "az")
    assert first - last in (0, 1)
    eventually(lambda: int(origin.files.read("z")) > last)


def test_a_snapshot_is_of_one_instant(everywhere):
    assert_is_of_one_instant(everywhere)


def test_it_is_so_even_with_no_cgroup_to_freeze(user_without_cgroup):
    with Node(user_without_cgroup, {"allow_uncapped": True}) as node:
        assert_is_of_one_instant(node)


def test_calls_wait_for_a_snapshot_and_a_pause_outlasts_it(everywhere):
    box, is_over = everywhere.client.launch(), threading.Event()

    def use():
        while not is_over.is_set():
            assert (box.shell("echo 1 >>log").exit_code, box.info().state) == (0, State.RUNNING)

    with ThreadPoolExecutor(3) as threads:
        using = threads.submit(use)
        try:
            assert len([*threads.map(box.snapshot, ["one", "two", "three"])]) == 3
        finally:
            is_over.set()
        using.result(PATIENCE)
    box.pause()
    box.snapshot("paused")
    assert box.info().state is State.PAUSED
    box.unpause()
    assert fork(everywhere, "paused").files.read("log") == box.files.read("log")


def test_a_host_workspace_is_refused_and_an_agents_is_left_out(everywhere, agent):
    client, directory = everywhere.client, str(everywhere.workspace())
    on_host = client.launch(spec={"workspace": directory})
    with pytest.raises(errors.SandboxStateError, match="a directory of the node"):
        on_host.snapshot("host")
    with pytest.raises(errors.SandboxStateError, match="'/workspace' is a directory of the node"):
        on_host.diff()
    box = client.launch(agent=agent)
    sh(box, "echo 1 >kept; echo 2 >~/own")
    with pytest.raises(errors.SandboxStateError, match=r"kept on the volume.*`ephemeral`"):
        box.diff()
    assert (changes(box, "~"), box.snapshot("home").has_workspace) == (["A /home/agent/own"], False)
    script = "cat * ~/own"
    sh(box, "echo 3 >kept")
    assert everywhere.sh(script, {"snapshot": "home"}, agent=agent).stdout == b"3\n2\n"

    own = client.launch(spec={"ephemeral": True}, agent=agent)
    sh(own, "echo 4 >temporary; echo 5 >~/own")
    own.snapshot("both")
    assert everywhere.sh(script, {"snapshot": "both"}, agent=agent).stdout == b"4\n5\n"
    in_session = everywhere.sh(script, {"snapshot": "both"}, agent=agent, session="s")
    assert (in_session.stdout, "session's home" in in_session.warnings[0]) == (b"4\n", True)
    with pytest.raises(errors.InvalidInputError, match="would hide the snapshot's workspace"):
        client.launch(spec={"snapshot": "both", "workspace": directory}, agent=agent)


def test_sparse_and_deep_trees_are_kept_or_refused_by_name(everywhere):
    origin = everywhere.client.launch()
    descend = "import os\nfor _ in range({}): {}os.chdir('d' * 20)\n"
    make = descend.format(300, "os.mkdir('d' * 20); ")
    sh(origin, "truncate -s 1T sparse; echo middle | dd of=sparse bs=1G seek=500 conv=notrunc")
    origin.exec(["python3", "-c", make + "open('f', 'w').write('deep')"])
    assert origin.snapshot("hard").size_bytes < 100_000
    forked = fork(everywhere, "hard")
    assert (
        sh(forked, "stat -c %s sparse; dd if=sparse bs=1 skip=500G count=6") == f"{2**40}\nmiddle"
    )
    assert (
        forked.exec(["python3", "-c", descend.format(300, "") + "print(open('f').read())"]).stdout
        == b"deep\n"
    )
    sh(forked, "touch sparse; rm -r d*")
    assert {each.change for each in forked.diff()} == {"deleted"}

    sh(origin, "truncate -s 9T sparse")
    with pytest.raises(errors.FileError, match="in /workspace, 'sparse' is over 8Ti"):
        origin.snapshot("huge")
    if everywhere.backend != "gvisor":  # It takes minutes to make there.
        sh(origin, "rm -r sparse d*")
        origin.exec(["python3", "-c", descend.format(2100, "os.mkdir('d' * 20); ")])
        with pytest.raises(errors.FileError, match="more than 2,048 directories"):
            origin.snapshot("deep")
    assert (sh(origin, "echo alive"), len(everywhere.client.snapshots())) == ("alive", 1)


def test_a_diff_is_a_patch_that_git_applies(everywhere, tmp_path):
    origin = everywhere.client.launch()
    before = {
        "edited": b"a\nb\nc\n",
        "gone": b"\0",
        "binary": b"\0old",
        "touched": b"t\n",
        "to link": b"1",
        "run": b"r\r\n",
    }
    for name, content in before.items():
        origin.files.write(f"repo/{name}", content)
        (tmp_path / name).write_bytes(content)
    origin.snapshot("base")
    box = fork(everywhere, "base")
    script = r"""
        echo outside >~/note; cd repo; rm gone 'to link'; ln -s edited 'to link'; touch touched
        time=$(stat -c %y edited); printf 'a\nB\nc\n' >edited; touch -d "$time" edited; chmod +x run
        mkdir new; printf 'no end' >"new/$(printf 'é\t"')"; touch new/empty passing; rm passing
        { printf '\0'; head -c 999 /dev/urandom; } | tee binary >new/binary
    """
    sh(box, script)
    assert changes(box, "repo") == [
        f"{kind} /workspace/repo/{name}"
        for kind, name in zip(
            "MMDAAAAMM",
            [
                "binary",
                "edited",
                "gone",
                "new",
                "new/binary",
                "new/empty",
                'new/é\t"',
                "run",
                "to link",
            ],
            strict=True,
        )
    ]
    assert changes(box, "/workspace/repo/gone") == ["D /workspace/repo/gone"]
    assert b"+++ b/home/agent/note\n@@ -0,0 +1 @@\n+outside\n" in box.patch()
    subprocess.run(["git", "apply"], input=box.patch("repo"), cwd=tmp_path, check=True)
    applied = {
        str(p.relative_to(tmp_path)): p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()
    }
    assert applied == {name: box.files.read(f"repo/{name}") for name in applied}
    assert (len(applied), (tmp_path / "to link").is_symlink()) == (8, True)
    assert (tmp_path / "run").stat().st_mode & 0o100
    told = box.patch("repo/binary", binary=False)
    assert told.endswith(b"Binary files a/binary and b/binary differ\n")


def test_a_long_chain_is_merged_without_storing_its_base_again(node):
    box = node.client.launch()
    sh(box, "mkdir d; head -c 2M /dev/urandom >base; touch d/0")
    for number in range(MAX_LAYERS + 2):
        expected = tree_of(box)
        info = box.snapshot(f"link-{number}")
        box.stop(0)
        box = fork(node, info.name)
        assert tree_of(box) == expected
        sh(box, f"mv d moved; rm moved/{number}; touch moved/{number + 1} own-{number}; mv moved d")
    blobs = [*(node.volume / "snapshots" / info.name / "layers").iterdir()]
    assert len(blobs) == 3
    assert max(blobs, key=lambda each: each.stat().st_size).stat().st_nlink == MAX_LAYERS + 2
    box.stop(0)
    for each in node.client.snapshots():
        node.client.delete_snapshot(each.name)


def test_a_workspace_is_restored_only_while_no_sandbox_uses_it(everywhere, agent):
    client, workspace = everywhere.client, everywhere.client.workspace(agent)
    with client.launch(agent=agent) as box:
        sh(box, ODD_TREE)
        before = tree_of(box, "/workspace")
        with pytest.raises(errors.InUseError, match=f"sandbox {box.id} uses the workspace"):
            workspace.snapshot("undo")
    apart = client.launch(spec={"ephemeral": True}, agent=agent)
    assert workspace.snapshot("undo").agent == agent
    with client.launch(agent=agent) as box:
        sh(box, "rm -r d hard; echo new >new; chmod 0 .")
        with pytest.raises(errors.InUseError, match=f"sandbox {box.id} uses the workspace"):
            workspace.restore("undo")
    workspace.restore("undo")
    with client.launch(agent=agent) as box:
        assert tree_of(box, "/workspace") == before
        sh(box, "echo its own >>hard; touch d/sub/new")
    assert tree_of(client.launch(spec={"snapshot": "undo"}, agent=agent), "/workspace") == before

    sh(apart, "echo chosen >result")
    apart.snapshot("best")
    workspace.restore("best")
    assert [each.name for each in workspace.list()] == ["result"]
    assert [
        each.name
        for each in (everywhere.volume / "agents" / agent).glob("workspace*")
        if each.is_dir()
    ] == ["workspace"]
    assert [row["snapshot"] for row in everywhere.rows("workspace.restore", agent=agent)] == [
        "undo",
        "best",
    ]
