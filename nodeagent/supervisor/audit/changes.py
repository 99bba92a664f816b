"""The fields of a `config.update` row."""

from collections.abc import Sequence

from nodeagent.model.decode import written
from nodeagent.supervisor.audit.chain import Row

_MAX_WAYS = 50


def change_fields(
    target: str, before: object, after: object, weakenings: Sequence[str], reason: str
) -> Row:
    return {
        "target": target,
        "before": written(before),
        "after": written(after),
        "weakening": bool(weakenings),
        "weakenings": [*weakenings[:_MAX_WAYS]],
        "reason": reason,
    }
