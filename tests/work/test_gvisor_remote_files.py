"""With files on NFS, the workload has the uid of gVisor's own root. It must gain nothing by that.

This node only takes its volume for NFS, so that these tests need no guest.
"""

import copy

import pytest

from tests.rigs.needs import need_program
from tests.rigs.nodes import Node
from tests.rigs.overrides import with_overrides
from tests.rigs.roots import busybox, layer_of, stock
from tests.tiers import test_contract, test_init


class AgentClient:
    """This client gives every sandbox an agent, and so a workspace on the volume."""

    def __init__(self, client, agent):
        self._client, self._agent = client, agent

    def __getattr__(self, name):
        return getattr(self._client, name)

    def run(self, *words, **options):
        return self._client.run(*words, agent=self._agent, **options)

    def launch(self, *words, **options):
        return self._client.launch(*words, agent=self._agent, **options)


@pytest.fixture(scope="module")
def remote_node(root):
    need_program("runsc")
    config = {"defaults": {"tier": "untrusted"}, "cache_dir": str(root.directory())}
    config |= {"allow_root": True}
    not_local = with_overrides({"nodeagent.supervisor.storage.storage._LOCAL": ()})
    with Node(root, config, not_local) as node:
        node.backend = "gvisor"
        yield node


@pytest.fixture
def either(remote_node, agent):
    view = copy.copy(remote_node)
    view.client = AgentClient(remote_node.client, agent)
    yield view
    remote_node.stop_sandboxes()


SAME = {
    test_contract: """
        it_has_no_privilege_and_sees_nothing_of_the_host streams_and_statuses processes_are_capped
        it_cannot_kill_its_init_nor_shut_signals_out_by_filling_its_cap files_are_copied_in_and_out
    """,
    test_init: """
        the_workload_cannot_trace_read_or_kill_init nor_the_pipes_of_another_commands_terminal
        init_has_no_capability_and_no_more_on_the_host_than_the_workload
    """,
}
for module, names in SAME.items():
    globals().update({f"test_{name}": getattr(module, f"test_{name}") for name in names.split()})


def test_it_is_the_usual_user_inside_and_the_agent_on_the_host(either, remote_node, agent):
    script = "touch file; id -u; stat -c %u file; cat /proc/self/uid_map"
    result = either.sh(script)
    assert result.stdout.split() == [b"1000", b"1000", b"1000", b"0", b"1"]
    kept = either.volume / "agents" / agent / "workspace/file"
    assert kept.stat().st_uid == result.isolation.host_uid > 1_900_000_000
    assert remote_node.out("cat /proc/self/uid_map").split()[:2] != ["1000", "0"]


CHANGE = """
for path in / /etc /run/nodeagent $(find /dev /sys /proc/sys ! -type l); do
    chmod $(stat -c %a $path) $path && echo chmod $path
    test -f $path && text=$(cat $path) && (echo "$text" >>$path) && echo write $path
    test -d $path && mkdir $path/new && echo mkdir $path
done 2>/dev/null
"""


@pytest.mark.parametrize("user", ["agent", "root"])
def test_it_can_change_no_more_than_with_local_files_but_gvisors_sysctls(either, remote_node, user):
    spec = stock(remote_node, "busybox", lambda: layer_of(busybox())) | {"user": user}
    with_remote, with_local = (
        {*node.client.run(["sh", "-c", CHANGE], spec).stdout.decode().splitlines()}
        for node in (either, remote_node)
    )
    assert "mkdir /dev/shm" in with_remote
    assert {each for each in with_remote - with_local if "write /proc/sys/" not in each} == set()
