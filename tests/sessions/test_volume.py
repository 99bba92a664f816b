"""What is kept on the volume, seen through `run --agent`."""

import os

import pytest

from nodeagent.model.errors import (
    InvalidInputError,
    NodeFullError,
    RefusedError,
    SandboxStateError,
    SessionBusyError,
    VolumeError,
)
from tests.rigs.disks import mounted
from tests.rigs.nodes import Node, eventually, first_output


def out(node, script, agent, session="", spec=None):
    result = node.sh(script, spec, agent=agent, session=session)
    assert (result.reason, result.exit_code) == ("exited", 0), result
    return result.stdout.decode().split()


def test_sessions_share_the_workspace_and_each_has_a_home_of_its_own(any_node, agent):
    out(any_node, "mkdir ~/.tool; touch work ~/.tool.json ~/.tool/state /tmp/gone", agent, "a")
    look = "find /workspace ~ /tmp -type f | sort"
    home = ["/home/agent/.tool.json", "/home/agent/.tool/state"]
    assert out(any_node, look, agent, "a") == [*home, "/workspace/work"]
    assert out(any_node, look, agent, "b") == out(any_node, look, agent) == ["/workspace/work"]
    assert out(any_node, look, f"other-{agent}", "a") == []


def test_an_agent_has_one_uid_after_a_restart_and_on_another_node(root):
    def uid(node, agent):
        return node.sh("echo x >>file", agent=agent).isolation.host_uid

    with Node(root, {}) as node, node.sibling() as other:
        first = uid(node, "a")
        node.crash()
        assert uid(node, "a") == uid(other, "a") == first != uid(other, "b")
        file = node.volume / "agents/a/workspace/file"
        assert (file.read_text(), file.stat().st_uid) == ("x\n" * 3, first)


def test_a_launch_touches_no_file_in_the_workspace(node, agent):
    out(node, "mkdir d; touch d/file", agent)
    directory = node.volume / "agents" / agent / "workspace/d"
    os.chown(directory / "file", 4321, 4321)
    before = (directory / "file").stat()
    out(node, "true", agent)
    assert (directory / "file").stat().st_ctime_ns == before.st_ctime_ns


def test_a_volume_with_no_chown_and_no_idmapping_works(root):
    env = {"PYTHONPATH": str(no_chown(root))}
    with mounted(root, "ramfs") as disk, Node(root, {"state_dir": str(disk)}, env=env) as node:
        out(node, "echo kept >file; echo too >~/file", "a", "s")
        assert out(node, "cat file ~/file", "a", "s") == ["kept", "too"]
        assert (disk / "agents/a/workspace").stat().st_uid == 0
        node.client.session("a", "s").delete()
        assert os.listdir(disk / "trash") == []


def no_chown(root):
    """For the supervisor alone, as on NFS, where the launcher's own tmpfs still allows it."""
    directory = root.directory()
    (directory / "sitecustomize.py").write_text(
        "import os\ndef chown(*_): raise PermissionError(1, 'refused')\nos.chown = chown\n"
    )
    return directory


def test_a_sandbox_that_locks_itself_out_is_let_in_again(any_node, agent):
    out(any_node, "touch file; chmod 0 /workspace ~", agent, "s")
    assert out(any_node, "ls . ~ | grep file", agent, "s") == ["file"]


def test_one_sandbox_holds_a_session_across_nodes(node, agent):
    with node.sibling() as other:
        with node.client.launch(agent=agent, session="s"):
            for asker, words in ((node, "on this node"), (other, "on another node")):
                with pytest.raises(SessionBusyError, match=words):
                    asker.sh("true", agent=agent, session="s")
            out(other, "true", agent, "free")
        out(other, "true", agent, "s")


def test_a_refused_launch_gives_the_session_back(node, agent):
    with node.sibling(ceilings={"sandboxes": 1}) as small, small.client.launch():
        with pytest.raises(NodeFullError):
            small.sh("true", agent=agent, session="s")
        out(node, "true", agent, "s")


def test_a_hung_supervisors_sandbox_is_killed_before_another_takes_over(root, agent):
    def take_over():
        try:
            return other.client.launch(agent=agent, session="s")
        except SessionBusyError:
            return None

    with Node(root, {"volume": {"lease": 3}}) as node, node.sibling() as other:
        writer = node.client.launch(["sh", "-c", "echo; exec sleep 999"], agent=agent, session="s")
        first_output(writer)
        process = node.process_named("sleep")
        node.supervisor.suspend()
        try:
            eventually(take_over)
            assert not process.is_running()
        finally:
            node.supervisor.resume()
        assert writer.wait().outcome.reason == "node_lost"


def test_a_paused_sandbox_that_has_lost_its_lease_cannot_be_unpaused(root, agent):
    def is_free():
        return not any(each.busy for each in other.client.sessions() if each.agent == agent)

    with Node(root, {"volume": {"lease": 3}}) as node, node.sibling() as other:
        sandbox = node.client.launch(["sleep", "999"], agent=agent, session="s")
        sandbox.pause()
        sandbox.unpause()
        sandbox.pause()
        assert not is_free()
        node.supervisor.suspend()
        try:
            eventually(is_free)
        finally:
            node.supervisor.resume()
        with pytest.raises(SandboxStateError):
            sandbox.unpause()
        assert sandbox.wait().outcome.reason == "node_lost"


