"""A caller that does not accept unknown enum values gets only those of the first release."""

import contextvars
import json
import shutil
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, json_format
from google.protobuf.message_factory import GetMessageClass
from grpc_tools import protoc

from nodeagent.model.spec import HarnessKind, Tier
from nodeagent.model.wire import ACCEPTS_UNKNOWN_ENUMS
from nodeagent.supervisor.api import enums
from nodeagent.v1 import agent_pb2, status_pb2
from nodeagent.v1 import sandbox_pb2 as pb
from nodeagent.v1.sandbox_pb2_grpc import SandboxServiceStub
from tests.rigs.api import FILES, METHODS
from tests.rigs.nodes import Node

RELEASE = Path("tests/release/0.1.0")
MADE_UP = 99


def compile_proto(directory, *arguments):
    standard = Path(protoc.__file__).with_name("_proto")
    assert protoc.main(["protoc", f"-I{directory}", f"-I{standard}", *map(str, arguments)]) == 0


def files_in(image):
    """Returns the descriptors of a set of files, in a pool of their own."""
    pool = descriptor_pool.DescriptorPool()
    files = descriptor_pb2.FileDescriptorSet.FromString(image.read_bytes()).file
    return [pool.AddSerializedFile(each.SerializeToString()) for each in files]


def enum_values(files):
    def within(scope, messages):
        yield from scope.enum_types_by_name.values()
        for message in messages:
            yield from within(message, message.nested_types)

    found = (each for file in files for each in within(file, file.message_types_by_name.values()))
    return {each.full_name: set(each.values_by_number) for each in found}


def lacking_a_stand_in(files, stand_ins):
    """A new enum needs none: it is in new fields, which a released client skips."""
    now = enum_values(files)
    return [
        (name, number)
        for name, released in enum_values(files_in(RELEASE / "proto.binpb")).items()
        for number in now.get(name, released) - released
        # The released client cannot read UNSPECIFIED, which is 0, either.
        if stand_ins.get(name, {}).get(number) not in released - {0}
    ]


@pytest.fixture(scope="module")
def newer(root):
    """This is the proto and the generated code of a version that gives two made-up values.

    It has renumbered two values that are easy to provoke, so that no other code need change.
    """
    directory = root.directory()
    proto = shutil.copytree("proto", directory / "proto")
    text = (status := proto / "nodeagent/v1/status.proto").read_text()
    for name in ("REASON_EXITED", "CAUSE_NO_RULE"):
        assert f"{name} = 1;" in text
        text = text.replace(f"{name} = 1;", f"{name}_BEFORE = 1; {name} = {MADE_UP};")
    status.write_text(text)
    image = f"--descriptor_set_out={directory / 'image'}"
    compile_proto(proto, f"--python_out={directory}", "--include_imports", image, status)
    return directory


@pytest.fixture(scope="module")
def newer_api(root, newer):
    stand_ins = {
        "nodeagent.v1.Reason": {MADE_UP: status_pb2.REASON_STOPPED},
        "nodeagent.v1.Cause": {MADE_UP: status_pb2.CAUSE_DENY_RULE},
    }
    (site := root.directory()).joinpath("sitecustomize.py").write_text(f"""
import sys
if "serve" in sys.orig_argv:
    import nodeagent.v1
    nodeagent.v1.__path__.insert(0, {str(newer / "nodeagent/v1")!r})
    from nodeagent.supervisor.api import enums
    enums.STAND_INS = {stand_ins!r}
""")
    with (
        Node(root, {}, env={"PYTHONPATH": str(site)}) as node,
        grpc.insecure_channel(node.address) as channel,
    ):
        yield SandboxServiceStub(channel)


def test_each_value_added_since_the_release_has_a_released_stand_in():
    assert lacking_a_stand_in(FILES, enums.STAND_INS) == []
    released, now = enum_values(files_in(RELEASE / "proto.binpb")), enum_values(FILES)
    for name in now.keys() & enums.STAND_INS.keys():
        assert set(enums.STAND_INS[name]) <= now[name] - released[name]


def test_a_new_value_with_no_stand_in_or_a_bad_one_is_found(newer):
    files, reason, cause = files_in(newer / "image"), "nodeagent.v1.Reason", "nodeagent.v1.Cause"
    good = {name: {**enums.STAND_INS.get(name, {})} for name in enum_values(files)}
    good[reason][MADE_UP] = good[cause][MADE_UP] = 1
    assert lacking_a_stand_in(files, good) == []
    for bad in (None, 0, MADE_UP):
        table = good | {cause: good[cause] | {MADE_UP: bad}}
        assert lacking_a_stand_in(files, table) == [(cause, MADE_UP)]


@pytest.mark.parametrize(("kind", "field"), [(Tier, "Spec.tier"), (HarnessKind, "Harness.kind")])
def test_the_enums_that_travel_as_text_have_stand_ins_too(kind, field):
    """The released client would crash on an agent's policy with a new value."""
    listed = json.loads((RELEASE / "listing.json").read_text())
    released = listed[f"nodeagent.model.spec.{kind.__name__}"]["has"]
    table = enums.STAND_INS.get(f"nodeagent.v1.{field}", {})
    sent = {kind(table.get(each, each)) for each in kind}
    assert {f"{each.name}={each.value}" for each in sent} == set(released)


