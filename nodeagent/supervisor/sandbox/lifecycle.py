"""Every state of a sandbox, and every transition between them. This file does no I/O.

Theory of operation
-------------------

A `Lifecycle` is an immutable value. Whatever happens to a sandbox is reported to it, with `after`
or `after_stop`, and gives the next value. The code that does the I/O decides nothing: it does the
work that the current phase calls for, and reports the result. So a race is only an order of
events, and tests/sandbox/test_lifecycle.py tries every order.

The value is made of three small machines that run side by side.

The *phase* says which work is under way:

    BUILDING -> PREPARING -> SPAWNING -> RUNNING -> TERMINATING -> KILLING -> ENDED

The *freezer* follows the sandbox's cgroup. Freezing takes time and can fail, so it has states for
a change that is under way, and only one change is under way at a time:

    THAWED -> FREEZING -> FROZEN -> THAWING -> THAWED

The *stop* says whether the sandbox has been ordered to stop, and whether its time is up. Of
several orders, the first gives the reason and the one with the earliest deadline gives that:

    NONE -> IN_GRACE -> OVERDUE

The grace period is the workload's, so it starts anew when SIGTERM goes out, by `after_sigterm`.

There are two kinds of transition. An event moves the phase or the freezer, by `_PHASE_AFTER` and
`_FREEZER_AFTER`; an event that they do not list is a bug, and raises. A stop order is never
refused, but it moves the phase only once the work under way can be given up, by `_STOPPED_INTO`.
For example, a sandbox that is stopped while it is being built is built to the end, and then goes
from PREPARING straight to KILLING without having run anything. Only the unpacking of its image,
which can take minutes, is given up, and that fails the launch.

Three more facts hold a sandbox back:

- If its policy or the config changes, it is *outdated* until the change has been applied, and an
  outdated sandbox does not leave PREPARING to start its command.
- If the lease of its session is lost, another node may already be using the session's files. It is
  then stopped with no grace, it is not thawed until it has been sent SIGKILL, and the lost lease
  is its outcome, however its command ended.
- While its files are being saved it is *held*. It is frozen then, but callers do not see it as
  paused: their requests wait until the hold is over.

Callers see less than this. `shown` is the `State` of the API, and `refusal` says why a request
cannot be served now.
"""

import enum
import math
from typing import NamedTuple

from nodeagent.model.status import Outcome, Reason, State
from nodeagent.supervisor.sandbox import outcomes


class Phase(enum.Enum):
    """A phase names the work that is under way."""

    BUILDING = enum.auto()
    """The backend is making the namespaces and mounts."""
    PREPARING = enum.auto()
    """The launch is being audited, and the proxy and the caps brought up to date."""
    SPAWNING = enum.auto()
    """The sandbox's own command, if it has one, is being started."""
    RUNNING = enum.auto()
    TERMINATING = enum.auto()
    """Every process is sent SIGTERM, and has until the deadline to exit."""
    KILLING = enum.auto()
    """Whatever is left is killed, and the outcome is worked out and audited."""
    ENDED = enum.auto()


class Freezer(enum.Enum):
    """These are the states of the sandbox's cgroup freezer."""

    THAWED = enum.auto()
    FREEZING = enum.auto()
    FROZEN = enum.auto()
    THAWING = enum.auto()


class Stop(enum.Enum):
    """These are the states of an order to stop."""

    NONE = enum.auto()
    IN_GRACE = enum.auto()
    OVERDUE = enum.auto()


class Event(enum.Enum):
    """An event is something that has happened to a sandbox, other than an order to stop."""

    BUILT = enum.auto()
    PREPARED = enum.auto()
    SPAWNED = enum.auto()
    EXITED = enum.auto()
    """Its own command has exited, or its PID 1 has."""
    ALL_EXITED = enum.auto()
    """Every process that was sent SIGTERM has exited."""
    FAILED = enum.auto()
    """The work of the phase could not be done."""
    CLEANED_UP = enum.auto()

    FREEZE_BEGUN = enum.auto()
    THAW_BEGUN = enum.auto()
    FREEZER_SETTLED = enum.auto()
    FREEZER_FAILED = enum.auto()

    HOLD_BEGUN = enum.auto()
    HOLD_ENDED = enum.auto()

    DEADLINE_PASSED = enum.auto()
    LEASE_LOST = enum.auto()
    POLICY_CHANGED = enum.auto()
    POLICY_TAKEN_UP = enum.auto()
    """The latest policy and config have been picked up, to be applied at once."""


class Request(enum.Enum):
    """A request is a kind of thing that a caller may ask of a sandbox."""

    ENTER = enum.auto()
    """Run a command in it, copy a file, or connect to a port."""
    CONTROL = enum.auto()
    """Pause it, unpause it, save its files, or change its egress rules or its deadline."""
    SIGNAL = enum.auto()


