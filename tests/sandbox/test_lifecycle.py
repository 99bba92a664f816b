"""The races in a sandbox's life, by trying every order of events.

`explore` walks every state that can be reached, taking in each every step that the lifecycle
accepts. Beside the lifecycle it keeps a `Seen`, its own plain record of what has happened so far.
A test then states a rule, and checks it for every state or every step.
"""

import math
from typing import NamedTuple

import pytest

from nodeagent.model.status import Outcome, State
from nodeagent.supervisor.sandbox import outcomes
from nodeagent.supervisor.sandbox.lifecycle import (
    Event,
    Freezer,
    Lifecycle,
    Phase,
    Request,
    Stop,
    TransitionError,
)


class Order(NamedTuple):
    reason: Outcome
    actor: str
    now: float
    grace: float


HALT = Order(outcomes.halted("a drill"), "operator", 100, 0)
TIGHTENING = Order(outcomes.stopped("stopped by a change of policy"), "", 100, 0)
PATIENT = Order(outcomes.stopped("stopped on request"), "caller", 100, 60)
TIMEOUT = Order(outcomes.timed_out(1), "", 110, 5)
ORDERS = (HALT, TIGHTENING, PATIENT, TIMEOUT)
FOR_LEASE = Order(outcomes.LEASE_LOST, "", 0, 0)

STARTING = (Phase.BUILDING, Phase.PREPARING, Phase.SPAWNING)
OVER = (Phase.KILLING, Phase.ENDED)


class Seen(NamedTuple):
    """Orders and exits count only if they came before the sandbox was being killed."""

    first_order: Order | None = None
    earliest_deadline: float = math.inf
    time_is_up: bool = False
    exited_first: bool = False
    spawned: bool = False
    lease_lost: bool = False
    unapplied_policy: bool = False
    halted: bool = False


class Step(NamedTuple):
    before: Lifecycle
    seen: Seen
    """Up to, and not including, this step."""
    what: Event | Order
    after: Lifecycle


def take(state, what):
    return state.after_stop(*what) if isinstance(what, Order) else state.after(what)


def run(*happenings):
    state = Lifecycle()
    for what in happenings:
        state = take(state, what)
    return state


def note(seen, state, what):
    if what is Event.LEASE_LOST and state.phase is not Phase.ENDED:
        seen, what = seen._replace(lease_lost=True), FOR_LEASE
    if what in (Event.POLICY_CHANGED, Event.POLICY_TAKEN_UP):
        return seen._replace(unapplied_policy=what is Event.POLICY_CHANGED)
    if state.phase in OVER:
        return seen
    if isinstance(what, Order):
        return seen._replace(
            first_order=seen.first_order or what,
            earliest_deadline=min(seen.earliest_deadline, what.now + what.grace),
            time_is_up=seen.time_is_up or not what.grace,
            halted=seen.halted or what == HALT,
        )
    return seen._replace(
        time_is_up=seen.time_is_up or what is Event.DEADLINE_PASSED,
        exited_first=what is Event.EXITED and not seen.first_order,
        spawned=seen.spawned or what is Event.SPAWNED,
    )


def explore():
    reached, steps = {(Lifecycle(), Seen())}, []
    unexplored = [*reached]
    while unexplored:
        state, seen = unexplored.pop()
        for what in (*Event, *ORDERS):
            try:
                following = take(state, what), note(seen, state, what)
            except TransitionError:
                continue
            steps.append(Step(state, seen, what, following[0]))
            if following not in reached:
                reached.add(following)
                unexplored.append(following)
    return reached, steps


@pytest.fixture(scope="module")
def explored():
    return explore()


@pytest.fixture
def states(explored):
    """Gives the states that meet a condition. There must be some, or a rule would prove nothing."""

    def where(condition=lambda state, seen: True):
        found = [each for each in explored[0] if condition(*each)]
        assert found
        return found

    return where


@pytest.fixture
def steps(explored):
    def where(condition=lambda step: True):
        found = [*filter(condition, explored[1])]
        assert found
        return found

    return where


def test_every_phase_state_and_event_is_reached(states, steps):
    everything = [state for state, _ in states()]
    assert {state.phase for state in everything} == {*Phase}
    assert {state.freezer for state in everything} == {*Freezer}
    assert {state.stop for state in everything} == {*Stop}
    assert {state.shown for state in everything} == {
        *(State.STARTING, State.RUNNING, State.PAUSED, State.STOPPING, State.ENDED)
    }
    assert {step.what for step in steps()} == {*Event, *ORDERS}


def test_no_phase_comes_twice_and_an_ended_sandbox_stays_ended(steps):
    order = [*STARTING, Phase.RUNNING, Phase.TERMINATING, *OVER]
    for step in steps():
        assert order.index(step.after.phase) >= order.index(step.before.phase), step