def test_a_released_caller_gets_a_released_kind_of_harness():
    response = agent_pb2.GetAgentResponse()
    response.policy.spec.harnesses["a"].kind = "gemini"
    response.policy.spec.harnesses["b"].kind = "codex"
    sent = enums.serializer_for(type(response), enums.STAND_INS)(response)
    harnesses = type(response).FromString(sent).policy.spec.harnesses
    assert {name: each.kind for name, each in harnesses.items()} == {"a": "command", "b": "codex"}


def test_a_response_that_can_hold_no_new_value_is_serialized_directly():
    for method in METHODS:
        response = GetMessageClass(method.output_type)
        assert enums.serializer_for(response, {}) == response.SerializeToString
    only_reason = {"nodeagent.v1.Reason": {MADE_UP: 1}}
    assert enums.serializer_for(pb.PlanResponse, only_reason) == pb.PlanResponse.SerializeToString
    assert enums.serializer_for(pb.GetResponse, only_reason) != pb.GetResponse.SerializeToString


def test_a_value_is_replaced_in_every_kind_of_field_at_any_depth(tmp_path):
    (tmp_path / "tree.proto").write_text("""
        syntax = "proto3";
        enum Kind { NONE = 0; OLD = 1; OTHER = 2; NEW = 3; }
        message Tree {
          Kind single = 1;
          repeated Kind list = 2;
          map<string, Kind> by_name = 3;
          oneof choice { Kind chosen = 4; Tree child = 5; }
          repeated Tree children = 6;
          map<string, Tree> children_by_name = 7;
          map<string, int32> numbers = 8;
        }
        message Root { Tree tree = 1; }
    """)
    compile_proto(tmp_path, f"--descriptor_set_out={tmp_path / 'image'}", tmp_path / "tree.proto")
    root = GetMessageClass(files_in(tmp_path / "image")[0].message_types_by_name["Root"])

    def filled_with(kind):
        leaf = {"single": kind, "list": [kind, "OTHER"], "by_name": {"a": kind}, "chosen": kind}
        branch = {"children": [leaf, leaf], "children_by_name": {"a": leaf}, "numbers": {"a": 3}}
        return json_format.ParseDict({"tree": {"child": {"child": branch}}}, root())

    def received(metadata):
        enums.note_metadata(metadata)
        return root.FromString(enums.serializer_for(root, {"Kind": {3: 1}})(sent))

    sent = filled_with("NEW")
    assert contextvars.Context().run(received, []) == filled_with("OLD")
    assert contextvars.Context().run(received, [ACCEPTS_UNKNOWN_ENUMS]) == filled_with("NEW")


@pytest.mark.parametrize(
    ("metadata", "reason", "cause"),
    [
        ([ACCEPTS_UNKNOWN_ENUMS], MADE_UP, MADE_UP),
        ([], status_pb2.REASON_STOPPED, status_pb2.CAUSE_DENY_RULE),
        ([(ACCEPTS_UNKNOWN_ENUMS[0], "no")], status_pb2.REASON_STOPPED, status_pb2.CAUSE_DENY_RULE),
    ],
)
def test_a_newer_node_gives_its_new_values_only_to_a_caller_that_accepts_them(
    newer_api, metadata, reason, cause
):
    command = ["curl", "-s", "denied.test"]
    ran = newer_api.Run(pb.RunRequest(command=command), metadata=metadata).sandbox
    assert (ran.outcome.reason, [each.cause for each in ran.egress]) == (reason, [cause])
    listed = newer_api.List(pb.ListRequest(all=True), metadata=metadata).sandboxes
    assert {each.outcome.reason for each in listed} == {reason}
    start = pb.RunStreamRequest(start={"command": command, "no_input": True})
    events = [*newer_api.RunStream(iter([start]), metadata=metadata)]
    assert [each.verdict.cause for each in events if each.HasField("verdict")] == [cause]
    assert events[-1].ended.outcome.reason == reason


def test_calls_at_once_on_one_connection_each_get_their_own_values(newer_api):
    command = ["sh", "-c", "until [ -e go ]; do sleep 0.02; done"]
    sandbox = newer_api.Launch(pb.LaunchRequest(command=command)).sandbox
    request = pb.WatchRequest(id=sandbox.id)
    watches = [
        newer_api.Watch(request, metadata=each) for each in ([ACCEPTS_UNKNOWN_ENUMS], []) * 2
    ]
    assert [next(each).sandbox.state for each in watches] == [status_pb2.STATE_RUNNING] * 4
    go = pb.ExecRequest(start={"id": sandbox.id, "command": ["touch", "go"], "no_input": True})
    assert [*newer_api.Exec(iter([go]))][-1].HasField("ended")
    reasons = [[*each][-1].sandbox.outcome.reason for each in watches]
    assert reasons == [MADE_UP, status_pb2.REASON_STOPPED] * 2
