"""Work that gVisor, left to itself, gets wrong."""

import os
import shutil

import pytest

from tests.rigs.nodes import Node

UNTRUSTED = {"tier": "untrusted"}


@pytest.fixture
def both(nodes_by_backend):
    return nodes_by_backend("bubblewrap")


def is_warned(sandbox):
    return any("file locks do not hold" in each for each in sandbox.info().warnings)


@pytest.mark.parametrize(
    "tiers", ["untrusted untrusted", "standard untrusted", "untrusted standard"]
)
def test_the_second_user_of_a_workspace_is_warned_that_locks_do_not_hold(both, agent, tiers):
    first, second = ({"tier": each} for each in tiers.split())
    with both.client.launch(spec=first, agent=agent) as one:
        with both.client.launch(spec=second, agent=agent) as other:
            assert (is_warned(one), is_warned(other)) == (False, True)
        with both.client.launch(spec=second, agent=f"{agent}-2") as stranger:
            assert not is_warned(stranger)
    assert both.sh("true", second, agent=agent).warnings == ()


def test_the_warning_reaches_another_node_a_host_workspace_and_the_command_line(both, agent):
    workspace = both.workspace()
    with both.client.launch(spec=UNTRUSTED, agent=agent), both.sibling() as other:
        assert "locks do not hold" in other.cli("run", "--agent", agent, "true").stderr
    with both.client.launch(spec={"workspace": workspace}):
        assert both.sh("true", UNTRUSTED | {"workspace": workspace}).warnings


def test_between_sandboxes_on_bubblewrap_locks_hold_and_no_one_is_warned(both, agent):
    program = """
import sqlite3
base = sqlite3.connect("base", timeout=99, isolation_level=None)
base.executescript("pragma synchronous = off; create table if not exists rows (a)")
for _ in range(500):
    base.execute("insert into rows values (1)")
"""
    writers = [both.client.launch(["python3", "-c", program], agent=agent) for _ in range(2)]
    assert [(each.wait().outcome.exit_code, is_warned(each)) for each in writers] == [
        (0, False)
    ] * 2
    count = "import sqlite3; print(*sqlite3.connect('base').execute('select count(*) from rows'))"
    assert both.client.run(["python3", "-c", count], agent=agent).stdout == b"(1000,)\n"


@pytest.mark.parametrize(
    "command",
    [
        ["node", "-e", "for (const all = [];;) all.push(Buffer.alloc(1 << 24, 1))"],
        ["python3", "-c", "all = []\nwhile True: all.append(b'x' * 2**24)"],
    ],
    ids=["node", "python"],
)
def test_a_program_that_passes_the_memory_cap_ends_as_out_of_memory(either, command):
    spec = {"limits": {"memory": "200Mi"}, "timeout": "60s"}
    assert either.client.run(command, spec).reason == "out_of_memory"
    sandbox = either.client.launch(spec=spec)
    assert sandbox.exec(command).reason == "out_of_memory"


@pytest.mark.parametrize("directory", ["/tmp", "/var/tmp", "/run", "/dev/shm", "/workspace"])
def test_each_temporary_directory_is_under_the_disk_limit(either, directory):
    script = f"cd {directory}; for n in 1 9; do head -c ${{n}}M /dev/zero >f && echo $n; done; rm f"
    assert either.out(script, {"limits": {"disk": "4Mi"}}) == "1"


def test_the_hosts_edits_to_a_workspace_are_seen_at_once(either):
    workspace = either.workspace()
    with either.client.launch(spec={"workspace": workspace}) as sandbox:
        assert sandbox.exec(["cat", "file"]).exit_code == 1
        for text in ("first", "the second"):
            (workspace / "new").write_text(text)
            os.replace(workspace / "new", workspace / "file")
            assert sandbox.exec(["cat", "file"]).stdout.decode() == text


def test_a_release_that_looks_for_programs_beside_runsc_starts(root):
    """This runsc stands in for one: like it, it runs a program from gvisor-bin beside itself."""
    release = root.directory()
    (release / "gvisor-bin").mkdir(mode=0o755)
    shutil.copy(shutil.which("runsc"), release / "gvisor-bin/sentry")
    (release / "runsc").write_text('#!/bin/sh\nexec "${0%/*}/gvisor-bin/sentry" "$@"\n')
    (release / "runsc").chmod(0o755)
    with Node(root, {}, env={"PATH": f"{release}:/usr/bin"}) as node:
        assert "gVisor" in node.out("dmesg", UNTRUSTED)
