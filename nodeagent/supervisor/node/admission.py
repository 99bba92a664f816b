"""Whether the node has room for one more sandbox."""

from nodeagent.model.errors import NodeFullError
from nodeagent.model.status import Capacity, Caps
from nodeagent.model.units import Size, rounded_size
from nodeagent.supervisor.sandbox.builder import require_descriptors
from nodeagent.supervisor.settings import LiveSettings


class Admission:
    """Admission counts live sandboxes and their memory caps against the node's ceilings."""

    def __init__(self, settings: LiveSettings) -> None:
        self._settings = settings
        self._sandboxes = 0
        self._memory = 0

    @property
    def _max_sandboxes(self) -> int:
        return int(self._settings.config.ceilings.sandboxes)

    @property
    def _max_memory(self) -> int:
        return int(self._settings.host.memory_bytes * self._settings.config.overcommit)

    def admit(self, caps: Caps) -> None:
        require_descriptors()
        if self._sandboxes >= self._max_sandboxes:
            raise NodeFullError(
                f"the node is full: it has its ceiling of {self._max_sandboxes} sandboxes"
            )
        if self._memory + caps.memory_bytes > self._max_memory:
            left = rounded_size(max(self._max_memory - self._memory, 0))
            raise NodeFullError(
                f"the node is full: {left} of memory is "
                f"left to admit, not {Size(caps.memory_bytes)}; ask for less, or raise overcommit"
            )
        self._sandboxes += 1
        self._memory += caps.memory_bytes

    def has_room_for(self, more: list[Caps]) -> bool:
        memory = self._memory + sum(caps.memory_bytes for caps in more)
        return self._sandboxes + len(more) <= self._max_sandboxes and memory <= self._max_memory

    def release(self, caps: Caps) -> None:
        self._sandboxes -= 1
        self._memory -= caps.memory_bytes

    def capacity(self, ready: int) -> Capacity:
        return Capacity(self._sandboxes, self._max_sandboxes, self._memory, self._max_memory, ready)
