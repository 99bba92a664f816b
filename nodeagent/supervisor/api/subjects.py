"""What a call is about: which agent it needs its permission for, and what a refusal names.

An RPC declares one of these functions as its `subject`. They see a request before it is validated.
"""

import enum
from collections.abc import Sequence
from typing import Protocol

import msgspec


class Scope(enum.Enum):
    """A scope says for which agent the caller must hold the permission."""

    AGENT = enum.auto()
    """For the subject's agent. If it names none, for the whole node."""
    SANDBOX = enum.auto()
    """For the agent of the subject's sandbox."""
    VISIBLE = enum.auto()
    """For the subject's agent, or else for any: the call returns only what the caller may see."""
    NODE = enum.auto()
    """For the whole node."""
    TEAM = enum.auto()
    """For all of the subject's team. If it names none, for the node or else the caller's team."""


class Subject(msgspec.Struct, frozen=True):
    """A subject is what one request acts on. A refusal's audit row has the names that are set."""

    scope: Scope
    agent: str = ""
    session: str = ""
    sandbox: str = ""
    command: Sequence[str] = ()
    team: str = ""


class _NamesId(Protocol):
    """This is any request that names a sandbox or a turn."""

    id: str


class _NamesAgent(Protocol):
    """This is any request that names an agent."""

    agent: str


class _NamesTeam(Protocol):
    """This is any request that may name a team."""

    team: str


class _NamesSession(_NamesAgent, Protocol):
    """This is any request that names an agent's session."""

    session: str


class _HasCommand(Protocol):
    """This is any request that carries a command."""

    @property
    def command(self) -> Sequence[str]: ...


class _NamesTurn(_NamesSession, _NamesId, Protocol):
    """This is any request with an agent, a session and an id, such as a turn's."""


class _NewSandbox(_NamesSession, _HasCommand, Protocol):
    """This is any request for a command in a new sandbox."""


class _Exec(_NamesId, _HasCommand, Protocol):
    """This is any request for a command in a live sandbox."""


def node(_: object) -> Subject:
    return Subject(Scope.NODE)


def team(request: _NamesTeam) -> Subject:
    return Subject(Scope.TEAM, team=request.team)


def agent(request: _NamesAgent) -> Subject:
    return Subject(Scope.AGENT, request.agent)


def session(request: _NamesSession) -> Subject:
    return Subject(Scope.AGENT, request.agent, request.session)


def turn(request: _NamesTurn) -> Subject:
    """A row has no field for a turn, so a refusal gives the turn's id as its `sandbox`."""
    return Subject(Scope.AGENT, request.agent, request.session, sandbox=request.id)


def new_sandbox(request: _NewSandbox) -> Subject:
    return Subject(Scope.AGENT, request.agent, request.session, command=request.command)


def sandbox(request: _NamesId) -> Subject:
    return Subject(Scope.SANDBOX, sandbox=request.id)


def place(request: _NamesTurn) -> Subject:
    """This is for a request that names either a sandbox, or an agent and perhaps its session."""
    return sandbox(request) if request.id else session(request)


def command_in_sandbox(request: _Exec) -> Subject:
    return Subject(Scope.SANDBOX, sandbox=request.id, command=request.command)


def visible(_: object) -> Subject:
    """This is for a call that filters its answer by what the caller may see."""
    return Subject(Scope.VISIBLE)


def visible_of_agent(request: _NamesAgent) -> Subject:
    """This is `visible`, for a request that may narrow the answer to one agent."""
    return Subject(Scope.VISIBLE, request.agent)


def visible_of_sandbox(request: _NamesId) -> Subject:
    """This is `visible`, for a request that may narrow the answer to one sandbox."""
    return sandbox(request) if request.id else visible(request)