_PHASE_AFTER: dict[Phase, dict[Event, Phase]] = {
    Phase.BUILDING: {Event.BUILT: Phase.PREPARING, Event.FAILED: Phase.KILLING},
    Phase.PREPARING: {Event.PREPARED: Phase.SPAWNING, Event.FAILED: Phase.KILLING},
    Phase.SPAWNING: {Event.SPAWNED: Phase.RUNNING, Event.FAILED: Phase.KILLING},
    Phase.RUNNING: {Event.EXITED: Phase.KILLING, Event.FAILED: Phase.KILLING},
    Phase.TERMINATING: {
        Event.EXITED: Phase.TERMINATING,  # The other processes keep their grace period.
        Event.ALL_EXITED: Phase.KILLING,
        Event.FAILED: Phase.KILLING,
    },
    Phase.KILLING: {
        Event.EXITED: Phase.KILLING,
        Event.ALL_EXITED: Phase.KILLING,
        Event.FAILED: Phase.KILLING,
        Event.CLEANED_UP: Phase.ENDED,
    },
    Phase.ENDED: {Event.EXITED: Phase.ENDED},  # PID 1 may be reaped after the reply has gone.
}

_STOPPED_INTO: dict[tuple[Phase, Stop], Phase] = {
    (Phase.PREPARING, Stop.OVERDUE): Phase.KILLING,
    (Phase.RUNNING, Stop.IN_GRACE): Phase.TERMINATING,
    (Phase.RUNNING, Stop.OVERDUE): Phase.TERMINATING,
    (Phase.TERMINATING, Stop.OVERDUE): Phase.KILLING,
}

_FREEZER_AFTER: dict[Freezer, dict[Event, Freezer]] = {
    Freezer.THAWED: {Event.FREEZE_BEGUN: Freezer.FREEZING},
    Freezer.FREEZING: {Event.FREEZER_SETTLED: Freezer.FROZEN, Event.FREEZER_FAILED: Freezer.THAWED},
    Freezer.FROZEN: {Event.THAW_BEGUN: Freezer.THAWING},
    Freezer.THAWING: {Event.FREEZER_SETTLED: Freezer.THAWED, Event.FREEZER_FAILED: Freezer.FROZEN},
}

# KILLING is not listed, so a sandbox goes on showing the state that it had until it has ended.
_SHOWN_AS: dict[Phase, State] = {
    Phase.RUNNING: State.RUNNING,
    Phase.TERMINATING: State.STOPPING,
    Phase.ENDED: State.ENDED,
}

_SERVED_IN: dict[Request, tuple[Phase, ...]] = {
    Request.ENTER: (Phase.RUNNING,),
    Request.CONTROL: (Phase.RUNNING,),
    Request.SIGNAL: (Phase.RUNNING, Phase.TERMINATING),
}

_BEFORE_RUNNING = (Phase.BUILDING, Phase.PREPARING, Phase.SPAWNING)
_PAST_STOPPING = (Phase.KILLING, Phase.ENDED)
_ENDED_BY_ITSELF = outcomes.stopped("the sandbox ended")


class TransitionError(Exception):
    """An event was reported in a state in which it cannot happen, which is a bug."""


