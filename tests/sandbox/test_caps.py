import time
from pathlib import Path

import pytest

from nodeagent.model.errors import NodeFullError, RefusedError, SandboxStateError
from tests.rigs.holdings import cgroup_trees
from tests.rigs.nodes import Node, eventually, first_output
from tests.rigs.sockets import check_full_sockets

pytestmark = pytest.mark.cgroups

MI = 1024**2


def take(mebibytes):
    return ["dd", "if=/dev/zero", "of=/dev/null", f"bs={mebibytes}M", "count=1"]


def test_a_sandbox_over_its_memory_cap_dies_alone(any_node):
    spec = {"limits": {"memory": "64Mi"}}
    with any_node.client.launch(["sleep", "1000"], spec) as neighbour:
        result = any_node.client.run(take(256), spec)
        assert neighbour.exec(take(32)).exit_code == 0
        assert neighbour.info().state == "running"
    assert (result.reason, result.exit_code) == ("out_of_memory", 137)
    assert "64Mi" in result.message
    assert result.usage.oom_kills == 1
    assert 48 * MI < result.usage.memory_peak_bytes < 68 * MI


def test_status_137_alone_is_not_out_of_memory(any_node):
    assert any_node.sh("exit 137").reason == "exited"
    assert any_node.sh("kill -9 $$").reason == "signaled"


def test_a_child_killed_for_memory_is_reported_whatever_its_parent_does(any_node):
    spec, hog = {"limits": {"memory": "32Mi"}}, " ".join(take(128))
    failed, survived = any_node.sh(f"{hog} || exit 2", spec), any_node.sh(f"{hog}; true", spec)
    assert (failed.reason, failed.exit_code) == ("out_of_memory", 2)
    assert (survived.reason, survived.usage.oom_kills) == ("exited", 1)


@pytest.mark.parametrize("profile", ["default", "nested"])
def test_a_sandbox_sees_its_own_cap_and_no_other_cgroup(any_node, profile):
    script = """
        cd /sys/fs/cgroup
        cat memory.max memory/memory.limit_in_bytes
        find . -writable -o -name 'nodeagent-*' -o -regex '.*/[0-9a-f]+'
    """
    with any_node.client.launch():
        result = any_node.sh(script, {"profile": profile, "limits": {"memory": "48Mi"}})
    assert result.stdout.split() == [b"%d" % (48 * MI)]


def test_an_exec_shares_the_cap_and_its_death_spares_the_sandbox(any_node):
    main = ["sh", "-c", "until [ -e done ]; do sleep 0.1; done; exit 3"]
    sandbox = any_node.client.launch(main, {"limits": {"memory": "32Mi"}})
    assert sandbox.exec(take(128)).reason == "out_of_memory"
    assert sandbox.exec(["false"]).reason == "exited"
    sandbox.exec(["touch", "done"])
    assert sandbox.wait().outcome.reason == "exited"


def test_an_exec_that_looks_on_does_not_take_the_blame(node):
    script = f"until [ -e go ]; do sleep 0.1; done; exec {' '.join(take(128))}"
    sandbox = node.client.launch(["sh", "-c", script], {"limits": {"memory": "32Mi"}})
    assert sandbox.exec(["sh", "-c", "touch go; sleep 1000"]).reason == "stopped"
    assert sandbox.wait().outcome.reason == "out_of_memory"


def test_temporary_files_count_as_memory(any_node):
    script = "head -c 128M /dev/zero >/tmp/fill"
    assert any_node.sh(script, {"limits": {"memory": "32Mi"}}).reason == "out_of_memory"
    assert any_node.sh(script, {"limits": {"memory": "256Mi"}}).exit_code == 0


def test_one_size_bounds_all_temporary_directories(any_node):
    spec = {"limits": {"disk": "8Mi"}}
    script = "for d in /workspace ~ /tmp /var/tmp /dev/shm; do head -c {} /dev/zero >$d/f; done"
    full, roomy = (any_node.sh(script.format(size), spec) for size in ("2M", "1M"))
    assert (full.reason, full.usage.disk_bytes) == ("disk_full", 8 * MI)
    assert "8Mi" in full.message
    assert (roomy.exit_code, roomy.usage.disk_bytes) == (0, 5 * MI)
    assert any_node.sh("seq 3000 | xargs touch", spec).reason == "disk_full"


