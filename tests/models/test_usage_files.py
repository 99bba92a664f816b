"""How readings become records of usage, and how those are merged, read, purged and pruned."""

import asyncio
import contextlib
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from nodeagent.ipc.proxy import OTHER_HOSTS, HostBytes
from nodeagent.model.status import Usage
from nodeagent.model.usage import HostTraffic, UsageTotal, added
from nodeagent.supervisor.node.usage import Tally, UsageRecorder
from nodeagent.supervisor.volume.layout import Layout
from nodeagent.supervisor.volume.liveness import LivenessLock
from nodeagent.supervisor.volume.usage import (
    DAY,
    HOSTS_IN_AN_ENTRY,
    Batch,
    Entry,
    Owner,
    UsageFiles,
    merged,
)

ADA, BOB = Owner("red", "ada"), Owner("red", "bob")
MONDAY = (time.time() // DAY - 10) * DAY


def used(tokens, host="a.test"):
    hosts = {host: HostTraffic(tokens, 0)}
    return UsageTotal(input_tokens=tokens, egress_sent_bytes=tokens, hosts=hosts)


@pytest.fixture
def files(tmp_path):
    for owner in (ADA, BOB):
        Layout(tmp_path).agent(owner.agent).mkdir(parents=True)
    return UsageFiles(Layout(tmp_path))


def put(files, owner, moment, tokens, writer="w"):
    files.append(owner, writer, Batch(f"at {moment}", [Entry(moment, used(tokens))]))


def tokens_in(files, since=0, until=2**40):
    found = filter(None, files.read(lambda _: True, since, until))
    return {"purged" if each.purged else each.agent: each.total.input_tokens for each in found}


def test_a_tally_gives_what_was_used_between_readings():
    def reading(seconds, memory, peak, **more):
        return Usage(seconds, seconds / 2, memory, peak, **more)

    tally, hosts = Tally(), {"a.test": HostBytes(5, 7), OTHER_HOSTS: HostBytes(1, 1)}
    parts = [
        tally.advance(reading(10, 100, 900, input_tokens=3), {"a.test": HostBytes(1, 2)}),
        tally.advance(reading(20, 200, 900, input_tokens=4), hosts),
        tally.advance(reading(19, 200, 900, input_tokens=4), hosts),
        tally.advance(reading(25, 1, 900, input_tokens=9), hosts, is_final=True),
    ]
    assert [each.cpu_seconds for each in parts] == [5, 5, 0, 2.5]
    assert [each.memory_byte_seconds for each in parts] == [1000, 2000, 0, 1000]
    assert [each.memory_peak_bytes for each in parts] == [900, 200, 200, 200]
    assert [each.input_tokens for each in parts] == [3, 1, 0, 5]
    assert parts[1].hosts == {"a.test": HostTraffic(4, 5)}


def test_a_sandbox_that_ends_before_its_first_reading_counts_with_its_peak():
    tally = Tally()
    assert tally.advance(Usage(), {}) == UsageTotal()
    assert tally.advance(Usage(2, 1, 1, 50), {}, is_final=True).memory_byte_seconds == 100


def test_memory_taken_after_a_long_rest_does_not_count_for_the_rest():
    tally = Tally()
    tally.advance(Usage(10, 1, 5, 5), {})
    assert tally.advance(Usage(510, 2, 900, 900), {}).memory_byte_seconds == 490 * 5 + 10 * 900


@pytest.mark.parametrize(("seconds", "count"), [(1, 20), (60, 0)])
def test_a_shutdown_waits_for_a_slow_volume_and_names_a_stalled_one(
    tmp_path, caplog, seconds, count
):
    async def write(*_):
        loop = asyncio.get_running_loop()
        loop.time = lambda before=loop.time: before() + seconds
        await asyncio.sleep(0.001)
        written.append(True)

    async def shut_down():
        registry = SimpleNamespace(watched_by=lambda _: contextlib.nullcontext())
        recorder = UsageRecorder(registry, SimpleNamespace(layout=Layout(tmp_path), run_for=write))
        async with recorder.running():
            for number in range(20):
                recorder._add(SimpleNamespace(summary=Owner("", f"a{number}")), used(1))
        return len(written)

    written = []
    assert asyncio.run(shut_down()) == count
    assert ("the volume does not answer" in caplog.text) == (not count)


def test_other_users_of_the_host_cannot_list_the_teams_and_agents(files, tmp_path):
    put(files, ADA, MONDAY, 1)
    assert {each.stat().st_mode & 0o777 for each in tmp_path.glob("usage/**/")} == {0o700}


def test_a_busy_day_stays_small_and_loses_no_total():
    seconds, entries = range(0, DAY, 97), []
    for second in seconds:
        entries = merged([*entries, Entry(second, used(1, f"h{second}.test"))], second)
        assert len(entries) <= 24 + 13 + 1
    assert max(len(each.total.hosts) for each in entries) == HOSTS_IN_AN_ENTRY
    assert added(each.total for each in entries).egress_sent_bytes == len(seconds)
    in_third_hour = [each.total for each in entries if 7200 <= each.time < 10800]
    assert added(in_third_hour).input_tokens == sum(7200 <= each < 10800 for each in seconds)


def test_the_busiest_hosts_are_kept():
    total = added([used(1, "a.test"), used(5, "b.test"), used(3, "c.test"), used(3, "c.test")], 2)
    assert [*total.hosts.items()] == [("c.test", HostTraffic(6)), ("b.test", HostTraffic(5))]


def test_use_falls_in_its_own_hour_and_periods_that_adjoin_add_up(files):
    for hour, tokens in ((0.1, 1), (0.9, 2), (1.5, 4), (23.9, 8), (24.1, 16)):
        put(files, ADA, MONDAY + hour * 3600, tokens)
    put(files, ADA, MONDAY + 5400, 32, writer="other")
    assert tokens_in(files, MONDAY, MONDAY + 3600) == {"ada": 3}
    assert tokens_in(files, MONDAY + 3600, MONDAY + DAY) == {"ada": 44}
    assert tokens_in(files, MONDAY + DAY) == {"ada": 16}
    assert tokens_in(files, until=MONDAY) == {}
    for edge in (MONDAY + hours * 3600 for hours in (0.5, 1.5, 23.95, 24.05)):
        assert tokens_in(files, until=edge).get("ada", 0) + tokens_in(files, edge)["ada"] == 63


def test_a_write_that_is_repeated_counts_once(files):
    for moment in (MONDAY, MONDAY, MONDAY + 1):
        put(files, ADA, moment, 1)
    assert tokens_in(files) == {"ada": 2}


def test_a_damaged_file_is_named_and_spoils_no_other(files, tmp_path, caplog):
    put(files, ADA, MONDAY, 1)
    (path,) = tmp_path.rglob("*.json")
    path.write_bytes(b'{"entries": [\xff')
    put(files, ADA, MONDAY + DAY, 2)
    assert tokens_in(files) == {"ada": 2}
    assert f"{path} is damaged" in caplog.text


def test_a_purge_leaves_figures_alone_even_if_it_died_or_a_write_comes_late(files, tmp_path):
    for day in range(3):
        put(files, ADA, MONDAY + day * DAY, 1)
    next(files.anonymize("ada"))
    assert [each.total.hosts for each in files.read(lambda _: True, 0, 2**40) if each] == [{}]
    Layout(tmp_path).agent("ada").rmdir()
    put(files, ADA, MONDAY + 1, 4)
    stored = [*(tmp_path / "usage").rglob("*")]
    assert [each for each in stored if each.name == "ada"] == []
    assert not any(b"a.test" in each.read_bytes() for each in filter(Path.is_file, stored))
    put(files, BOB, MONDAY, 8)
    assert tokens_in(files) == {"purged": 7, "bob": 8}


def test_whole_days_expire(files, tmp_path):
    for owner, day in ((ADA, 0), (BOB, 0), (BOB, 1), (BOB, 2)):
        put(files, owner, MONDAY + day * DAY, 1)
    [*files.prune(MONDAY + 1.5 * DAY)]
    assert tokens_in(files) == {"bob": 2}
    assert [each.name for each in (tmp_path / "usage/by-team/red").iterdir()] == ["bob"]


def test_supervisors_share_a_file_only_one_after_another(tmp_path):
    first, second = LivenessLock(tmp_path / "locks"), LivenessLock(tmp_path / "locks")
    assert first.slot != second.slot
    os.close(first.fd)
    assert LivenessLock(tmp_path / "locks").slot == first.slot