class Lifecycle(NamedTuple):
    """A lifecycle is the whole state of one sandbox at one moment."""

    phase: Phase = Phase.BUILDING
    freezer: Freezer = Freezer.THAWED
    stop: Stop = Stop.NONE
    shown: State = State.STARTING
    reason: Outcome | None = None
    """Why it is ending. A command that is cut short by the end is given this outcome."""
    stopped_by: str = ""
    deadline: float = math.inf
    grace: float = math.inf
    """The shortest that any order has given."""
    was_stopped: bool = False
    """Whether an order is what ended it, rather than an exit or a failure that came first."""
    is_outdated: bool = False
    has_lost_lease: bool = False
    is_halted: bool = False
    is_held: bool = False

    def after(self, event: Event) -> "Lifecycle":
        """Returns the state that follows the event, or raises TransitionError."""
        match event:
            case Event.POLICY_CHANGED | Event.POLICY_TAKEN_UP:
                return self._replace(is_outdated=event is Event.POLICY_CHANGED)
            case Event.HOLD_BEGUN if self.phase is Phase.RUNNING and self.is_ready_to_freeze:
                return self._replace(is_held=True)
            case Event.HOLD_ENDED if self.is_held:
                return self._replace(is_held=False)._settled()
            case Event.LEASE_LOST if self.phase is Phase.ENDED:
                return self
            case Event.LEASE_LOST:
                return self._replace(has_lost_lease=True).after_stop(outcomes.LEASE_LOST, "", 0, 0)
            case Event.DEADLINE_PASSED if self.stop is not Stop.NONE:
                return self._replace(stop=Stop.OVERDUE)._settled()
            case Event.PREPARED if self.phase is Phase.PREPARING and self.is_outdated:
                return self
            case Event.FREEZE_BEGUN if self.phase is not Phase.RUNNING:
                pass
            case Event.THAW_BEGUN if self._is_held_in_a_pause:
                pass
            case _ if freezer := _FREEZER_AFTER[self.freezer].get(event):
                return self._replace(freezer=freezer)._settled()
            case _ if phase := _PHASE_AFTER[self.phase].get(event):
                return self._replace(phase=phase)._settled()
        raise TransitionError(f"{event.name} while {self.phase.name} and {self.freezer.name}")

    def after_stop(self, reason: Outcome, actor: str, now: float, grace: float) -> "Lifecycle":
        """Returns the state that follows an order to stop within `grace` seconds from `now`."""
        if self.phase in _PAST_STOPPING:
            return self
        first = self if self.reason else self._replace(reason=reason, stopped_by=actor)
        stop = Stop.IN_GRACE if grace and self.stop is not Stop.OVERDUE else Stop.OVERDUE
        return first._replace(
            stop=stop,
            deadline=min(self.deadline, now + grace),
            grace=min(self.grace, grace),
            is_halted=self.is_halted or reason.reason is Reason.HALTED,
        )._settled()

    def after_sigterm(self, now: float) -> "Lifecycle":
        """Returns the state in which the grace period counts from `now`, unless it is over."""
        return self if self.awaited_deadline is None else self._replace(deadline=now + self.grace)

    def refusal(self, request: Request) -> str | None:
        """Says why the request cannot be served, in words that follow "the sandbox"."""
        if self.phase in _SERVED_IN[request]:
            is_held_up = request is Request.ENTER and self.freezer is not Freezer.THAWED
            return "is paused; unpause it first" if is_held_up else None
        if self.phase in _BEFORE_RUNNING:
            return "is starting"
        if request is Request.SIGNAL:
            return "has ended, so it has no running command"
        if self.phase is Phase.ENDED:
            return "has ended"
        if self.has_lost_lease:
            return f"is stopping: {outcomes.LEASE_LOST.message}"
        return "is stopping"

    @property
    def is_past_start(self) -> bool:
        """Whether its launch is over: it has run, or it has ended without running."""
        return self.shown is not State.STARTING

    @property
    def is_ready_for_requests(self) -> bool:
        """Whether a request can be served or refused now, and need not wait."""
        return self.is_past_start and not (self.is_held and self.phase is Phase.RUNNING)

    @property
    def is_ready_to_freeze(self) -> bool:
        """Is the same for a request that freezes or thaws it, which must follow any other."""
        is_moving = self.phase is Phase.RUNNING and not self.is_freezer_settled
        return self.is_ready_for_requests and not is_moving

    @property
    def is_alive(self) -> bool:
        """Whether its workload may be running, so that its limits and its policy must be kept."""
        return self.phase in (Phase.RUNNING, Phase.TERMINATING)

    @property
    def is_freezer_settled(self) -> bool:
        return self.freezer in (Freezer.THAWED, Freezer.FROZEN)

    @property
    def must_die_at_once(self) -> bool:
        """Whether its kill may not wait even a moment, as for an upload to clean up."""
        return self.has_lost_lease or self.is_halted or self.reason is outcomes.HIBERNATED

    @property
    def awaited_deadline(self) -> float | None:
        """The time at which DEADLINE_PASSED is due, if that would change anything."""
        is_awaited = self.stop is Stop.IN_GRACE and self.phase not in _PAST_STOPPING
        return self.deadline if is_awaited else None

    @property
    def halt_before_start(self) -> Outcome | None:
        """The halt that kept it from running, if one did. Its launch is then refused."""
        is_cancelled = self.was_stopped and not self.is_past_start
        is_halt = self.reason and self.reason.reason is Reason.HALTED
        return self.reason if is_cancelled and is_halt else None

    @property
    def _is_held_in_a_pause(self) -> bool:
        return self.is_held and self.phase is Phase.RUNNING and self.shown is State.PAUSED

    def _settled(self) -> "Lifecycle":
        """Takes the transitions that follow from the state alone."""
        is_hidden = self.is_held and self.phase is Phase.RUNNING
        shown = self.shown if is_hidden else _SHOWN_AS.get(self.phase, self.shown)
        state = self if shown is self.shown else self._replace(shown=shown)
        if phase := _STOPPED_INTO.get((self.phase, self.stop)):
            return state._replace(phase=phase, was_stopped=True)._settled()
        is_frozen = self.freezer in (Freezer.FROZEN, Freezer.THAWING)
        if self.phase is Phase.RUNNING and is_frozen and not is_hidden:
            return state._replace(shown=State.PAUSED)
        if self.phase is Phase.KILLING and not self.reason:
            return state._replace(reason=_ENDED_BY_ITSELF)
        return state
