"""On gVisor, a caller may get its answer while the killed sandbox is still being taken down."""

import select

import pytest

from tests.rigs.breakpoints import Breakpoint
from tests.rigs.needs import need_program
from tests.rigs.roots import small_image, stock


@pytest.mark.parametrize(
    ("flags", "script", "is_early"),
    [
        ((), "echo >file | cat", True),
        ((), "(setsid sleep 1000 &)", False),
        (("--workspace", "."), "true", False),
        ((), "fallocate -l 300M /tmp/large", False),
    ],
    ids=["small", "with an orphan", "with a directory of the host", "large"],
)
def test_the_answer_waits_unless_only_an_empty_sandbox_is_left(root, flags, script, is_early):
    need_program("runsc")
    takedown = Breakpoint(root, "nodeagent.supervisor.backends.jail.Jail.kill")
    # Or a first boot, which may be refused a network stack, would be killed and held too.
    config = root.file(root.directory() / "config", {"gvisor": {"network": "host"}})
    command = (
        "--config",
        config,
        "run",
        "--tier",
        "untrusted",
        "--json",
        *flags,
        "sh",
        "-c",
        script,
    )
    with root.start(*command, before=takedown.before, cwd=root.directory()) as run:
        takedown.wait()
        has_answered = bool(select.select([run.stdout], [], [], 60 if is_early else 0.5)[0])
        takedown.release()
        assert '"exit_code": 0' in run.stdout.read()
    assert has_answered == is_early


def test_after_an_early_answer_the_image_is_free_and_wait_leaves_nothing(nodes_by_backend):
    stock(node := nodes_by_backend("gvisor"), "brief", small_image)
    result = node.client.run(["sh", "-c", "echo >/tmp/file"], {"image": "brief"})
    node.client.delete_image("brief")
    node.client.sandbox(result.id).wait()
    assert (result.exit_code, result.usage.cpu_seconds > 0) == (0, True)
    assert (node.sandbox_processes(result.id), node.cgroups(result.id)) == ([], [])
    assert not (node.volume / "cache/uppers" / result.id).exists()
