import asyncio
import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from nodeagent.model.status import Stream
from nodeagent.supervisor.sandbox.output_log import OutputLog

PATTERN = bytes(range(251)) * 600


def replayed(directory, writes, retained, offset):
    async def replay():
        log = OutputLog(str(directory), retained)
        for stream, data in writes:
            await log.room()
            log.write(stream, data)
        log.close()
        outputs = [output async for output in log.read(offset, follow=True)]
        log.discard()
        return outputs

    return asyncio.run(replay())


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(Stream), st.sampled_from([1, 9, 65530, 65533, 150_000]))),
    st.sampled_from([100_000, 10**8]),
    st.floats(0, 1),
)
def test_a_replay_is_the_end_of_what_was_written(tmp_path_factory, sizes, retained, fraction):
    writes = [(stream, PATTERN[:size]) for stream, size in sizes[:12]]
    whole = b"".join(data for _, data in writes)
    streams = "".join(stream[3] * len(data) for stream, data in writes)
    offset = int(fraction * len(whole))
    outputs = replayed(tmp_path_factory.getbasetemp(), writes, retained, offset)

    start = outputs[0].offset if outputs else len(whole)
    assert offset <= start <= max(offset, len(whole) - retained)
    assert b"".join(output.data for output in outputs) == whole[start:]
    assert "".join(each.stream[3] * len(each.data) for each in outputs) == streams[start:]
    assert all(a.offset + len(a.data) == b.offset for a, b in itertools.pairwise(outputs))


def test_when_the_volume_fails_the_loss_shows_as_a_gap(tmp_path):
    outputs = replayed(tmp_path / "missing", [(Stream.STDOUT, PATTERN)] * 8, 10**8, 0)
    assert sum(len(output.data) for output in outputs) < 8 * len(PATTERN)
    assert all(each.data == (8 * PATTERN)[each.offset :][: len(each.data)] for each in outputs)
    assert outputs[-1].offset + len(outputs[-1].data) == 8 * len(PATTERN)