def test_no_sandbox_ends_without_having_been_killed(steps):
    for step in steps(lambda s: s.after.phase is Phase.ENDED is not s.before.phase):
        assert (step.before.phase, step.what) == (Phase.KILLING, Event.CLEANED_UP)


def test_callers_see_only_these_changes_of_state(steps):
    assert {
        (s.before.shown, s.after.shown) for s in steps() if s.before.shown != s.after.shown
    } == {
        (State.STARTING, State.RUNNING),
        (State.STARTING, State.STOPPING),
        (State.STARTING, State.ENDED),
        (State.RUNNING, State.PAUSED),
        (State.RUNNING, State.STOPPING),
        (State.RUNNING, State.ENDED),
        (State.PAUSED, State.RUNNING),
        (State.PAUSED, State.STOPPING),
        (State.PAUSED, State.ENDED),
        (State.STOPPING, State.ENDED),
    }


def test_what_comes_from_outside_is_accepted_at_any_moment(states):
    for state, seen in states():
        happenings = [*ORDERS, Event.LEASE_LOST, Event.POLICY_CHANGED]
        happenings += [Event.EXITED] if seen.spawned else []
        happenings += [] if state.awaited_deadline is None else [Event.DEADLINE_PASSED]
        happenings += (
            [] if state.is_freezer_settled else [Event.FREEZER_SETTLED, Event.FREEZER_FAILED]
        )
        happenings += [] if state.phase is Phase.ENDED else [Event.FAILED]
        for what in happenings:
            assert isinstance(take(state, what), Lifecycle)


def test_a_sandbox_whose_time_is_up_ends_with_no_help_from_its_workload(states):
    own_work = {
        Phase.BUILDING: Event.BUILT,
        Phase.SPAWNING: Event.SPAWNED,
        Phase.KILLING: Event.CLEANED_UP,
    }
    for first, _ in states(lambda _, seen: seen.time_is_up):
        state = first
        for _ in range(2):
            if state.phase is not Phase.ENDED:
                state = state.after(own_work[state.phase])
        assert state.phase is Phase.ENDED, first


def test_the_first_order_gives_the_reason_and_the_actor(states):
    for state, seen in states(lambda _, seen: seen.first_order):
        assert (state.reason, state.stopped_by) == seen.first_order[:2]


def test_an_order_changes_nothing_once_the_sandbox_is_being_killed(steps):
    for step in steps(lambda step: step.what in ORDERS and step.before.phase in OVER):
        assert step.after == step.before


def test_the_earliest_deadline_is_awaited_until_it_passes(states):
    for state, seen in states():
        is_in_grace = seen.first_order and not seen.time_is_up and state.phase not in OVER
        assert state.awaited_deadline == (seen.earliest_deadline if is_in_grace else None)


def test_a_late_sigterm_gets_the_shortest_grace_whole_unless_the_time_is_up(states):
    for state, _ in states():
        late = state.after_sigterm(1000)
        if state.awaited_deadline is None:
            assert late == state
        else:
            assert late.awaited_deadline - 1000 in (PATIENT.grace, TIMEOUT.grace)
    assert run(*RUNNING, PATIENT, TIMEOUT).after_sigterm(1000).deadline == 1000 + TIMEOUT.grace


def test_a_grace_period_is_cut_short_only_by_a_deadline_a_failure_or_the_last_exit(steps):
    ending = steps(lambda s: (s.before.phase, s.after.phase) == (Phase.TERMINATING, Phase.KILLING))
    assert {step.what for step in ending} == {
        *(HALT, TIGHTENING, Event.DEADLINE_PASSED, Event.LEASE_LOST),
        *(Event.FAILED, Event.ALL_EXITED),
    }


def test_an_order_with_grace_that_comes_during_the_start_lets_the_command_have_it(steps):
    for step in steps(lambda s: s.what is Event.SPAWNED and s.seen.first_order):
        assert step.after.phase is (Phase.KILLING if step.seen.time_is_up else Phase.TERMINATING)


def test_no_command_starts_out_of_time_without_its_lease_or_under_an_old_policy(steps):
    for step in steps(lambda s: s.after.phase is Phase.SPAWNING is not s.before.phase):
        assert not any([step.seen.time_is_up, step.seen.lease_lost, step.seen.unapplied_policy])


def test_a_policy_change_only_delays_the_start(states):
    for state, _ in states(lambda state, _: state.phase is Phase.PREPARING):
        assert state.after(Event.POLICY_TAKEN_UP).after(Event.PREPARED).phase is Phase.SPAWNING


def test_a_halt_refuses_the_launch_if_it_was_the_first_order_and_nothing_has_run(states):
    for state, seen in states(lambda state, _: state.halt_before_start):
        assert (seen.first_order, seen.spawned, state.phase) == (HALT, False, Phase.KILLING)
    for happenings in ([HALT, Event.BUILT], [Event.BUILT, HALT], [HALT, PATIENT, Event.BUILT]):
        assert run(*happenings).halt_before_start == HALT.reason