def test_a_fork_bomb_stops_at_the_cap_and_the_api_still_answers(any_node):
    bomb = "while (1) { fork // do { syswrite STDOUT, 'refused'; sleep 1000 } }"
    with any_node.client.launch(["perl", "-e", bomb], {"limits": {"pids": 20}}) as sandbox:
        assert first_output(sandbox).startswith(b"refused")
        assert 18 <= sandbox.info().usage.tasks <= 20
        assert 18 <= len(any_node.sandbox_processes(sandbox.id)) <= 20
        assert any_node.out("echo neighbour") == "neighbour"
        with pytest.raises(SandboxStateError, match="at its cap of 20 pids"):
            sandbox.exec(["true"])
    assert any_node.sandbox_processes(sandbox.id) == []


def test_cpu_time_is_throttled_at_the_cap(any_node):
    def throttled(sandbox):
        stats = [path / "cpu.stat" for path in any_node.cgroups(sandbox.id)]
        lines = [line for path in stats if path.exists() for line in path.read_text().splitlines()]
        return max(int(line.split()[1]) for line in lines if line.startswith("nr_throttled"))

    spin = ["sh", "-c", "echo; while :; do :; done"]
    with any_node.client.launch(spin, {"limits": {"cpus": 0.25}}) as sandbox:
        first_output(sandbox)
        before = throttled(sandbox)
        eventually(lambda: throttled(sandbox) > before + 10)
        usage = sandbox.info().usage
    assert usage.cpu_seconds > 0.2
    assert usage.cpu_seconds < 0.25 * usage.wall_seconds + 1


def test_the_caps_are_in_cgroups_beneath_the_supervisors_own(any_node):
    def memberships(pid):
        lines = Path(f"/proc/{pid}/cgroup").read_text().splitlines()
        return {line.split(":")[1]: line.split(":")[2].rstrip("/") for line in lines}

    limits = {"memory": "48Mi", "pids": 33, "cpus": 0.5}
    with any_node.client.launch(["sleep", "1000"], {"limits": limits}) as sandbox:
        supervisors = memberships(any_node.process.pid)
        for process in [any_node.process_named("sleep"), *any_node.sandbox_processes(sandbox.id)]:
            moved = memberships(process.pid).items() - supervisors.items()
            assert moved
            for controller, path in moved:
                own = supervisors[controller].removesuffix("/nodeagent.processes")
                assert path.startswith(f"{own}/nodeagent-")
                assert path.endswith(sandbox.id)
        files = {f.name: f for path in any_node.cgroups(sandbox.id) for f in path.iterdir()}
        expected = {
            "pids.max": "33",
            **dict.fromkeys(("memory.max", "memory.limit_in_bytes"), str(48 * MI)),
            "memory.memsw.limit_in_bytes": str(48 * MI),
            "memory.swap.max": "0",
            "cpu.max": "50000 100000",
            "cpu.cfs_quota_us": "50000",
        }
        found = {name: files[name].read_text().strip() for name in expected.keys() & files.keys()}
    assert found.items() <= expected.items()
    assert len(found) >= 3


def test_a_nested_sandbox_cannot_lift_its_cap(any_node):
    lift = """
        mkdir /tmp/cg
        mount -t cgroup -o memory none /tmp/cg || mount -t cgroup2 none /tmp/cg
        [ -e /tmp/cg/cgroup.procs ] && echo mounted
        for f in memsw.limit_in_bytes limit_in_bytes max; do echo 1G >/tmp/cg/memory.$f; done
        mkdir -p /tmp/cg/litter/more
        exec "$@"
    """
    command = ["unshare", "-UrmC", "sh", "-c", lift, "sh", *take(128)]
    result = any_node.client.run(command, {"profile": "nested", "limits": {"memory": "32Mi"}})
    assert (result.stdout, result.reason) == (b"mounted\n", "out_of_memory")
    any_node.client.sandbox(result.id).wait()
    assert any_node.cgroups(result.id) == []


