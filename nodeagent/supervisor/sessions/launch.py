"""From a request for a turn to the workload that runs its harness. Pure."""

from collections.abc import Mapping
from pathlib import PurePosixPath

import msgspec
from msgspec.structs import replace

from nodeagent.model.decode import suggestion
from nodeagent.model.errors import InvalidInputError, quoted
from nodeagent.model.globs import WorkspaceGlob
from nodeagent.model.plan import WORKSPACE
from nodeagent.model.sessions import Json
from nodeagent.model.spec import Credential, EnvName, Harness, Prefix, Spec, Workload
from nodeagent.supervisor.sessions.harnesses.base import Adapter, key_variable

_USUAL_PLACES = ("bin", "node_modules/.bin")


class TurnRequest(msgspec.Struct, frozen=True):
    """This is a caller's request for one turn of a session."""

    agent: str
    session: str
    harness: str
    input: list[Json]
    """Its items, as inputs.py has checked them."""
    spec: Spec
    actor: str = ""
    fresh: bool = False
    request_id: str = ""
    wait_for_room: float = 0
    after: str = ""
    """The id of the turn that must be the session's latest."""
    metadata: Mapping[str, str] = msgspec.field(default_factory=dict)

    @property
    def field(self) -> str:
        return f"harnesses.{self.harness}"

    def chosen(self) -> Harness:
        harnesses: dict[str, Harness] = {str(key): h for key, h in self.spec.harnesses.items()}
        if self.harness not in harnesses:
            example = (
                f"add harnesses: {{{self.harness}: {{model: ..., base_url: ..., secret: ...}}}}"
            )
            fix = suggestion(self.harness, harnesses) if harnesses else example
            raise InvalidInputError(
                f"the spec has no {quoted(self.harness)}; {fix}", field="harness"
            )
        return harnesses[self.harness]


def workload_for(request: TurnRequest, adapter: Adapter) -> Workload:
    spec, login, secret = request.spec, adapter.login, adapter.harness.secret
    for key, problem in adapter.conflicts():
        raise InvalidInputError(problem, field=f"{request.field}.{key}")
    credentials, own = spec.credentials or (), adapter.env()
    given = {*spec.env, *(each.env for each in credentials)}
    if secret:
        credentials += (Credential(EnvName(login.env), secret, Prefix(login.prefix)),)
    elif login.header and given.isdisjoint((login.env, *login.others)):
        own[login.env] = "none"  # It will not start without one.
    for server_name, server in adapter.harness.mcp_servers.items():
        if server.secret:
            credentials += (Credential(EnvName(key_variable(server_name)), server.secret),)
    for name in (name for name, value in spec.env.items() if own.get(name, value) != value):
        raise InvalidInputError(
            "is set for the harness by nodeagent; remove it", field=f"env.{name}"
        )
    mounts = [mount.at or mount.path for mount in spec.mounts or ()]
    places = [f"{mount}/{place}" for place in (*adapter.places, *_USUAL_PLACES) for mount in mounts]
    env = {EnvName(name): value for name, value in own.items()} | spec.env
    spec = replace(spec, env=env, credentials=credentials or spec.credentials)
    if hidden := _hidden(adapter, spec):
        spec = replace(spec, hide=(*(spec.hide or ()), *hidden))
    names = request.agent, request.session, request.actor
    return Workload(adapter.command(), spec, *names, first_in_path=(*places,))


def _hidden(adapter: Adapter, spec: Spec) -> list[WorkspaceGlob]:
    """A harness looks for a project's settings where it starts, and in each directory above."""
    top = PurePosixPath(spec.workspace if spec.same_path and spec.workspace else WORKSPACE)
    start = PurePosixPath(spec.cwd or top)
    within = start.relative_to(top) if start.is_relative_to(top) else PurePosixPath()
    directories = [WorkspaceGlob.of(str(each)) for each in (within, *within.parents)]
    return [WorkspaceGlob.parse(f"{d}/{glob}") for d in directories for glob in adapter.hidden()]