def test_an_exit_and_a_stop_are_told_apart_by_which_came_first(states):
    for state, _ in states(lambda _, seen: seen.exited_first):
        assert (state.was_stopped, state.stopped_by) == (False, "")
        assert state.shown is not State.STOPPING
    for state, _ in states(lambda _, seen: seen.spawned and seen.first_order):
        assert state.was_stopped
        assert state.shown in (State.STOPPING, State.ENDED)


def test_a_command_is_given_a_reason_exactly_when_its_sandbox_is_ending(states):
    for state, seen in states():
        assert bool(state.reason) == bool(seen.first_order or state.phase in OVER)


def test_a_freeze_begins_only_in_a_running_sandbox_that_no_one_has_stopped(steps):
    for step in steps(lambda step: step.what is Event.FREEZE_BEGUN):
        assert (step.before.shown, step.before.freezer) == (State.RUNNING, Freezer.THAWED)
        assert step.before.phase is Phase.RUNNING
        assert not step.seen.first_order


def test_a_freeze_that_a_stop_overtakes_never_shows_and_can_be_undone(states):
    for state, _ in states(
        lambda state, seen: state.freezer is Freezer.FREEZING and seen.first_order
    ):
        frozen = state.after(Event.FREEZER_SETTLED)
        assert frozen.shown is state.shown is not State.PAUSED
        assert frozen.after(Event.THAW_BEGUN).after(Event.FREEZER_SETTLED).freezer is Freezer.THAWED


def test_a_pause_or_an_unpause_shows_only_once_it_has_worked(steps):
    changes = {(State.RUNNING, State.PAUSED), (State.PAUSED, State.RUNNING)}
    for step in steps(lambda step: (step.before.shown, step.after.shown) in changes):
        # A hold whose thaw has failed leaves the sandbox paused.
        assert step.what is (Event.HOLD_ENDED if step.before.is_held else Event.FREEZER_SETTLED)
    for step in steps(lambda step: step.what is Event.FREEZER_FAILED):
        was_freezing = step.before.freezer is Freezer.FREEZING
        assert step.after.freezer is (Freezer.THAWED if was_freezing else Freezer.FROZEN)


def test_a_hold_shows_nothing_and_keeps_every_request_waiting(steps, states):
    for step in steps(lambda step: step.after.is_held and step.after.phase is Phase.RUNNING):
        assert step.after.shown is step.before.shown
    for state, _ in states(lambda state, _: state.is_held):
        assert state.is_ready_for_requests == (state.phase is not Phase.RUNNING)


def test_a_sandbox_that_has_lost_its_lease_gets_no_grace_and_serves_nothing(states):
    for state, seen in states():
        assert state.has_lost_lease == seen.lease_lost
    for state, _ in states(lambda _, seen: seen.lease_lost):
        assert state.phase in (Phase.BUILDING, Phase.SPAWNING, *OVER)
        assert all(state.refusal(request) for request in Request)


def test_only_a_halt_or_a_lost_lease_leaves_an_upload_no_moment_to_clean_up(states):
    for state, seen in states():
        assert state.must_die_at_once == (seen.lease_lost or seen.halted)


def test_each_request_is_served_in_these_states_alone(states):
    for state, seen in states():
        is_alive = seen.spawned and state.phase not in OVER
        assert state.is_alive == is_alive
        is_wanted = is_alive and not seen.first_order
        assert {request: state.refusal(request) is None for request in Request} == {
            Request.SIGNAL: is_alive,
            Request.CONTROL: is_wanted,
            Request.ENTER: is_wanted and state.freezer is Freezer.THAWED,
        }


RUNNING = (Event.BUILT, Event.PREPARED, Event.SPAWNED)


@pytest.mark.parametrize(
    ("happenings", "words"),
    [
        ((), "is starting"),
        ((*RUNNING, Event.FREEZE_BEGUN), "is paused; unpause it first"),
        ((*RUNNING, PATIENT), "is stopping"),
        ((*RUNNING, Event.LEASE_LOST), f"is stopping: {outcomes.LEASE_LOST.message}"),
        ((*RUNNING, Event.EXITED, Event.CLEANED_UP), "has ended"),
    ],
)
def test_a_refusal_says_why(happenings, words):
    assert run(*happenings).refusal(Request.ENTER) == words


@pytest.mark.parametrize(
    "happenings",
    [
        (Event.SPAWNED,),
        (Event.DEADLINE_PASSED,),
        (*RUNNING, Event.CLEANED_UP),
        (*RUNNING, Event.THAW_BEGUN),
        (*RUNNING, Event.FREEZE_BEGUN, Event.FREEZE_BEGUN),
        (*RUNNING, PATIENT, Event.FREEZE_BEGUN),
    ],
)
def test_an_event_that_cannot_happen_is_an_error(happenings):
    *possible, impossible = happenings
    state = run(*possible)
    with pytest.raises(TransitionError, match=impossible.name):
        state.after(impossible)
