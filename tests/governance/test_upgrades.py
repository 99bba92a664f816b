"""A cordon, a drain, and what outlives a restart."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodeagent.model import errors
from tests.rigs.nodes import Node, eventually, first_output, output_of

COUNT = ["sh", "-c", "echo run >>runs; cat runs"]
UNTIL_GO = "echo begun; until [ -e go ]; do sleep 0.02; done; echo done >&2; exit 3"


def named(root, name, **config):
    return Node(root, config, env={"NODEAGENT_NODE_NAME": name})


def test_a_cordoned_node_takes_no_sandbox_and_carries_on_with_the_rest(root):
    with (
        Node(root, {"pool": {"size": 1}}) as node,
        named(root, "other", state_dir=str(node.volume)) as other,
    ):
        live = node.client.launch(request_id="job")
        node.client.cordon("an upgrade")
        with pytest.raises(errors.DrainingError, match="cordoned"):
            node.sh("true")
        assert live.exec(["echo", "on"]).stdout == b"on\n"
        assert node.client.launch(request_id="job").id == live.id
        assert other.out("echo open") == "open"
        eventually(lambda: not node.client.describe().capacity.ready_sandboxes)
        node.restart()
        assert (node.client.describe().cordoned, node.metrics()["nodeagent_cordoned",]) == (True, 1)
        node.client.uncordon()
        assert node.out("echo open") == "open"
        rows = [(row["lifted"], row["reason"]) for row in node.rows("cordon")]
        assert rows == [(False, "an upgrade"), (True, "")]


def test_a_drain_gives_a_job_and_an_exec_their_time_and_their_results_outlive_it(root):
    with Node(root, {"drain": "1h"}) as node, ThreadPoolExecutor() as pool:
        job = node.client.launch(["sh", "-c", UNTIL_GO], agent="a", request_id="job")
        idle, paused = node.client.launch(agent="b"), node.client.launch(["sleep", "999"])
        paused.pause()
        execution = pool.submit(idle.exec, ["sh", "-c", f"touch begun; {UNTIL_GO}"])
        eventually((node.volume / "agents/b/workspace/begun").exists)
        large = node.sh("seq 100000; curl -s http://other.test >/dev/null")
        before = node.client.sandbox(large.id).wait()

        node.supervisor.terminate()
        eventually(lambda: node.client.describe().draining)
        (node.volume / "agents/a/workspace/go").touch()
        assert job.wait().outcome.exit_code == 3
        (node.volume / "agents/b/workspace/go").touch()
        assert (execution.result().exit_code, node.process.wait()) == (3, 0)

        node.restart()
        again = node.client.launch(["sh", "-c", UNTIL_GO], agent="a", request_id="job")
        assert (again.id, again.wait().outcome.exit_code) == (job.id, 3)
        logs = node.cli("logs", job.id)
        assert (logs.stdout, logs.stderr) == ("begun\n", "done\n")
        assert node.client.sandbox(large.id).info() == before
        assert before.egress
        assert output_of(node.client.sandbox(large.id)) == large.stdout
        assert node.client.sandbox(idle.id).info().outcome.message == "the node shut down"
        assert len(node.client.sandboxes(all=True)) == len(node.rows("launch")) == 4
        with pytest.raises(errors.SandboxStateError, match="has ended"):
            node.client.sandbox(idle.id).exec(["true"])


def test_a_job_that_outlasts_the_drain_is_stopped_and_says_so_afterwards(root):
    with Node(root, {"drain": "200ms"}) as node:
        job = node.client.launch(
            ["sh", "-c", "trap 'echo late; exit 9' TERM; echo on; sleep 999 & wait"]
        )
        first_output(job)
        node.restart()
        job = node.client.sandbox(job.id)
        assert (job.wait().outcome.exit_code, output_of(job)) == (9, b"on\nlate\n")


def test_after_a_crash_a_job_is_known_to_be_lost_and_its_retry_does_not_run(root):
    script = ["sh", "-c", "echo run >>runs; seq 50000; sleep 999"]
    with Node(root, {}) as node:
        lost = node.client.launch(script, agent="a", request_id="lost")
        eventually(
            lambda: b"".join(map(_read, node.volume.glob("results/*/*.out"))).count(b"\n50000\n")
        )
        done = node.client.launch(COUNT, agent="b", request_id="done")
        done.wait()
        node.crash()
        eventually(lambda: len(node.client.sandboxes(all=True)) == 2)
        lost = node.client.launch(script, agent="a", request_id="lost")
        assert (lost.wait().outcome.reason, output_of(lost).split()[-1]) == ("node_lost", b"50000")
        assert output_of(node.client.launch(COUNT, agent="b", request_id="done")) == b"run\n"
        assert len(node.rows("launch")) == 2


def _read(path):
    return path.read_bytes()


def test_a_damaged_record_costs_only_its_own_result(root):
    with Node(root, {}) as node:
        damaged = node.client.launch(COUNT, agent="a", request_id="job")
        damaged.wait()
        whole = node.sh("echo whole").id
        node.close()
        (record,) = node.volume.glob(f"results/*/{damaged.id}.jsonl")
        record.write_bytes(b"\xff{")
        with record.with_stem(whole).open("ab") as file:
            file.write(b'\n{"info": {"id": "torn')
        absent = node.volume / "results/absent"
        absent.mkdir()
        os.utime(absent, (time.time() - 8 * 86400,) * 2)
        node.start()
        assert [each.id for each in node.client.sandboxes(all=True)] == [whole]
        with pytest.raises(errors.ConflictError, match="already run"):
            node.client.launch(COUNT, agent="a", request_id="job")
        assert not absent.exists()


def test_on_a_shared_volume_a_request_runs_once_whichever_nodes_are_asked(root):
    def launch(node, request_id, command=COUNT):
        try:
            return node.client.launch(command, agent=request_id, request_id=request_id)
        except errors.UnavailableError as error:
            return error

    shared = {"volume": {"shared": True}, "state_dir": str(root.directory())}
    with named(root, "one", **shared) as one, named(root, "two", **shared) as two:
        live = launch(one, "live", ["sh", "-c", UNTIL_GO])
        elsewhere = launch(two, "live", ["sh", "-c", UNTIL_GO])
        assert (elsewhere.metadata["node"], elsewhere.metadata["sandbox"]) == ("one", live.id)
        (one.volume / "agents/live/workspace/go").touch()
        live.wait()
        assert output_of(launch(two, "live", ["sh", "-c", UNTIL_GO])) == b"begun\ndone\n"

        with ThreadPoolExecutor() as pool:
            for name in (f"race-{n}" for n in range(5)):
                for each in pool.map(launch, (one, two), [name] * 2):
                    assert isinstance(each, errors.UnavailableError) or each.wait()
                assert (one.volume / f"agents/{name}/workspace/runs").read_text() == "run\n"


def test_a_node_takes_over_the_results_of_a_predecessor_that_was_still_draining(root):
    with Node(root, {"drain": "1h"}) as old:
        job = old.client.launch(["sh", "-c", UNTIL_GO], agent="a")
        old.supervisor.terminate()
        with old.sibling() as new:
            assert new.client.sandboxes(all=True) == []
            (old.volume / "agents/a/workspace/go").touch()
            eventually(lambda: new.client.sandboxes(all=True))
            assert new.client.sandbox(job.id).wait().outcome.exit_code == 3
