"""Reads the volume in the calling team's own thread, since a record's size is the team's doing."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from nodeagent.supervisor import fair_share
from nodeagent.supervisor.volume import writes

P = ParamSpec("P")
T = TypeVar("T")


async def read(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    try:
        return await fair_share.run_on_volume(work, *args, **kwargs)
    except OSError as error:
        raise writes.volume_error(error) from None
