"""The fields of a `config.update` row."""

import itertools
from collections.abc import Iterable, Sequence

from nodeagent.model.decode import written
from nodeagent.model.governance import AgentPolicy
from nodeagent.supervisor.audit.chain import Row
from nodeagent.supervisor.audit.cutting import cut, hashed_field, joined, size_of

MAX_SETTING_BYTES = 16 * 1024
_MAX_WAYS = 50
_MAX_WAY_BYTES = 400
_SMALL_BYTES = 256


def is_large(*settings: object) -> bool:
    """Says whether judging and recording a change between them may be too slow for the loop."""
    return size_of(settings, _SMALL_BYTES) > _SMALL_BYTES


def first_ways(weakenings: Iterable[str]) -> list[str]:
    """Returns as many as a row lists, and one more if there is one. Finding all could take long."""
    return [cut(way, _MAX_WAY_BYTES) for way in itertools.islice(weakenings, _MAX_WAYS + 1)]


def policy_as_written(policy: AgentPolicy | None) -> object:
    return policy and written(policy.spec) | ({"disabled": True} if policy.disabled else {})


def change_fields(
    target: str,
    before: object,
    after: object,
    weakenings: Sequence[str],
    reason: str,
    most: int = MAX_SETTING_BYTES,
) -> Row:
    """`before` and `after` are each cut to `most` bytes. The time taken grows with them."""
    return joined(
        {"target": target},
        _setting_fields("before", written(before), most),
        _setting_fields("after", written(after), most),
        {"weakening": bool(weakenings), "weakenings": [*weakenings[:_MAX_WAYS]], "reason": reason},
        {"cut": ["weakenings"] * (len(weakenings) > _MAX_WAYS)},
    )


def _setting_fields(name: str, setting: object, most: int) -> Row:
    fields = hashed_field(name, setting, most)
    if "cut" in fields and isinstance(setting, dict):
        fields[f"{name}_rules_in_all"] = len(setting.get("egress", ()))
    return fields
