"""Listing, exporting and purging what an agent keeps, and removing it for its age."""

import asyncio
import io
import os
import subprocess
import tarfile
from datetime import timedelta
from pathlib import Path

import pytest

from nodeagent import AsyncClient
from nodeagent.model import errors
from nodeagent.model.status import State
from tests.rigs.nodes import Node, eventually, now
from tests.rigs.teams import TeamsNode, teams_config
from tests.rigs.trees import sh
from tests.rigs.volumes import contents_of, paths_in
from tests.sessions.conftest import SPEC

MARK = b"only-this-agent-knows"


def fill(node, agent):
    """Leaves the mark in every place where an agent has something. Returns a hibernated sandbox."""
    client, mark = node.client, MARK.decode()
    client.session(agent, "chat").turn(f"say {mark}", "one", SPEC)
    script = f"echo {mark} | tee file ~/file; ln -s /etc/shadow link; mkdir -m 0 shut"
    assert node.sh(script, agent=agent, session="chat").exit_code == 0
    client.workspace(agent).snapshot("undo")
    box = client.launch(spec={"ephemeral": True, "hibernate": True}, agent=agent)
    sh(box, f"echo {mark} >file; truncate -s 1T sparse")
    box.snapshot("base")
    box.hibernate()
    client.set_agent(agent, {"env": {"MARK": mark}})
    return box


def traces_of(node, agent):
    """Returns the paths that have the agent's name or its mark, apart from the trail."""
    node.client.usage()  # So that what is still in memory is on the volume.
    paths = paths_in(node.volume, without=[node.volume / "audit"])
    stored = contents_of((p for p in paths if not p.is_symlink()), max_bytes=1 << 20)
    telling = [p for p, data in stored.items() if MARK in data or agent.encode() in data]
    return telling + [p for p in paths if agent in p.name or p.name.endswith(".tar.zst")]


def test_an_agent_is_listed_exported_and_purged(anyone, agent, tmp_path):
    with Node(anyone, {}) as node:
        client = node.client
        client.workspace("bystander").write("file", b"stays")
        uids = [*node.volume.glob("uids/*")]
        box = fill(node, agent)
        client.set_agent(agent, disabled=True)
        data, bystander = client.agent_data()
        assert (data.agent, data.has_policy, data.disabled) == (agent, True, True)
        assert (data.sessions, data.snapshots, data.hibernated) == (1, 2, 1)
        assert min(data.session_bytes, data.saved_bytes) > 0
        eventually(lambda: client.agent_data()[0].workspace_bytes)
        assert now() - data.last_used < timedelta(minutes=5)
        assert (bystander.has_policy, bystander.last_used < data.last_used) == (False, True)
        with pytest.raises(errors.RefusedError, match="is disabled"):
            client.workspace(agent).read("file")

        client.export_agent(agent, archive := tmp_path / "agent.tar")
        assert archive.stat().st_mode & 0o777 == 0o600
        subprocess.run(["tar", "-xf", archive, "-C", tmp_path], check=True)
        top = tmp_path / agent
        for name in (
            "workspace/file",
            "sessions/chat/home/file",
            "sessions/chat/turns/00000001.jsonl",
            "policy/00000002.json",
        ):
            assert MARK in (top / name).read_bytes()
        assert str((top / "workspace/link").readlink()) == "/etc/shadow"
        assert [
            len([*top.glob(f"{each}/layers/*")])
            for each in ("snapshots/base", "snapshots/undo", f"hibernated/{box.id}")
        ] == [1, 1, 1]

        assert traces_of(node, agent)
        with pytest.raises(errors.InvalidInputError, match="reason: is missing"):
            client.purge_agent(agent, " ")
        assert client.purge_agent(agent, "the customer has left").snapshots == 2
        assert (traces_of(node, agent), [*node.volume.glob("uids/*")]) == ([], uids)
        assert (client.sandboxes(all=True), client.sessions(), client.agents()) == ([], [], [])
        for call in (
            box.info,
            lambda: client.purge_agent(agent, "again"),
            lambda: client.export_agent(agent, tmp_path / "none"),
        ):
            with pytest.raises(errors.NotFoundError):
                call()
        assert sorted(each.name for each in tmp_path.iterdir()) == sorted([agent, "agent.tar"])
        (row,) = node.rows("agent.purge", agent=agent)
        assert (row["reason"], node.rows("agent.export")[0]["agent"]) == (
            "the customer has left",
            agent,
        )
        assert (client.verify_audit().problems, client.workspace("bystander").read("file")) == (
            (),
            b"stays",
        )
        assert node.sh("ls -A", agent=agent).stdout == b""


