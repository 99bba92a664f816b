"""For every RPC in the proto: who may call it, for which agents, and what a refusal's row names."""

from typing import NamedTuple

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from tests.governance.test_identity import ALL, TlsNode
from tests.rigs.api import METHODS

OWN, ANY, NONE = {"red"}, {"red", "blue"}, set()
UNKNOWN_FIELD = b"\xb8\x3e\x01"


class Expected(NamedTuple):
    permissions: str
    """Each of these opens the call, and a refusal names the first."""
    agents: set
    """A caller whose grant is for `red` alone is let in with requests that name these agents."""
    row: str = ""
    """A refusal's row has these of the request's names."""
    audits_any_refusal: bool = False


def each(calls, *expected):
    return dict.fromkeys(calls.split(), Expected(*expected))


EXPECTED = {
    **each("Launch Run RunStream", "launch", OWN, "agent session command", True),
    **each("Plan", "read launch govern", OWN, "agent session command"),
    **each("Check", "read launch govern", OWN, "agent session"),
    **each("Exec", "launch", OWN, "agent sandbox command"),
    **each("Upload Download PortForward SetEgress AllowEgress", "launch", OWN, "agent sandbox"),
    **each("Signal Stop Pause Unpause", "launch", OWN, "agent sandbox"),
    **each("Get Wait Watch", "read launch observe", OWN, "agent sandbox"),
    **each("Attach GetEgress", "read launch", OWN, "agent sandbox"),
    **each("ReadFile WriteFile StatFile ListFiles", "launch", OWN, "agent sandbox"),
    **each("MakeDirectory MoveFile RemoveFile", "launch", OWN, "agent sandbox"),
    **each("Spawn", "launch", OWN, "agent sandbox command"),
    **each("WriteProcess ResizeProcess SignalProcess", "launch", OWN, "agent sandbox"),
    **each("ListProcesses AttachProcess WaitProcess", "read launch", OWN, "agent sandbox"),
    **each("SetTimeout Hibernate CreateSnapshot Diff", "launch", OWN, "agent sandbox"),
    **each("ListSnapshots", "read launch govern", OWN, "agent"),
    **each("DeleteSnapshot", "launch govern", OWN, "agent"),
    **each("SnapshotWorkspace RestoreWorkspace", "launch", OWN, "agent"),
    **each("ListChanges", "read launch", ANY),
    **each("DiffChanges ApplyChanges DiscardChanges", "launch", ANY),
    **each("ListAgentData", "read govern", ANY),
    **each("ExportAgent", "govern", OWN, "agent"),
    **each("PurgeAgent", "govern", OWN, "agent", True),
    **each("List", "read launch observe", ANY),
    **each("StartTurn", "launch", OWN, "agent session", True),
    **each("CancelTurn", "launch", OWN, "agent session sandbox"),
    **each("AnswerApproval", "launch", OWN, "agent session"),
    **each("FollowTurn ReadRawOutput", "read launch", OWN, "agent session sandbox"),
    **each("GetHistory", "read launch", OWN, "agent session"),
    **each("ListSessions", "read launch observe", OWN, "agent"),
    **each("ReadUsage FlushUsage", "read launch observe", OWN, "agent"),
    **each("DeleteSession", "govern", OWN, "agent session"),
    **each("GetAgent", "read govern", OWN, "agent"),
    **each("ListAgents", "read govern", ANY),
    **each("SetAgent DeleteAgent", "govern", OWN, "agent", True),
    **each("ReadAudit", "read", ANY),
    **each("VerifyAudit", "read", NONE),
    **each("ImportImage DeleteImage", "govern", NONE),
    **each("PullImage", "govern", NONE, "", True),
    **each("ListImages", " ".join(ALL), ANY),
    **each("Describe", " ".join(ALL), OWN, "agent"),
    **each("Halt Lift", "halt", NONE),
    **each("Cordon Uncordon", "govern halt", NONE),
}


@pytest.fixture(scope="module")
def site(root):
    callers = [{"identity": f"{name}.test", "permissions": [name]} for name in ALL]
    callers.append({"identity": "red.test", "permissions": ALL[:4], "agents": ["red"]})
    with TlsNode(root, callers=callers) as node:
        node.sandbox_of = {agent: node.client.launch(agent=agent).id for agent in ANY}
        yield node


def refusal(site, identity, method, agent):
    """Returns the reason and the text with which a call that names the agent's things fails.

    The request has an unknown field. So a call that is let in does nothing, and is UNSUPPORTED.
    """
    request = part = GetMessageClass(method.input_type)()
    if method.client_streaming:
        part = getattr(request, method.input_type.fields_by_number[1].name)
    names = {"agent": agent, "session": "s", "id": site.sandbox_of[agent], "command": ["true"]}
    given = {key: value for key, value in names.items() if key in part.DESCRIPTOR.fields_by_name}
    part.MergeFrom(type(part)(**given))
    path = f"/{method.containing_service.full_name}/{method.name}"
    with site.channel(site.authority.for_client(f"{identity}.test")) as channel:
        call = channel.stream_stream(path)(iter([request.SerializeToString() + UNKNOWN_FIELD]))
        with pytest.raises(grpc.RpcError) as raised:
            next(call)
    info = error_details_pb2.ErrorInfo()
    assert rpc_status.from_call(raised.value).details[0].Unpack(info)
    return info.reason, raised.value.details()


def test_the_table_has_every_rpc():
    assert sorted(EXPECTED) == sorted(method.name for method in METHODS)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_an_rpc_needs_its_permission_for_its_subject(site, method):
    expected = EXPECTED[method.name]
    permissions = expected.permissions.split()

    def outcome(is_let_in):
        return "UNSUPPORTED" if is_let_in else "UNAUTHORIZED"

    reason, text = refusal(site, "stranger", method, "blue")
    assert (reason, f"lacks the {permissions[0]} permission" in text) == ("UNAUTHORIZED", True)
    reasons = {name: refusal(site, name, method, "blue")[0] for name in ALL}
    assert reasons == {name: outcome(name in permissions) for name in ALL}
    of_red = {agent: refusal(site, "red", method, agent)[0] for agent in ANY}
    assert of_red == {agent: outcome(agent in expected.agents) for agent in ANY}

    rows = [row for row in site.rows("refuse") if row["call"] == method.name]
    refusals = [reason, *reasons.values(), *of_red.values()]
    audited = [each for each in refusals if each == "UNAUTHORIZED" or expected.audits_any_refusal]
    assert [row["code"] for row in rows] == audited
    names = {
        "agent": "blue",
        "session": "s",
        "sandbox": site.sandbox_of["blue"],
        "command": ["true"],
    }
    named = {key: rows[0][key] for key in names if rows[0].get(key)}
    assert named == {key: names[key] for key in expected.row.split()}
    assert rows[0]["actor"] == "stranger.test"
