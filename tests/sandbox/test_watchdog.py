"""The watchdog, with readings that a real sandbox gives only by chance."""

import asyncio
from types import SimpleNamespace

from nodeagent.supervisor.cgroups.v2 import CgroupV2
from nodeagent.supervisor.sandbox.limits.watchdog import Watchdog
from tests.rigs.nodes import PATIENCE


def test_an_idle_sandbox_ends_though_its_first_reading_failed():
    readings = iter([{}])
    meter = SimpleNamespace(
        cgroup=CgroupV2({}), sample=lambda: next(readings, {"cpu_seconds": 0.5}), kernel_seconds=int
    )

    async def watch():
        stopped = asyncio.get_running_loop().create_future()
        watchdog = Watchdog(None, lambda: 0, lambda: asyncio.sleep(0), stopped.set_result)
        watchdog.start(
            meter, {}, SimpleNamespace(timeout_seconds=None, idle_timeout_seconds=0.05), 0
        )
        return await asyncio.wait_for(stopped, PATIENCE)

    assert asyncio.run(watch()) == 0.05


def test_a_sandbox_is_not_idle_while_its_counter_cannot_be_read_and_needs_no_thread():
    readings = iter([None] * 20)
    cgroup = SimpleNamespace(paths={}, cpu_file=lambda: "?", cpu_seconds=lambda: next(readings, 1))

    async def watch():
        stopped = asyncio.get_running_loop().create_future()
        watchdog = Watchdog(None, lambda: 0, lambda: asyncio.sleep(0), stopped.set_result)
        caps = SimpleNamespace(timeout_seconds=None, idle_timeout_seconds=0.02)
        watchdog.start(SimpleNamespace(cgroup=cgroup, kernel_seconds=int), {}, caps, 0)
        return await asyncio.wait_for(stopped, PATIENCE)

    assert asyncio.run(watch()) == 0.02
    assert [*readings] == []


def test_a_sandbox_is_not_idle_while_the_proxy_has_traffic_to_report():
    unreported, reported = [1, 2, 3], []
    cgroup = SimpleNamespace(paths={}, cpu_file=lambda: "?", cpu_seconds=int)

    async def catch_up():
        if unreported:
            reported.append(unreported.pop())

    async def watch():
        stopped = asyncio.get_running_loop().create_future()
        watchdog = Watchdog(None, lambda: len(reported), catch_up, stopped.set_result)
        caps = SimpleNamespace(timeout_seconds=None, idle_timeout_seconds=0.02)
        watchdog.start(SimpleNamespace(cgroup=cgroup, kernel_seconds=int), {}, caps, 0)
        await asyncio.wait_for(stopped, PATIENCE)

    asyncio.run(watch())
    assert unreported == []
