import asyncio

import pytest

from nodeagent.linux import aio


@pytest.mark.parametrize(
    ("now", "period", "wakes_at"),
    [
        (100.73, 0.1, 100.8),
        (100.03, 0.8, 100.8),
        (100.8, 0.1, 100.9),
        (100.799, 0.1, 100.9),  # The timer for the last tick fired early.
    ],
)
def test_polls_wake_at_multiples_of_their_periods_and_once_for_each(
    monkeypatch, now, period, wakes_at
):
    async def sleep(seconds):
        woken.append(now + seconds)

    async def poll():
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: now)
        await aio.next_tick(period)

    woken = []
    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(poll())
    assert woken == [pytest.approx(wakes_at)]
