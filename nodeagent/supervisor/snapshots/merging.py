"""Decides how many of a tree's top layers to merge into its next one. Pure.

A list of layers must neither grow long, nor take more once it is unpacked than its sandbox may.
"""

from collections.abc import Callable, Sequence

from nodeagent.model.status import Caps
from nodeagent.model.units import Size
from nodeagent.supervisor.volume.saved import PLACES, Chains, SavedFiles

Merge = Callable[[Sequence[int]], int]
"""Takes the sizes of the layers that may be merged, the lowest first, and says how many are."""

MAX_LAYERS = 12
"""A tree gets up to so many layers above those that it must keep."""
_LEAST_MERGED = 4


def to_merge(sizes: Sequence[int]) -> int:
    """A layer stays if it is larger than all above it together.

    So a large base is not stored again for the sake of small changes, and each byte is rewritten
    only a few times.
    """
    if len(sizes) < MAX_LAYERS:
        return 0
    top = sizes[-MAX_LAYERS:]
    kept = 0
    while kept < MAX_LAYERS - _LEAST_MERGED and top[kept] > sum(top[kept + 1 :]):
        kept += 1
    return MAX_LAYERS - kept


def all_of(sizes: Sequence[int]) -> int:
    return min(len(sizes), MAX_LAYERS)


def over_quota(files: SavedFiles, team: str, quota: Size | None) -> str:
    """Says so if the cache would refuse to unpack them, so that nothing could start from them."""
    image, chains = files.image, files.layers.values()
    changes = (id_ for chain in chains for id_ in chain if not (image and id_ in image.layers))
    size = files.unpacked_size(changes) + (image.size_bytes if image and image.team else 0)
    if quota and size > quota:
        return f"unpacked, its files would be over the team {team}'s disk quota of {quota}"
    return ""


def over_limit(files: SavedFiles, at_launch: Chains, caps: Caps) -> str:
    """A woken sandbox starts with empty upper layers, so only this bounds all its lives at once."""
    for tree, chain in files.layers.items():
        grown = files.unpacked_size(chain) - files.unpacked_size(at_launch.get(tree, ()))
        if grown > caps.disk_bytes:
            limit = f"its disk limit of {Size(caps.disk_bytes)}"
            return f"what it has written in {PLACES[tree]} since its launch is over {limit}"
    return ""
