"""What one turn may produce. docs/limits.md lists all of its bounds."""

from nodeagent.model.errors import NodeagentError
from nodeagent.model.units import MI, Size

MAX_ROWS = Size(32 * MI)
MAX_ITEMS = 20_000
MAX_RAW = Size(256 * MI)
"""Of each stream."""


class TooLargeError(NodeagentError):
    """A turn has produced more than its record may hold."""

    reason = "RECORD_FULL"