def test_a_sandbox_is_first_in_line_for_the_oom_killer(any_node):
    init, command = any_node.out("cat /proc/{1,self}/oom_score_adj").split()
    assert 0 <= int(init) <= int(command)
    assert int(command) >= 500


def test_full_sockets_are_bounded_and_counted(any_node):
    check_full_sockets(any_node)


def test_a_timeout_ends_a_sandbox_with_124(any_node):
    result = any_node.sh("sleep 1000", {"timeout": "300ms"})
    assert (result.reason, result.exit_code) == ("timeout", 124)
    assert result.message == "timed out after 0.3s"
    assert any_node.sh("sleep 0.5", {"timeout": "5m"}).reason == "exited"


def test_an_idle_sandbox_ends_and_a_busy_one_does_not(node):
    spec = {"idle_timeout": "2s"}
    talking, thinking, silent = (
        node.client.launch(["sh", "-c", script], spec)
        for script in ("while sleep 0.2; do echo; done", "while :; do :; done", "sleep 1000")
    )
    serving = node.client.launch(spec=spec)
    assert serving.exec(["sleep", "4"]).exit_code == 0
    assert (silent.wait().outcome.reason, silent.wait().outcome.exit_code) == ("idle", 124)
    assert serving.wait().outcome.reason == "idle"
    assert [each.info().state for each in (talking, thinking)] == ["running", "running"]


def test_ceilings_refuse_and_a_full_node_says_so(root):
    with Node(root, {}) as plain:
        available = plain.client.describe().capacity.max_admitted_memory_bytes / 1000
    ceilings = {"memory": "256Mi", "pids": 50, "cpus": 0.5, "disk": "16Mi", "sandboxes": 3}
    with Node(root, {"ceilings": ceilings, "overcommit": round(600 * MI / available, 6)}) as node:
        for name, value in {"memory": "1Gi", "pids": 51, "cpus": 1, "disk": "17Mi"}.items():
            message = f"limits.{name}: {value} is over this node's ceiling of {ceilings[name]}"
            with pytest.raises(RefusedError, match=message):
                node.sh("true", {"limits": {name: value}})
        assert node.client.sandboxes(all=True) == []

        first, _ = node.client.launch(), node.client.launch()
        assert first.info().limits.memory_bytes == 256 * MI
        with pytest.raises(NodeFullError, match="raise overcommit"):
            node.client.launch()
        small = {"limits": {"memory": "16Mi"}}
        node.client.launch(spec=small)
        with pytest.raises(NodeFullError, match="ceiling of 3 sandboxes"):
            node.client.launch(spec=small)
        first.stop()
        assert node.sh("true").exit_code == 0


def test_usage_says_what_was_used(any_node):
    began = time.monotonic()
    usage = any_node.sh(f"{' '.join(take(64))}; sleep 0.3").usage
    assert 0.3 <= usage.wall_seconds <= time.monotonic() - began
    assert 64 * MI <= usage.memory_peak_bytes < 100 * MI
    assert usage.cpu_seconds > 0


def test_once_a_team_runs_the_node_itself_comes_first_for_cpu_time(root):
    def weight_of_all_sandboxes():
        defaults = {"cpu.shares": 1024, "cpu.weight": 100}
        files = [tree / name for tree in cgroup_trees(node) for name in defaults]
        (weight,) = [int(each.read_text()) / defaults[each.name] for each in files if each.exists()]
        return weight

    with Node(root, {"teams": {"red": {"agents": ["red-*"]}}}) as node:
        assert node.client.run(["true"]).exit_code == 0
        assert weight_of_all_sandboxes() == 1
        assert node.client.run(["true"], agent="red-1").exit_code == 0
        assert weight_of_all_sandboxes() == 0.25
