"""Whether the node takes launches at all."""

from collections.abc import Callable

from nodeagent.model.errors import DrainingError, HaltedError
from nodeagent.model.status import Halt
from nodeagent.supervisor.sandbox import outcomes


class Availability:
    """This holds the reasons for which a node refuses every launch: a halt, a drain, a cordon."""

    def __init__(self) -> None:
        self._halt: Halt | None = None
        self._is_draining = False
        self._is_cordoned = False
        self.on_change: Callable[[], None] = lambda: None

    @property
    def halt(self) -> Halt | None:
        """The halt in force, as this node last saw it."""
        return self._halt

    @property
    def is_draining(self) -> bool:
        return self._is_draining

    @property
    def is_cordoned(self) -> bool:
        return self._is_cordoned

    @property
    def is_open(self) -> bool:
        return not (self._halt or self._is_draining or self._is_cordoned)

    def set_halt(self, halt: Halt | None) -> None:
        if halt != self._halt:
            self._halt = halt
            self.on_change()

    def set_cordoned(self, cordoned: bool) -> None:
        self._is_cordoned = cordoned
        self.on_change()

    def begin_drain(self) -> None:
        self._is_draining = True
        self.on_change()

    def require_open(self, stored: Halt | None = None) -> None:
        """`stored` is a halt just read from the volume, which this node may not have taken up."""
        if in_force := stored or self._halt:
            raise HaltedError(outcomes.halted(in_force.reason).message)
        if self._is_draining:
            raise DrainingError("the node is shutting down")
        if self._is_cordoned:
            raise DrainingError("the node is cordoned; use another, or run `nodeagent uncordon`")
