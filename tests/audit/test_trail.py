"""What a live node writes to the trail."""

import json
import shutil

import pytest

from nodeagent.model import errors
from tests.conftest import CONFIG
from tests.rigs.nodes import Node, eventually, now


def events(rows):
    return [row["event"].removeprefix("agent_sandbox.") for row in rows]


def test_a_sandboxs_life_is_recorded_with_its_caller(any_node, origin, agent):
    with any_node.client.launch(spec=origin.spec(env={"A": "private"}), agent=agent) as sandbox:
        sandbox.exec(["curl", origin.url(), origin.url(), origin.url("other.test")])
        sandbox.write_file("notes", b"private")
        sandbox.set_egress([])
    rows = any_node.rows(sandbox=sandbox.id)
    assert events(rows) == [
        *("launch", "exec", "egress.allow", "egress.deny", "exec", "config.update", "teardown")
    ]
    assert {(row["agent"], row["actor"]) for row in rows} == {(agent, "local")}
    assert (rows[1]["command"][0], rows[3]["host"], rows[4]["upload"]) == (
        "curl",
        "other.test",
        "notes",
    )
    assert (rows[6]["reason"], rows[6]["stopped_by"], "private" in str(rows)) == (
        "stopped",
        "local",
        False,
    )


def test_refusals_and_failures_are_recorded(node, agent):
    with pytest.raises(errors.RefusedError):
        node.sh("refused", {"limits": {"pids": 99_999}}, agent=agent)
    with pytest.raises(errors.InvalidInputError):
        node.client.session(agent, "s").start("hello", "absent")
    node.client.run(["absent"], agent=agent)
    rows = node.rows(agent=agent)
    assert events(rows) == ["refuse", "refuse", "launch", "fail", "teardown"]
    assert (rows[0]["command"][-1], "limits.pids" in rows[0]["reason"]) == ("refused", True)


def test_injections_are_recorded_by_name_and_rows_also_go_to_standard_output(root, origin):
    secret = {"env": "SUPERVISORS_SECRET", "hosts": [f"api.test:{origin.port}"], "agents": ["*"]}
    config = CONFIG | {
        "secrets": {"s": secret | {"allow_plaintext": True}},
        "audit": {"stdout": True},
    }
    with (
        (path := root.directory() / "out").open("w") as out,
        Node(root, config, stdout=out) as node,
    ):
        spec = origin.spec(credentials=[{"env": "KEY", "secret": "s"}])
        node.out(f'curl -H "X-Api-Key: $KEY" "{origin.url()}[1-3]"', spec)
        rows = node.rows()
    assert sum(row["count"] for row in rows if row.get("secret") == "s") == 3
    assert [*map(json.loads, path.read_text().splitlines())] == rows
    assert "must-not-leak" not in path.read_text()


def test_a_flood_is_folded_and_every_denial_is_counted(node):
    flood = """
import contextlib, socket
for n in range(4000):
    with contextlib.suppress(OSError): socket.getaddrinfo(f"n{n % 1500}.test", 80, socket.AF_INET)
"""
    result = node.client.run(["python3", "-c", flood])
    rows = node.rows("egress.deny", sandbox=result.id)
    assert sum(row["count"] for row in rows) == result.usage.egress_denied >= 4000
    assert (len(rows) < 400, rows[-1]["folded"]) == (True, True)


def test_text_that_a_sandbox_chose_stays_text(node, origin):
    forged = '"}\n{"event":"forged\x1b[2J\x9b\u202e'
    spec = {"egress": [origin.rule(paths=["/only"])]}
    result = node.client.run(
        ["curl", "-s", origin.url(path="/%22%7D%C2%9B%E2%80%AE"), "--stderr", forged], spec
    )
    for flags in ([], ["--json"]):
        lines = node.cli("audit", "--sandbox", result.id, *flags).stdout.split("\n")[:-1]
        assert (len(lines), all(map(str.isprintable, lines))) == (3, True)
    assert (json.loads(lines[0])["command"][-1], json.loads(lines[1])["path"]) == (
        forged,
        '/"}\x9b\u202e',
    )


def test_filters_and_following(node, agent):
    first = node.sh("true", agent=agent)
    between = now()
    with node.account.start(
        "--address", node.address, "audit", "-f", "--json", "--agent", agent
    ) as cli:
        try:
            assert [json.loads(cli.stdout.readline())["sandbox"] for _ in range(2)] == [
                first.id
            ] * 2
            second = node.sh("true", agent=agent)
            assert json.loads(cli.stdout.readline())["sandbox"] == second.id
        finally:
            cli.terminate()
    assert [row["sandbox"] for row in node.rows("launch", agent=agent, since=between)] == [
        second.id
    ]
    assert {row["sandbox"] for row in node.rows(agent=agent, until=between)} == {first.id}
    assert (
        node.cli(
            "audit", "--agent", agent, "--since", "1h", "--event", "agent_sandbox.teardown"
        ).stdout.count("\n")
        == 2
    )
    assert "did you mean launch?" in node.cli("audit", "--event", "lunch").stderr


def test_launches_are_refused_while_the_trail_cannot_be_written(root):
    with Node(root, {}) as node:
        live, workspace = node.client.launch(), node.workspace()
        (node.volume / "audit").rename(node.volume / "aside")
        (node.volume / "audit").touch()
        for attempt in (
            lambda: node.sh("touch ran", {"workspace": str(workspace)}),
            lambda: live.exec(["true"]),
        ) * 2:
            with pytest.raises(errors.AuditError, match="cannot be written"):
                attempt()
        assert ([*workspace.iterdir()], node.metrics()["nodeagent_audit_writable",]) == ([], 0)
        assert live.stop().outcome.reason == "stopped"
        (node.volume / "audit").unlink()
        assert node.out("touch ran; ls", {"workspace": str(workspace)}) == "ran"
        shutil.copytree(
            node.volume / "aside",
            node.volume / "audit",
            ignore=shutil.ignore_patterns("*.head"),
            dirs_exist_ok=True,
        )
        assert events(node.rows(sandbox=live.id))[-1] == "teardown"
        assert node.client.verify_audit().problems == ()


def test_the_next_node_records_the_sandboxes_that_died_with_the_last(root):
    with Node(root, {}) as node:
        ended, lost = node.sh("true"), [node.client.launch(agent="a").id for _ in range(2)]
        eventually(lambda: [*node.volume.glob("audit/*.head")])
        for _ in range(2):
            node.crash()
        ends = {row["sandbox"]: row["reason"] for row in node.rows("teardown")}
        assert ends == {ended.id: "exited", **dict.fromkeys(lost, "node_lost")}
        assert (len(node.rows("teardown")), node.cli("audit", "verify").returncode) == (3, 0)
        path = min(node.volume.glob("audit/*.jsonl"))
        path.write_text(path.read_text().replace('"exited"', '"halted"'))
        failed = node.cli("audit", "verify")
        assert (
            failed.returncode,
            f"{path.name}, line 2: the row was changed" in failed.stderr,
        ) == (1, True)


def test_a_request_that_no_one_waits_for_is_judged_and_recorded(node):
    script = (
        r"printf 'CONNECT other.test:443 HTTP/1.1\r\n\r\n' >/dev/tcp/127.0.0.1/${HTTP_PROXY##*:}"
    )
    results = [node.sh(script) for _ in range(20)]
    assert [[each.host for each in result.egress] for result in results] == [["other.test"]] * 20
    assert len(node.rows("egress.deny", sandbox=results[-1].id)) == 1