def test_a_lease_is_renewed_for_as_long_as_its_sandbox_lives(root, agent):
    with Node(root, {"volume": {"lease": 3}}) as node:
        assert out(node, "sleep 4; echo alive", agent, "s") == ["alive"]


@pytest.mark.parametrize(
    "name", ["..", ".", "a/b", "../a", "/a", ".a", "a\n", "é", "a" * 129, "a\0"]
)
def test_a_name_cannot_lead_out_of_its_directory(node, name):
    for names in ({"agent": name}, {"agent": "a", "session": name}):
        with pytest.raises(InvalidInputError) as raised:
            node.sh("true", **names)
        assert raised.value.field == [*names][-1]
    with pytest.raises(InvalidInputError):
        node.client.session("a", name).delete()


def test_a_session_needs_an_agent(node):
    with pytest.raises(InvalidInputError, match="belongs to an agent"):
        node.sh("true", session="s")


def test_a_secret_is_for_the_agents_that_it_names(root):
    secret = {"env": "SUPERVISORS_SECRET", "hosts": ["api.test"], "agents": ["trusted"]}
    spec = {"credentials": [{"env": "KEY", "secret": "s"}]}
    with Node(root, {"secrets": {"s": secret}}) as node:
        out(node, "true", "trusted", spec=spec)
        for agent in ("", "other"):
            with pytest.raises(RefusedError):
                node.sh("true", spec, agent=agent)


def test_a_newer_format_is_refused_and_left_as_it_is(root):
    with Node(root, {}) as node:
        (node.volume / "format").write_text("2\n")
        with pytest.raises(VolumeError, match="has format 2"):
            node.sh("true", agent="a")
    before = sorted(node.volume.rglob("*"))
    result = root.cli("--config", node.config, "serve")
    assert (result.returncode, "upgrade nodeagent" in result.stderr) == (1, True)
    assert (sorted(node.volume.rglob("*")), (node.volume / "format").read_text()) == (before, "2\n")


SMALL = {"limits": {"disk": "8Mi"}}


def test_a_sandbox_that_passes_its_disk_limit_ends_and_the_agent_can_clean_up(any_node, agent):
    out(any_node, "head -c 6M /dev/zero >fits; sleep 0.3", agent, spec=SMALL)
    hidden = "mkdir ~/d; exec 3>~/d/big; chmod 0 ~/d; head -c 6M /dev/zero >&3; sleep 999"
    result = any_node.sh(hidden, SMALL, agent=agent, session="s")
    assert (result.reason, "disk limit of 8Mi" in result.message) == ("disk_full", True)
    assert result.usage.volume_bytes > 8 << 20
    more = any_node.sh("head -c 4M /dev/zero >more", SMALL, agent=agent, session="s")
    assert (more.reason, more.exit_code) == ("disk_full", 125)
    out(any_node, "sleep 0.3; chmod 700 ~/d; rm -r ~/d more", agent, "s", SMALL)
    again = any_node.sh("head -c 4M /dev/zero >more", SMALL, agent=agent, session="s")
    assert again.reason == "disk_full"


def test_leeway_is_not_granted_anew_at_each_launch(node, agent):
    assert node.sh("head -c 9M /dev/zero >big", SMALL, agent=agent).reason == "disk_full"
    creep = "head -c 400K /dev/zero >>big"
    assert [node.sh(creep, SMALL, agent=agent).reason for _ in range(2)] == ["exited", "disk_full"]


def test_a_file_that_is_open_and_deleted_counts(any_node, agent):
    hide = "exec 3>file; rm file; head -c 20M /dev/zero >&3; sleep 999"
    assert any_node.sh(hide, SMALL, agent=agent).reason == "disk_full"


def test_a_restored_workspace_that_is_over_the_limit_can_be_cleaned_up(root):
    with mounted(root, "tmpfs") as disk, Node(root, {"state_dir": str(disk)}) as node:
        out(node, "true", "a")
        (disk / "agents/a/workspace/big").write_bytes(bytes(20 << 20))
        (disk / "agents/a/workspace.size").unlink(missing_ok=True)
        out(node, "sleep 2.5; rm big", "a", spec=SMALL)


def test_the_floor_stops_whoever_fills_the_volume_and_no_one_else(root):
    steadily = "while head -c 1M /dev/zero; do sleep 0.02; done"
    with (
        mounted(root, "tmpfs", "size=200m") as disk,
        Node(root, {"state_dir": str(disk), "volume": {"min_free": "190Mi"}}) as node,
    ):
        neighbour = node.client.launch(agent="neighbour")
        result = node.sh(f"exec >file; {steadily}", agent="hog")
        assert (result.reason, "floor of 190Mi" in result.message) == ("disk_full", True)
        assert b"No space" not in result.stderr
        noisy = {"harnesses": {"h": {"command": ["sh", "-c", f"exec >&2; {steadily}"]}}}
        response = node.client.session("noisy", "s").turn("go", "h", noisy)
        assert "under its floor" in response["error"]["message"]
        assert node.sh("cat /dev/zero >>file; sleep 999", agent="hog").reason == "disk_full"
        (disk / "agents/hog/workspace/file").unlink()
        assert neighbour.exec(["touch", "file"]).exit_code == 0
