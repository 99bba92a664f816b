"""Implements UsageService. proto/nodeagent/v1/usage.proto has each call's contract."""

# The generated stubs know only streams that yield.
# mypy: disable-error-code="override"

import functools
import math

from nodeagent.model.decode import suggestion
from nodeagent.model.errors import InvalidInputError, NotFoundError, UnauthorizedError, quoted
from nodeagent.model.wire import given_fields, to_message
from nodeagent.supervisor.api import callers, subjects
from nodeagent.supervisor.api import requests as read
from nodeagent.supervisor.api.callers import Context
from nodeagent.supervisor.api.permissions import OBSERVE_READ_OR_LAUNCH
from nodeagent.supervisor.api.rpc import Service, rpc
from nodeagent.supervisor.node.usage import IsWanted, UsageRecorder
from nodeagent.supervisor.volume.usage import Owner
from nodeagent.supervisor.volume_steps import results_of, step
from nodeagent.v1 import usage_pb2 as pb
from nodeagent.v1.usage_pb2_grpc import UsageServiceServicer

_NEEDS = OBSERVE_READ_OR_LAUNCH


class UsageService(UsageServiceServicer, Service):
    """This service reports what teams and agents have used."""

    descriptor = pb.DESCRIPTOR.services_by_name["UsageService"]

    def __init__(self, recorder: UsageRecorder) -> None:
        self._recorder = recorder

    @rpc(pb.ReadUsageRequest, needs=_NEEDS, subject=subjects.visible_of_agent)
    async def ReadUsage(self, request: pb.ReadUsageRequest, context: Context) -> None:
        is_wanted, files, given = _filter(request), self._recorder.files, given_fields(request)
        since = given["since"].timestamp() if "since" in given else -math.inf
        until = given["until"].timestamp() if "until" in given else math.inf
        if until < since:
            raise InvalidInputError("lies before the period's start", field="until")
        caller = callers.current.get()
        teams = [*map(str, caller.config().teams)]
        if request.team and request.team not in (*teams, *await step(files.teams)):
            hint = suggestion(request.team, teams) if teams else "the config has no `teams`"
            raise NotFoundError(f"there is no team {quoted(request.team)}; {hint}")
        await self._recorder.flush(is_wanted)
        volume = await step(files.volume_id)
        async for usage in results_of(files.read(is_wanted, since, until)):
            await context.write(
                await step(to_message, pb.ReadUsageResponse, usage=usage, volume=volume)
            )

    @rpc(pb.FlushUsageRequest, needs=_NEEDS, subject=subjects.visible_of_agent)
    async def FlushUsage(
        self, request: pb.FlushUsageRequest, context: Context
    ) -> pb.FlushUsageResponse:
        await self._recorder.flush(_filter(request))
        return pb.FlushUsageResponse()


def _filter(request: pb.ReadUsageRequest | pb.FlushUsageRequest) -> IsWanted:
    """Any thread may call the result. An agent that changes teams leaves its past use behind."""
    caller = callers.current.get()
    agent = read.name(request.agent, "agent", required=False)
    team = read.name(request.team, "team", required=False)
    if team and not caller.sees(team):
        lack = f"{caller.name} lacks the {_NEEDS[0]} permission"
        raise UnauthorizedError(f"{lack} for the team {quoted(team)}")

    @functools.lru_cache(1024)
    def is_wanted(owner: Owner) -> bool:
        if agent not in ("", owner.agent) or team not in ("", owner.team):
            return False
        return caller.may_for_team(_NEEDS, owner.team) or (
            owner.team in ("", caller.config().team_of(owner.agent))
            and caller.may(_NEEDS, agent=owner.agent)
        )

    return is_wanted
