import asyncio
import contextlib
import itertools
import tracemalloc

from hypothesis import given, settings
from hypothesis import strategies as st

from nodeagent.model.status import Stream
from nodeagent.supervisor.sandbox.commands.output_log import OutputLog, measure
from nodeagent.supervisor.volume.spool import SLOT_BYTES, Spool, UnnamedSpool
from nodeagent.supervisor.volume.writes import volume_error

PATTERN = bytes(range(251)) * 600


async def run(work, *args):
    try:
        return await asyncio.to_thread(work, *args)
    except OSError as error:
        raise volume_error(error) from None


def replayed(spool, writes, retained, offset, *, after_a_crash=False, is_crowded=False):
    async def replay():
        log = OutputLog(spool, retained, run)
        for stream, data in writes:
            await log.room()
            log.write(stream, data)
        log.close()
        if after_a_crash:
            await log.saved()
            log = OutputLog.restored(spool, run, *measure(spool))
        reader = log.read(offset, follow=True, gate=lambda: contextlib.nullcontext(is_crowded))
        outputs = [output async for output in reader]
        await log.discard()
        return outputs

    return asyncio.run(replay())


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(Stream), st.sampled_from([1, 9, 65514, 65517, 150_000]))),
    st.sampled_from([100_000, 10**8]),
    st.floats(0, 1),
    st.booleans(),
    st.booleans(),
)
def test_a_replay_is_the_end_of_what_was_written(
    tmp_path_factory, sizes, retained, fraction, crash, crowded
):
    writes = [(stream, PATTERN[:size]) for stream, size in sizes[:12]]
    whole = b"".join(data for _, data in writes)
    streams = "".join(stream[3] * len(data) for stream, data in writes)
    offset = int(fraction * len(whole))
    path = tmp_path_factory.mktemp("log") / "out"
    how = {"after_a_crash": crash, "is_crowded": crowded}
    outputs = replayed(Spool(path), writes, retained, offset, **how)
    assert not path.exists()

    start = outputs[0].offset if outputs else len(whole)
    assert offset <= start <= max(offset, len(whole) - retained)
    assert b"".join(output.data for output in outputs) == whole[start:]
    assert "".join(each.stream[3] * len(each.data) for each in outputs) == streams[start:]
    assert all(a.offset + len(a.data) == b.offset for a, b in itertools.pairwise(outputs))


def test_when_the_volume_fails_the_loss_shows_as_a_gap(tmp_path):
    outputs = replayed(UnnamedSpool(tmp_path / "missing"), [(Stream.STDOUT, PATTERN)] * 8, 10**8, 0)
    assert sum(len(output.data) for output in outputs) < 8 * len(PATTERN)
    assert all(each.data == (8 * PATTERN)[each.offset :][: len(each.data)] for each in outputs)
    assert outputs[-1].offset + len(outputs[-1].data) == 8 * len(PATTERN)


def test_a_segment_that_was_damaged_on_the_volume_is_a_gap_and_never_wrong_data(tmp_path):
    class Damaging(Spool):
        def index(self):
            with (tmp_path / "out").open("r+b") as file:
                file.seek(SLOT_BYTES + 1000)
                file.write(b"\xff")
            return super().index()

    writes = [(Stream.STDOUT, PATTERN)]
    outputs = replayed(Damaging(tmp_path / "out"), writes, 10**8, 0, after_a_crash=True)
    assert [each.offset // 60_000 for each in outputs] == [0, 2]
    assert all(each.data == PATTERN[each.offset :][: len(each.data)] for each in outputs)


def test_a_crowded_reader_holds_little_however_short_the_writes_were(tmp_path):
    async def held_by_a_reader(is_crowded):
        log = OutputLog(Spool(tmp_path / "out"), 10**8, run)
        for stream in [Stream.STDOUT, Stream.STDERR] * 5000:
            log.write(stream, b"x")
        reader = log.read(0, follow=False, gate=lambda: contextlib.nullcontext(is_crowded))
        tracemalloc.start()
        await anext(reader)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        await reader.aclose()
        await log.discard()
        return held

    assert asyncio.run(held_by_a_reader(True)) < 30_000 < asyncio.run(held_by_a_reader(False))
