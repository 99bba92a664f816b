import json

import pytest

from nodeagent.model import governance, plan, sessions, spec, status
from nodeagent.model.decode import decode
from nodeagent.model.decode import written as as_written
from nodeagent.model.errors import InvalidInputError, UnsupportedError
from nodeagent.model.wire import given_fields, refuse_unknown_fields, to_message
from nodeagent.v1 import sandbox_pb2
from tests.rigs.api import FILES

MODEL = vars(spec) | vars(status) | vars(plan) | vars(governance) | vars(sessions)
del MODEL["TurnRecord"]  # It travels as JSON text.
FIELD_999 = b"\xb8\x3e\x01"


def shared(kind):
    return [each for file in FILES for name, each in getattr(file, kind).items() if name in MODEL]


@pytest.mark.parametrize("message", shared("message_types_by_name"), ids=lambda each: each.name)
def test_a_message_has_the_fields_of_its_struct(message):
    assert set(message.fields_by_name) == set(MODEL[message.name].__struct_fields__)


@pytest.mark.parametrize("enum", shared("enum_types_by_name"), ids=lambda each: each.name)
def test_an_enum_has_the_values_of_the_models(enum):
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    names = [value.name.removeprefix(prefix).lower() for value in enum.values[1:]]
    kind = MODEL[enum.name]
    assert names == list(kind)
    assert len(kind) == len(names)
    assert set(kind.__members__.values()) - set(kind) == {kind.UNKNOWN}


@pytest.mark.parametrize(
    "written",
    [
        {},
        {"egress": [], "mounts": [], "socket_only": False},
        {
            "tier": "trusted",
            "limits": {"memory": "1.5GB", "pids": 9, "cpus": 0.25, "disk": "1025Ki"},
            "timeout": "1h0.5s",
            "env": {"A": ""},
            "mounts": [{"path": "/a", "at": "/b"}],
            "egress": [{"deny": "[::1]:22"}, {"allow": "a.test", "methods": ["get"]}],
            "credentials": [{"env": "A", "secret": "b", "prefix": ""}],
            "harnesses": {"mine": {"command": ["a", "b"]}},
        },
    ],
)
def test_a_spec_crosses_the_wire_unchanged(written):
    before = decode(spec.Spec, written)
    sent = to_message(sandbox_pb2.PlanRequest, spec=before).SerializeToString()
    received = sandbox_pb2.PlanRequest.FromString(sent).spec
    assert decode(spec.Spec, given_fields(received)) == before
    assert decode(spec.Spec, json.loads(json.dumps(as_written(before)))) == before


def test_a_field_from_a_newer_client_is_refused_at_any_depth():
    request = sandbox_pb2.PlanRequest()
    rule = request.spec.egress.items.add(allow="a.test")
    refuse_unknown_fields(request)
    rule.MergeFromString(FIELD_999)
    with pytest.raises(UnsupportedError, match=r"spec\.egress\.items\.field number 999"):
        refuse_unknown_fields(request)


def test_an_enum_value_from_a_newer_client_is_refused_at_any_depth():
    """No request has an enum yet, so a response stands in for one."""
    message = sandbox_pb2.PlanResponse()
    mount = message.plan.mounts.add(kind="MOUNT_KIND_HOST", at="/a")
    refuse_unknown_fields(message)
    assert decode(plan.PlannedMount, given_fields(mount)).kind is plan.MountKind.HOST
    mount.kind = 99
    with pytest.raises(UnsupportedError, match=r"plan\.mounts\.kind value 99"):
        refuse_unknown_fields(message)
    with pytest.raises(InvalidInputError, match="'99' is unknown"):
        decode(plan.PlannedMount, given_fields(mount))


def test_unknown_cannot_be_written_in_a_file_or_a_message():
    with pytest.raises(InvalidInputError, match="'unknown' is unknown"):
        decode(spec.Spec, {"tier": "unknown"})
    assert to_message(sandbox_pb2.Output, stream=status.Stream.STDERR).stream
    with pytest.raises(ValueError, match=r"Stream\.UNKNOWN"):
        to_message(sandbox_pb2.Output, stream=status.Stream.UNKNOWN)
