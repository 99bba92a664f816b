"""Very many sandboxes, or very many commands in one."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rigs.holdings import holdings_at_rest
from tests.rigs.nodes import PATIENCE, Node, eventually, first_output

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1200)]

ROOMY = {"ceilings": {"sandboxes": 2000}}


def test_a_shutdown_gives_each_of_many_sandboxes_sigterm_and_its_grace(root, rounds):
    """Each needs half of its grace. The control ignores the signal, and is killed all the same."""
    polite = "$SIG{TERM} = sub { select undef, undef, undef, 2.5; open F, '>', $ARGV[0]; exit };"
    names = {str(number) for number in range(rounds(1000, 60))}
    with Node(root, ROOMY) as node:
        workspace = node.workspace()

        def launch(name, script=polite):
            spec = {"workspace": str(workspace), "limits": {"memory": "16Mi"}}
            command = ["perl", "-e", f"{script} syswrite STDOUT, 1; sleep 999", name]
            first_output(node.client.launch(command, spec))

        with ThreadPoolExecutor(4) as threads:
            [*threads.map(launch, names)]
        launch("deaf", "$SIG{TERM} = 'IGNORE';")
        node.supervisor.terminate()
        assert node.process.wait(PATIENCE) == 0
        assert {each.name for each in workspace.iterdir()} == names


def test_many_background_processes_hold_none_of_the_supervisors_descriptors(root, rounds):
    count = rounds(1000, 100)
    with Node(root, {}) as node, node.client.launch() as sandbox:
        before = holdings_at_rest(node)
        with ThreadPoolExecutor(50) as threads:
            results = threads.map(sandbox.exec, [["sh", "-c", "sleep 999 &"]] * (count // 2))
            assert {each.exit_code for each in results} == {0}
        for _ in range(count // 2):
            assert sandbox.exec(["sh", "-c", "sleep 999 &"]).exit_code == 0
        assert holdings_at_rest(node) == before | {"processes": before["processes"] + count}
        (init,) = node.inits(sandbox.id)
        assert init.num_fds() > 2 * count
        sandbox.exec(["pkill", "sleep"])
        eventually(lambda: init.num_fds() < 10)


def test_busy_teams_get_equal_cpu_time_whatever_their_number_of_sandboxes(root):
    def cpu_seconds(sandboxes):
        return sum(each.info().usage.cpu_seconds for each in sandboxes)

    def ratio(node):
        spin = ["sh", "-c", "echo; while :; do :; done"]
        crowd = [node.client.launch(spin, agent="many-1") for _ in range(8)]
        lone = [node.client.launch(spin, agent="few-1")]
        before = cpu_seconds(crowd), cpu_seconds(lone)
        while (used := cpu_seconds(crowd) - before[0]) < 1:
            time.sleep(0.2)
        return used / (cpu_seconds(lone) - before[1])

    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    teams = {name: {"agents": [f"{name}-*"]} for name in ("many", "few")}
    with Node(root, {"teams": teams}, before=one_core) as node:
        assert ratio(node) < 2
    with Node(root, {}, before=one_core) as node:
        assert ratio(node) > 4
