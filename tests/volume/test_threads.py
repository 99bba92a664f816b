"""What a caller who fills the volume's threads, or the event loop, cannot hold up."""

import asyncio
import contextlib
import os
import threading
import time
from types import SimpleNamespace

from nodeagent.model.config import Config
from nodeagent.model.decode import decode
from nodeagent.supervisor import fair_share
from nodeagent.supervisor.storage import lease_keeper
from nodeagent.supervisor.storage.storage import Storage, open_volume
from nodeagent.supervisor.volume.leases import Leases
from nodeagent.supervisor.volume.liveness import LivenessLock
from tests.rigs.nodes import PATIENCE, eventually


def storage_in(directory, lease=2):
    config = decode(Config, {"state_dir": str(directory), "volume": {"lease": lease}})
    launcher = SimpleNamespace(send_deadlines=lambda: None)
    return Storage(*open_volume(config, private=False), config, launcher)


@contextlib.asynccontextmanager
async def filled_by(storage, account):
    """Gives the calls that have got a thread, and all of them."""
    over, running = threading.Event(), []

    def block():
        running.append(None)
        over.wait(PATIENCE)

    with fair_share.charged_to(account):
        calls = [asyncio.create_task(storage.run(block)) for _ in range(100)]
    try:
        await asyncio.to_thread(eventually, lambda: len(running) >= 16)
        yield running, calls
    finally:
        over.set()
        await asyncio.gather(*calls, return_exceptions=True)


def test_one_accounts_calls_hold_up_neither_anothers_launch_nor_the_halt(tmp_path):
    async def main():
        storage = storage_in(tmp_path)
        async with filled_by(storage, "hog") as (running, _):
            with fair_share.charged_to("hog"):
                own = asyncio.create_task(storage.run(int))
                assert await storage.run_urgent(int) == 0
            with fair_share.charged_to("quiet"):
                await (await storage.take_lease("a", "s")).release()
            assert (own.done(), len(running)) == (False, 16)
        assert await own == 0

    asyncio.run(main())


def test_abandoning_calls_gets_an_account_no_more_threads(tmp_path):
    async def main():
        storage = storage_in(tmp_path)
        async with filled_by(storage, "hog") as (running, calls):
            for call in calls[:50]:
                call.cancel()
            await asyncio.sleep(0.1)
            assert len(running) == 16
        assert len(running) == 16 + 50

    asyncio.run(main())


def test_leases_are_renewed_while_the_loop_and_every_thread_are_busy(tmp_path):
    async def main():
        storage = storage_in(tmp_path)
        keepers = [await storage.take_lease("a", f"s{n}") for n in range(3)]
        first = keepers[-1].deadline
        async with filled_by(storage, ""):
            eventually(lambda: all(each.deadline > first for each in keepers))  # On the loop.

    asyncio.run(main())


def test_a_loop_that_has_hung_loses_its_leases(tmp_path, monkeypatch):
    monkeypatch.setattr(lease_keeper, "_MAX_STALL_SECONDS", 0.1)

    async def main():
        keeper = await storage_in(tmp_path, lease=1).take_lease("a", "s")
        eventually(lambda: not keeper.is_held)

    asyncio.run(main())


def test_a_renewal_that_is_stuck_holds_up_no_other(tmp_path):
    async def main():
        storage, over = storage_in(tmp_path), threading.Event()
        stuck = SimpleNamespace(claim=SimpleNamespace(name="", number=1), renew_cheaply=over.wait)
        renewer = lease_keeper.LeaseRenewer(2, lambda: None)
        now = time.clock_gettime(time.CLOCK_BOOTTIME)
        sound = renewer.keep(storage.leases.take(tmp_path / "lease"), now)
        keepers = [renewer.keep(stuck, now) for _ in range(8)]
        try:
            eventually(lambda: not any(each.is_held for each in keepers))
            assert sound.is_held
        finally:
            over.set()

    asyncio.run(main())


def test_a_lease_that_was_taken_over_is_lost_at_the_next_renewal(tmp_path):
    async def main():
        storage = storage_in(tmp_path, lease=3600)
        taken, kept = [await storage.take_lease("a", session) for session in ("taken", "kept")]
        for file in (path := storage.layout.lease("a", "taken")).iterdir():
            os.utime(file, (0, 1))  # As if the volume's clock had jumped.
        Leases(LivenessLock(storage.layout.locks), 1).take(path)
        taken.renew()
        kept.renew()
        assert (taken.is_held, taken.deadline, kept.is_held) == (False, 0, True)

    asyncio.run(main())


def test_an_account_erases_only_so_many_trees_at_a_time(tmp_path):
    async def main():
        storage, begun = storage_in(tmp_path), []

        async def erase(path):
            begun.append(path)
            await asyncio.Event().wait()

        storage._erase, tasks = erase, []
        for account in ["hog"] * 20 + ["quiet"]:
            with fair_share.charged_to(account):
                tasks.append(asyncio.create_task(storage.erase(account)))
        await asyncio.sleep(0)
        assert begun == ["hog"] * 8 + ["quiet"]

    asyncio.run(main())
