"""The watchdog, with readings that a real sandbox gives only by chance."""

import asyncio
from types import SimpleNamespace

from nodeagent.supervisor.cgroups.v2 import CgroupV2
from nodeagent.supervisor.sandbox.watchdog import Watchdog
from tests.rigs.nodes import PATIENCE


def test_an_idle_sandbox_ends_though_its_first_reading_failed():
    readings = iter([{}])
    meter = SimpleNamespace(
        cgroup=CgroupV2({}), sample=lambda: next(readings, {"cpu_seconds": 0.5})
    )

    async def watch():
        stopped = asyncio.get_running_loop().create_future()
        watchdog = Watchdog(lambda outcome, _: stopped.set_result(outcome), lambda: 0)
        watchdog.start(
            meter, None, SimpleNamespace(timeout_seconds=None, idle_timeout_seconds=0.05)
        )
        return await asyncio.wait_for(stopped, PATIENCE)

    assert asyncio.run(watch()).reason == "idle"
