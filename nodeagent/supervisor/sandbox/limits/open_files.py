"""Keeps a node within its limit on open files, which each of its processes has for itself.

A live sandbox takes these, unless it is ending or has only just started:

    the supervisor   3: init's requests, init's events and a pidfd
                     2 more for each running command's output, and 1 while its input is open
                     1 more for a session's lease
    the store        4: three listeners and the temporary filesystem; with an image, a few more
    the launcher     1 for a session, which is a pidfd
    its proxy        4 once it has used the network: the listeners and an epoll
                     2 more for each connection

The supervisor counts what it has open, so whatever else a sandbox holds there is counted too.
"""

from nodeagent.linux import descriptors
from nodeagent.model.errors import NodeFullError

_FOR_ENDING = 128
"""Kept free so that what already runs can go on, and end."""
_FOR_CALLS_SHARE, _MOST_FOR_CALLS = 32, 512
"""Launches also leave one part in so many, so that a full node still runs commands and copies."""
_SPARE = 256
_IN_PROXY, _PROXY_SHARE = 4, 0.75
"""Sandboxes may take this much of a proxy's limit, and the rest is for their connections."""


def require_room_for_call() -> None:
    if not descriptors.are_free(_FOR_ENDING):
        raise NodeFullError(_near_the_limit())


def require_room_for_launch() -> None:
    if not descriptors.are_free(_left_by_launches()):
        raise NodeFullError(_near_the_limit())


def are_spare(times: int) -> bool:
    """Says whether there are enough for sandboxes that no one is using."""
    return descriptors.are_free(max(times * _SPARE, _left_by_launches()))


def why_no_more_than(sandboxes: int) -> str:
    """Any of them may use the network, and all through one proxy."""
    if (sandboxes + 1) * _IN_PROXY > _PROXY_SHARE * descriptors.limit():
        return _near_the_limit()
    return ""


def _left_by_launches() -> int:
    return _FOR_ENDING + min(descriptors.limit() // _FOR_CALLS_SHARE, _MOST_FOR_CALLS)


def _near_the_limit() -> str:
    return f"the node is near its limit of {descriptors.limit()} open files; raise `ulimit -n`"
