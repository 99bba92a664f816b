"""Decides how many of a tree's top layers to merge into its next one. Pure."""

from collections.abc import Sequence

MAX_LAYERS = 12
"""A tree gets up to so many layers above those that it must keep."""
_LEAST_MERGED = 4


def to_merge(sizes: Sequence[int]) -> int:
    """Takes the sizes of the layers that may be merged, the lowest first.

    A layer stays if it is larger than all above it together. So a large base is not stored again
    for the sake of small changes, and each byte is rewritten only a few times.
    """
    if len(sizes) < MAX_LAYERS:
        return 0
    top = sizes[-MAX_LAYERS:]
    kept = 0
    while kept < MAX_LAYERS - _LEAST_MERGED and top[kept] > sum(top[kept + 1 :]):
        kept += 1
    return MAX_LAYERS - kept
