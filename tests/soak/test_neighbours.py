"""A quiet sandbox does its work among neighbours that take all they can."""

import pytest

from tests.conftest import CONFIG
from tests.rigs.holdings import holdings_at_rest
from tests.rigs.hostile_team import NOISES
from tests.rigs.nodes import Node, eventually

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1200)]

LIMITS = {"memory": "96Mi", "pids": 64, "cpus": 0.25, "disk": "16Mi"}


def test_a_quiet_sandbox_gets_its_work_done(root, origin, rounds):
    work = f"curl -sf {origin.url()} >reply && grep -c GET reply && head -c 9M /dev/zero | wc -c"
    with Node(root, CONFIG | {"retention": {"output": "4Mi"}}) as node:
        node.out(work, origin.spec())
        before = holdings_at_rest(node)
        sizes = [each.memory_info().rss for each in (node.supervisor, node.proxy)]
        noisy = {
            name: node.client.launch(argv, {"limits": LIMITS}) for name, argv in NOISES.items()
        }
        with node.client.launch(spec=origin.spec()) as quiet:
            for _ in range(rounds(100, 10)):
                assert quiet.exec(["sh", "-c", work]).stdout.split() == [b"1", b"9437184"]
                assert node.out("echo new") == "new"
        eventually(lambda: noisy["allocates"].info().usage.oom_kills)
        infos = {name: sandbox.info() for name, sandbox in noisy.items()}
        assert {name for name, info in infos.items() if info.state != "running"} == set()
        assert min(infos[name].usage.egress_denied for name in ("connects", "queries")) > 100
        for process, size in zip((node.supervisor, node.proxy), sizes, strict=True):
            assert process.memory_info().rss - size < 40e6
        for sandbox in noisy.values():
            sandbox.stop(0)
        after = holdings_at_rest(node)
        assert after == before
        assert node.metrics()["nodeagent_proxy_restarts_total",] == 0
