"""Whose directory is measured when, with walks that last until the test ends them."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

from nodeagent.supervisor.storage import walks as module
from nodeagent.supervisor.storage.space_watch import Losses
from nodeagent.supervisor.storage.walks import Walks


class SlowVolume:
    """The team of an agent is what comes before the dash in its name."""

    def __init__(self):
        self.begun, self.ends = [], {}
        self.walks = Walks(self, SimpleNamespace(losses=Losses()), lambda a: a.rpartition("-")[0])

    def ask(self, agent, name="workspace", *, is_urgent=True, took=None):
        directory = self.walks.directory(Path(f"/none/{agent}/{name}"), agent, None)
        if took is not None:
            directory.walk_seconds = took
        return self.walks.ask(directory, is_urgent=is_urgent)

    def end(self, agent, name="workspace", size=1):
        self.ends.pop(f"{agent}/{name}").set_result(size)

    async def measure(self, path, uid, counts_files):
        self.begun.append(name := f"{path.parent.name}/{path.name}")
        self.ends[name] = asyncio.Future()
        return await self.ends[name]

    async def run_for(self, owner, work, *args):
        return False

    def in_background(self, work):
        return asyncio.create_task(work)

    def before_finishing(self, hurry):
        self.hurry = hurry


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def test_all_who_ask_during_a_walk_share_the_next():
    async def main():
        volume = SlowVolume()
        first = volume.ask("a")
        await settle()
        later = [volume.ask("a") for _ in range(30)]
        for size in (1, 2):
            await settle()
            volume.end("a", size=size)
        assert (await first.measurement()).amount == 1
        assert {(await each.measurement()).amount for each in later} == {2}
        assert len(volume.begun) == 2

    asyncio.run(main())


def test_one_teams_walks_hold_up_its_own_and_no_others():
    async def main():
        volume = SlowVolume()
        for n in range(40):
            volume.ask(f"hog-{n}", took=0)
        await settle()
        volume.ask("quiet-a")
        await settle()
        assert "quiet-a/workspace" in volume.begun
        assert "hog-39/workspace" not in volume.begun

    asyncio.run(main())


def test_one_agents_walks_hold_up_its_own_and_no_others():
    async def main():
        volume = SlowVolume()
        for n in range(40):
            volume.ask("hog", f"home{n}")
        volume.ask("quiet")
        await settle()
        assert volume.begun == ["hog/home0", "quiet/workspace"]

    asyncio.run(main())


def test_trees_that_are_known_to_be_huge_leave_room_for_a_small_one():
    async def main():
        volume = SlowVolume()
        for n in range(40):
            volume.ask(f"hog{n}", took=60)
        await settle()
        assert len(volume.begun) == 4
        volume.ask("quiet")
        await settle()
        assert volume.begun[4:] == ["quiet/workspace"]

    asyncio.run(main())


def test_walks_that_turn_out_long_make_way_up_to_a_bound(monkeypatch):
    monkeypatch.setattr(module, "_LONG_SECONDS", 0.01)

    async def main():
        volume = SlowVolume()
        for n in range(40):
            volume.ask(f"hog{n}")
        async with asyncio.timeout(100):
            while len(volume.begun) < 16:
                await asyncio.sleep(0.01)
        await asyncio.sleep(0.05)
        assert len(volume.begun) == 16

    asyncio.run(main())


def test_a_directory_rests_between_walks_unless_one_is_urgent_or_the_node_stops():
    async def main():
        volume = SlowVolume()
        waiting = [volume.ask(agent, is_urgent=False) for agent in "abc"]
        for walk in waiting[:2]:
            walk.directory.rests_until = asyncio.get_running_loop().time() + 1000
        for hurry, expected in ((list, "c"), (lambda: volume.ask("a"), "a"), (volume.hurry, "b")):
            volume.begun.clear()
            hurry()
            await settle()
            assert volume.begun == [f"{expected}/workspace"]

    asyncio.run(main())
