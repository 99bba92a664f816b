"""The commands for processes, labels, snapshots and agents' files, as a user types them."""

import json
import socket
import subprocess
import tarfile

from tests.rigs.nodes import eventually

SERVER = """
import socket, sys
with socket.create_server(("", int(sys.argv[1]))) as listener:
    while True:
        listener.accept()[0].send(sys.argv[1].encode())
"""


def out(node, *arguments, **options):
    done = node.cli(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_background_process_is_listed_rejoined_and_killed(node):
    box = node.client.launch()
    process = out(node, "exec", "-di", "--shell", box.id, "echo up; cat; exit 3").strip()
    sleeper = json.loads(out(node, "exec", "-d", "--json", box.id, "--", "sleep", "999"))["id"]
    assert [line.split()[:2] for line in out(node, "ps", box.id).splitlines()[1:]] == [
        [process, "running"],
        [sleeper, "running"],
    ]
    rejoined = node.cli("attach", "-i", box.id, process, input="typed\n")
    assert (rejoined.stdout, rejoined.returncode) == ("up\ntyped\n", 3)
    assert out(node, "logs", box.id, process) == "up\ntyped\n"
    out(node, "kill", "-s", "sigkill", box.id, sleeper)
    assert box.process(sleeper).wait().exit_code == 137
    late = out(node, "exec", "-d", "--timeout", "0.1s", box.id, "--", "sleep", "999").strip()
    for command in (["attach"], ["logs", "-f"]):
        assert "timed out after 0.1s" in node.cli(*command, box.id, late).stderr
    assert node.cli("logs", box.id, "").returncode == 1
    assert "offset: a bad argument" in node.cli("attach", "--offset", "9" * 30, box.id, late).stderr
    absent = node.cli("exec", "-d", box.id, "absent")
    assert (absent.returncode, absent.stdout, "command not found" in absent.stderr) == (
        127,
        "",
        True,
    )


def test_several_ports_are_forwarded_and_wake_their_sandbox(node):
    box = node.client.launch(
        ["sh", "-c", 'python3 -c "$0" 8081 & python3 -c "$0" 8082', SERVER], {"hibernate": True}
    )
    box.hibernate()
    arguments = ("--address", node.address, "port-forward", box.id, ":8081", ":8082")
    with node.account.start(
        *arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as forwarding:

        def answer(port):
            with socket.create_connection(("127.0.0.1", port)) as connection:
                try:
                    return connection.recv(4)
                except ConnectionResetError:  # Its server does not listen yet.
                    return b""

        try:
            lines = [forwarding.stdout.readline().split() for _ in range(2)]
            ports = [int(line[2].rpartition(":")[2]) for line in lines]
            assert [eventually(lambda port=port: answer(port)) for port in ports] == [
                b"8081",
                b"8082",
            ]
        finally:
            box.stop(0)
    assert forwarding.returncode == 0


def test_labels_snapshots_and_hibernation(node, agent):
    label = f"run={agent}"
    box = node.client.sandbox(out(node, "run", "-d", "--hibernate", "--label", label).strip())
    box.files.write("bell\a", b"\x1b[2J\n")
    assert out(node, "snapshot", "diff", box.id) == "A /workspace/bell\\x07\n"
    assert out(node, "snapshot", "diff", "-p", box.id, ".").endswith("+\x1b[2J\n")
    assert json.loads(out(node, "snapshot", "create", "--json", "--keep", "1h", box.id, agent))[
        "expires"
    ]
    assert out(node, "run", "--snapshot", agent, "--label", label, "--", "ls") == "bell\a\n"
    assert json.loads(out(node, "set-timeout", "--json", box.id, "2h"))["deadline"]
    out(node, "hibernate", box.id)
    (listed,) = out(node, "ls", "--label", label).splitlines()[1:]
    assert {box.id, "hibernated", label} <= {*listed.split()}
    assert out(node, "stop", "--label", label) == f"{box.id}\n"
    assert "hibernate.discard" in out(node, "audit", "--label", label)
    out(node, "snapshot", "rm", agent)
    for bad, why in (("run", "write K=V"), ("a b=1", "cannot be a label's key")):
        assert why in node.cli("ls", "--label", bad).stderr
    assert "either ids or --label" in node.cli("stop").stderr


def test_an_agents_files_with_no_sandbox(node, agent):
    local = node.workspace()
    (local / "run.sh").write_text("echo 1\n")
    (local / "run.sh").chmod(0o700)
    out(node, "workspace", "put", agent, "bin/", local / "run.sh")
    out(node, "workspace", "put", "--session", "s", agent, "note", input="piped")
    listed = json.loads(out(node, "workspace", "ls", "--json", agent, "bin"))
    assert [(each["name"], each["mode"]) for each in listed] == [("run.sh", 0o755)]
    assert out(node, "workspace", "get", "--session", "s", agent, "~/note") == "piped"
    missing = node.cli("workspace", "get", agent, "absent", local / "run.sh")
    assert missing.stderr == "nodeagent: cannot read 'absent': no such file or directory\n"
    assert [each.read_text() for each in local.iterdir()] == ["echo 1\n"]
    out(node, "workspace", "get", "--session", "s", agent, "note", local / "run.sh")
    assert ((local / "run.sh").read_text(), (local / "run.sh").stat().st_mode) == (
        "piped",
        0o100700,
    )
    assert out(node, "workspace", "get", agent, "bin/run.sh", "/dev/stdout") == "echo 1\n"
    node.sh("ln -s nowhere dangling; ln -s bin folder", agent=agent)
    assert "dangling -> nowhere" in out(node, "workspace", "ls", agent, "dangling")
    assert "run.sh" in out(node, "workspace", "ls", agent, "folder")
    first = json.loads(out(node, "workspace", "ls", "--json", "--limit", "1", agent))
    assert [each["name"] for each in first] == ["bin"]
    out(node, "workspace", "snapshot", agent, "undo")
    out(node, "workspace", "rm", "-r", agent, "bin")
    out(node, "workspace", "restore", agent, "undo")
    assert agent in out(node, "agent", "ls", "--all")
    out(node, "agent", "export", agent, local / "all.tgz")
    with tarfile.open(local / "all.tgz", "r:gz") as tar:
        assert tar.extractfile(f"{agent}/workspace/bin/run.sh").read() == b"echo 1\n"
    assert "--reason: is missing" in node.cli("agent", "purge", agent).stderr
    out(node, "agent", "purge", agent, "--reason", "a test")
    assert not (node.volume / "agents" / agent).exists()