def test_a_purge_waits_for_no_one_and_reaches_every_node(root):
    with TeamsNode(root) as node, node.sibling(teams=teams_config()["teams"]) as other:
        ended = other.client.run(["echo", MARK.decode()], agent="red-a")
        with other.client.launch(spec={"ephemeral": True}, agent="red-a") as box:
            box.snapshot("shared")
            with pytest.raises(errors.InUseError, match=f"sandbox {box.id} uses the agent red-a"):
                node.red.purge_agent("red-a", "it is over")
        fork = other.client.launch(spec={"snapshot": "shared"}, agent="red-b")
        with pytest.raises(errors.InUseError, match=f"{fork.id} uses the snapshot shared"):
            node.red.purge_agent("red-a", "it is over")
        fork.stop(0)
        node.client.set_agent("red-a", {})
        with pytest.raises(errors.UnauthorizedError, match="lacks weaken"):
            node.red.purge_agent("red-a", "it is over")
        node.client.purge_agent("red-a", "it is over")
        assert (traces_of(node, "red-a"), node.red.snapshots()) == ([], [])
        eventually(lambda: [each.id for each in other.client.sandboxes(all=True)] == [fork.id])
        with pytest.raises(errors.NotFoundError):
            other.client.sandbox(ended.id).info()


def test_an_export_has_sparse_files_and_names_of_any_length(node, agent):
    deep = "import os\nfor _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)\nopen('f', 'w')"
    script = f'truncate -s 1T sparse; echo end >>sparse; mkfifo pipe; python3 -c "{deep}"'
    assert node.sh(script, agent=agent).exit_code == 0
    node.client.export_agent(agent, archive := io.BytesIO())
    assert archive.tell() < 1 << 20
    with tarfile.open(fileobj=io.BytesIO(archive.getvalue())) as tar:
        assert tar.getmember(f"{agent}/workspace/{('d' * 200 + '/') * 30}f").isfile()
        assert tar.getmember(f"{agent}/workspace/pipe").isfifo()
        (sparse := tar.extractfile(f"{agent}/workspace/sparse")).seek(1 << 40)
        assert sparse.read() == b"end\n"


def test_a_read_makes_no_agent_and_a_halt_stops_only_changes(root, agent):
    with Node(root, {}) as node:
        workspace = node.client.workspace(agent)
        with pytest.raises(errors.NotFoundError, match=f"no files of the agent {agent}"):
            workspace.exists("file")
        workspace.write("file", b"1")
        with pytest.raises(errors.NotFoundError, match="no session typo"):
            node.client.session(agent, "typo").home.list()
        node.client.halt("a drill")
        with pytest.raises(errors.HaltedError):
            workspace.remove("file")
        assert (workspace.read("file"), node.client.sessions()) == (b"1", [])
        assert [(row["file"], row["path"]) for row in node.rows("file")] == [
            ("write", "file"),
            ("read", "file"),
        ]


def test_what_is_past_its_time_goes_unless_it_is_in_use(root, agent):
    with Node(root, {}) as node:
        client = node.client
        client.session(agent, "old").home.write("file", b"1")
        client.workspace(agent).write("file", b"1")
        busy = client.launch(spec={"ephemeral": True}, agent=agent, session="busy")
        asleep = client.launch(spec={"hibernate": True}, agent=agent, session="asleep")
        asleep.hibernate()
        busy.snapshot("brief", keep="0.2s")
        assert (busy.snapshot("unused").expires, busy.snapshot("used").expires) == (None, None)
        fork = client.launch(spec={"snapshot": "used"}, agent=agent)
        eventually(lambda: [each.name for each in client.snapshots()] == ["unused", "used"])
        with pytest.raises(errors.NotFoundError):
            client.launch(spec={"snapshot": "brief"}, agent=agent)
        assert busy.snapshot("brief").name == "brief"

        def stored():
            return [each.name for each in node.volume.glob(f"agents/{agent}/snapshots/*")]

        node.reconfigure(retention={"sessions": "1s", "snapshots": "1s"})
        eventually(lambda: [each.session for each in client.sessions()] == ["asleep", "busy"])
        eventually(lambda: stored() == ["used"])
        assert (client.snapshots(), fork.exec(["true"]).exit_code) == ([], 0)
        assert node.rows("session.delete")[0]["actor"] == "retention"
        for each in (busy, fork):
            each.stop(0)
        node.reconfigure(retention={"sessions": "1s", "snapshots": "1s", "hibernated": "1s"})
        eventually(lambda: not (client.sessions() or stored()))
        assert (asleep.info().state, client.workspace(agent).read("file")) == (State.ENDED, b"1")


def test_a_mistaken_file_call_changes_nothing(node, agent):
    (workspace := node.client.workspace(agent)).write("d/file", "kept")
    for name in ("", None):
        with pytest.raises(errors.InvalidInputError, match="session: is missing"):
            node.client.session(agent, name).home.write("d/file", "private")
    for data in (None, {"a": 1}, 7, Path("file"), "\ud800", [b"piece", 7]):
        with pytest.raises(errors.InvalidInputError, match="data: "):
            workspace.write("d/file", data)
    with pytest.raises(errors.FileError, match="within itself"):
        workspace.move("d", "d/new/d")
    assert not workspace.exists("d/file/below")
    assert ([each.name for each in workspace.list("d")], workspace.read("d/file")) == (
        ["file"],
        b"kept",
    )


def test_the_async_client_writes_what_it_streams(node, agent):
    async def copy():
        async with AsyncClient(node.address) as client:
            await (workspace := client.workspace(agent)).write("one", content)
            await workspace.write("two", workspace.stream("one"))
            with pytest.raises(errors.NotFoundError, match="cannot read 'absent'"):
                await workspace.write("two", workspace.stream("absent"))
            return await workspace.read("two")

    content = os.urandom(1 << 20)
    assert asyncio.run(copy()) == content
