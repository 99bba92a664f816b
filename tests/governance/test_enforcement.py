"""What the enforcer's poll reads, and what a slow revision holds up."""

import asyncio
import json
import threading
from types import SimpleNamespace

import pytest

from nodeagent.model.config import Config
from nodeagent.model.spec import Spec
from nodeagent.supervisor.governance import enforcement
from nodeagent.supervisor.planning.tightening import LaunchContext
from tests.rigs.nodes import PATIENCE
from tests.volume.test_threads import storage_in


class StandIn:
    """This is as much of a sandbox as the enforcer uses."""

    has_ended = False

    def __init__(self, agent, config):
        self.summary = SimpleNamespace(agent=agent, isolation=SimpleNamespace(network_stack=""))
        self.context = LaunchContext(SimpleNamespace(spec=Spec()), None, None, config)
        self.stopped, self.may_finish = "", asyncio.Event()
        self.may_finish.set()

    @property
    def version(self):
        return self.context.policy and self.context.policy.version

    async def revise(self, context):
        self.context = context
        await self.may_finish.wait()

    def stop(self, outcome, grace):
        self.stopped = outcome.message


class Bench:
    def __init__(self, directory, agents, is_local=True):
        self.storage = storage_in(directory)
        self.storage.is_local = is_local
        settings = SimpleNamespace(config=Config(), host=None)
        self.sandboxes = [StandIn(agent, settings.config) for agent in agents]
        registry = SimpleNamespace(live=self.sandboxes.copy)
        self.enforcer = enforcement.Enforcer(settings, registry, self.storage)

    def store(self, agent, version):
        """As the first release does."""
        stored = {"updated": "2025-01-01T00:00:00+00:00", "actor": "a", "reason": "", "spec": {}}
        (path := self.storage.policies.path(agent, version)).parent.mkdir(0o700, True, True)
        path.write_text(json.dumps(stored | {"disabled": False}))
        return path

    async def until(self, condition):
        """Waits without polling."""
        async with asyncio.timeout(PATIENCE):
            while not condition():
                await asyncio.sleep(0.005)

    async def settle(self):
        await self.enforcer.enforce()
        await self.enforcer.poll()


@pytest.fixture(autouse=True)
def checks(monkeypatch):
    """The threads in which sandboxes were checked."""
    threads = []
    monkeypatch.setattr(
        enforcement, "require_still_allowed", lambda *_: threads.append(threading.current_thread())
    )
    return threads


@pytest.mark.parametrize("is_local", [True, False])
def test_one_poll_finds_any_change_and_reads_no_other_policy(tmp_path, checks, is_local):
    async def main():
        bench = Bench(tmp_path, [f"a{n}" for n in range(50)], is_local)
        for n in range(25):
            bench.store(f"a{n}", 1)
        await bench.settle()
        reads, read = [], bench.storage.policies.latest_if_quick
        bench.storage.policies.latest_if_quick = lambda agent: reads.append(agent) or read(agent)
        for _ in range(10):
            await bench.enforcer.poll()
        bench.store("a3", 2)
        bench.store("a30", 1)
        await bench.enforcer.poll()
        await bench.until(lambda: [bench.sandboxes[n].version for n in (3, 30)] == [2, 1])
        assert sorted(reads) == ["a3", "a30"]
        assert len(checks) == 27
        assert threading.current_thread() not in checks

    asyncio.run(main())


def test_a_policy_that_is_damaged_in_place_stops_its_sandboxes(tmp_path):
    async def main():
        bench = Bench(tmp_path, "ab")
        damaged, _ = bench.store("a", 1), bench.store("b", 1)
        await bench.settle()
        damaged.write_text("{")
        await bench.enforcer.poll()
        await bench.until(lambda: "is damaged" in bench.sandboxes[0].stopped)
        assert not bench.sandboxes[1].stopped

    asyncio.run(main())


def test_a_stuck_revision_holds_up_no_other_sandbox_nor_its_own_stop(tmp_path):
    async def main():
        bench = Bench(tmp_path, "aab")
        stuck, sibling, other = bench.sandboxes
        stuck.may_finish.clear()
        for version in (1, 2):
            bench.store("a", version)
            await bench.enforcer.poll()
            await bench.until(lambda version=version: sibling.version == version)
        waiting = asyncio.create_task(bench.enforcer.enforce("a"))
        bench.store("b", 1)
        assert await bench.enforcer.enforce("b") == []
        await asyncio.sleep(0.05)
        assert (other.version, stuck.version, waiting.done()) == (1, 1, False)
        bench.store("a", 3).write_text("{")
        await bench.enforcer.poll()
        await bench.until(lambda: stuck.stopped)
        stuck.may_finish.set()
        await waiting

    asyncio.run(main())
