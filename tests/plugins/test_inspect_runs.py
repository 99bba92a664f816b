"""Whole runs of Inspect: on a private node, on a full one, interrupted, kept and killed.

They also run the clean-up commands of docs/inspect.md.
"""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import anyio
import click
import psutil
import pytest
from inspect_ai import Task, eval_async
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.tool import text_editor
from inspect_ai.util import sandbox

from nodeagent.integrations.inspect import NodeagentProvider, labels
from tests.plugins.conftest import OFFLINE
from tests.rigs.nodes import Node, eventually

in_one_worker = pytest.mark.xdist_group("runs")  # A process's first run has much to import.

INSPECT = Path(sys.executable).with_name("inspect")
WAITING_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def wait():
    async def solve(state, generate):
        await sandbox().exec(["sleep", "999"])
    return solve

@task
def waiting():
    return Task([Sample("a"), Sample("b")], solver=wait(), sandbox=("nodeagent", "spec.yaml"))
"""


def task_of(work, samples=1, **options):
    """A task that needs no model, and awaits `work` in each sample."""

    @solver
    def working():
        async def solve(state, generate):
            state.output.completion = await work() or ""
            return state

        return solve

    dataset = [Sample("input") for _ in range(samples)]
    return Task(dataset, solver=working(), **{"sandbox": "nodeagent", **options})


async def where():
    return (await sandbox().connection()).command


@pytest.fixture
def run(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    async def run(*tasks, **options):
        return await eval_async([*tasks], model="mockllm/model", ctl_server=False, **options)

    return run


@pytest.fixture
def no_node(root, monkeypatch):
    for name in "XDG_STATE_HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(root.directory()))
    return lambda: [each for each in psutil.Process().children() if "--private" in each.cmdline()]


@pytest.fixture
def small_node(root, monkeypatch):
    with Node(root, {"ceilings": {"sandboxes": 1}}) as node:
        monkeypatch.setenv("NODEAGENT_ADDRESS", node.address)
        yield node


def outputs(log):
    assert log.status == "success", log.error
    return [each.output.completion for each in log.samples]


@in_one_worker
async def test_a_whole_run_shares_one_private_node_which_keeps_nothing(run, no_node, capsys):
    async def look():
        assert len(no_node()) == 1
        return await where()

    tasks = task_of(look, 2), task_of(look, 2, sandbox=("nodeagent", {"env": {"A": "b"}}))
    logs = await run(*tasks, sandbox_cleanup=False)
    commands = [each for log in logs for each in outputs(log)]
    assert len(set(commands)) == 4
    assert len({each.split()[2] for each in commands}) == 1
    assert no_node() == []
    assert "no sandbox is kept, since a private node" in capsys.readouterr().err


@in_one_worker
async def test_dockers_file_beside_a_task_is_refused_until_there_is_a_spec(run, found_node):
    async def greet():
        return (await sandbox().exec(["printenv", "FROM"])).stdout

    Path("compose.yaml").write_text("services: {default: {image: debian}}\n")
    [log] = await run(task_of(greet))
    assert "compose.yaml: is for Docker" in log.error.message
    assert "`--sandbox nodeagent:FILE`" in log.error.message
    Path("empty.yaml").touch()
    [log] = await run(
        task_of(greet, sandbox=("docker", "compose.yaml")), sandbox=("nodeagent", "empty.yaml")
    )
    assert outputs(log) == [""]
    Path("nodeagent.yaml").write_text("env: {FROM: spec}\n")
    [log] = await run(task_of(greet))
    assert outputs(log) == ["spec\n"]


@in_one_worker
async def test_samples_queue_on_a_full_node_and_leave_it_when_interrupted(run, small_node):
    def capacity():
        return small_node.client.describe().capacity

    async def until_two_wait():
        await asyncio.to_thread(eventually, lambda: capacity().waiting == 2)

    with small_node.client.launch():
        running = asyncio.ensure_future(run(task_of(where, 2)))
        await until_two_wait()
    [log] = await running
    assert len(set(outputs(log))) == 2
    events = [event for each in log.samples for event in each.events if event.event == "logger"]
    assert sum("waiting for room" in each.message.message for each in events) == 1

    async with anyio.create_task_group() as group:
        group.start_soon(run, task_of(lambda: sandbox().exec(["sleep", "999"]), 3))
        await until_two_wait()
        await asyncio.to_thread(small_node.process_named, "sleep")
        group.cancel_scope.cancel()
    assert (capacity().sandboxes, capacity().waiting) == (0, 0)


@in_one_worker
async def test_a_sample_that_fails_or_is_out_of_time_loses_its_sandbox_at_once(run, small_node):
    """Otherwise the node, which has room for one, would never start the next."""
    failing = task_of(where, 2)
    for each in failing.dataset:
        each.setup = "echo no good >&2; exit 1"
    slow = task_of(lambda: sandbox().exec(["sleep", "999"]), 2, time_limit=1)
    failed, limited = await run(failing, slow, fail_on_error=False, max_tasks=1)
    assert ["no good" in each.error.message for each in failed.samples] == [True, True]
    assert [each.limit.type for each in limited.samples] == ["time", "time"]


@in_one_worker
async def test_the_tools_that_inspect_installs_in_a_sandbox_work(run, found_node):
    async def use_them():
        await text_editor()(command="create", path="/workspace/a", file_text="6 * 7")
        await sandbox().exec(["sh", "-c", "echo $(($(cat a))) > b"])
        assert "42" in await text_editor()(command="view", path="/workspace/b")
        return (await sandbox().exec_remote(["cat", "b"], stream=False)).stdout

    [log] = await run(task_of(use_them))
    assert outputs(log) == ["42\n"]


@in_one_worker
async def test_kept_sandboxes_are_named_and_then_stopped_by_either_id(run, found_node, capsys):
    await run(task_of(lambda: sandbox().write_file("a", "kept"), 3), sandbox_cleanup=False)
    first, *others = kept = found_node.client.sandboxes()
    run_id, said = first.labels[labels.RUN], capsys.readouterr().err
    assert [found_node.client.sandbox(each.id).files.read("a") for each in kept] == [b"kept"] * 3
    assert all(f"kept sandbox {each.id} for sample" in said for each in kept)
    assert f"inspect sandbox cleanup nodeagent {run_id}" in said

    await NodeagentProvider.cli_cleanup(None)
    assert f"3 sandboxes of run {run_id}, which is still going" in capsys.readouterr().out
    await NodeagentProvider.cli_cleanup(first.id)
    assert [each.id for each in found_node.client.sandboxes()] == [each.id for each in others]
    unrelated = found_node.client.launch()
    for wrong in unrelated.id, "", "0" * 8:
        with pytest.raises(click.ClickException, match="has no run or sandbox"):
            await NodeagentProvider.cli_cleanup(wrong)
    await NodeagentProvider.cli_cleanup(run_id)
    assert [each.id for each in found_node.client.sandboxes()] == [unrelated.id]


def test_what_a_killed_run_left_is_cleaned_up_and_nothing_else(node, root):
    def launch(marks):
        return node.client.launch(spec={"labels": marks}).id

    env, directory = OFFLINE | {"NODEAGENT_ADDRESS": node.address}, root.directory()
    (directory / "task.py").write_text(WAITING_TASK)
    (directory / "spec.yaml").write_text("labels: {from: spec}\n")
    command = ["eval", f"{directory.name}/task.py", "--model", "mockllm/model"]
    with root.start(*command, program=INSPECT, env=env) as running:
        try:
            eventually(lambda: len(node.processes_named("sleep")) == 2 or running.poll())
            assert running.poll() is None, running.communicate()
        finally:
            running.kill()
    left = node.client.sandboxes(labels={"from": "spec"})
    assert len(left) == 2
    others = [
        launch({}),
        launch(left[0].labels | {labels.RUN: "theirs", labels.OWNER: "other@example.com"}),
        launch(left[0].labels | {labels.RUN: "unseen", labels.PID_NAMESPACE: "1"}),
        launch(labels.for_sample("alive", "task", "1")),
    ]
    cleaned = root.cli("sandbox", "cleanup", "nodeagent", program=INSPECT, env=env)
    assert cleaned.returncode == 0
    assert f"Stopped 2 sandboxes of run {left[0].labels[labels.RUN]}." in cleaned.stdout
    assert "Left 1 sandbox of run theirs, which belongs to other@example.com." in cleaned.stdout
    assert [each.id for each in node.client.sandboxes()] == others


async def test_a_clean_up_that_finds_no_node_does_not_pass_for_one_that_looked(no_node, capsys):
    await NodeagentProvider.cli_cleanup(None)
    assert "Nothing was stopped: no node is running here" in capsys.readouterr().out
    assert no_node() == []


def test_a_process_is_alive_until_it_ends_and_its_pid_alone_proves_nothing():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        identity = labels._identity(psutil.Process(child.pid))
        assert labels.is_alive(identity)
        assert not any(map(labels.is_alive, [f"{child.pid}@0.00", "", "-1@0", "9" * 30]))
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert not labels.is_alive(identity)
    assert not labels.is_alive(identity)


def test_inspect_loads_only_the_hooks_until_a_task_asks_for_a_sandbox():
    program = (
        "import sys; from inspect_ai.util._sandbox.registry import registry_has_sandboxenv as has\n"
        "print(has('nodeagent'), [*{'grpc', 'nodeagent.model'} & {*sys.modules}])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True []\n"
