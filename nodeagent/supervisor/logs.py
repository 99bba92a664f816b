"""The supervisor's log, on standard error: one line for each record, whatever its text holds."""

import json
import logging
from datetime import UTC, datetime

from nodeagent.model.config import LogFormat
from nodeagent.model.errors import printable
from nodeagent.supervisor.audit.chain import timestamp

_FIELDS = ("sandbox", "agent")


class _Text(logging.Formatter):
    """This formats a record as a line for people, with control characters made visible."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"nodeagent: {printable(record.message)}"


class _Json(logging.Formatter):
    """This formats a record as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": timestamp(datetime.fromtimestamp(record.created, UTC)),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name in _FIELDS},
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def _is_worth_telling(record: logging.LogRecord) -> bool:
    """gRPC logs an error if a caller leaves just as its status is sent."""
    error = record.exc_info[1] if record.exc_info else None
    return type(error).__name__ != "ExecuteBatchError"  # By name, as gRPC is not loaded yet.


def set_up(kind: LogFormat, *, quiet: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if kind is LogFormat.JSON else _Text())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_telling)
    logging.getLogger("nodeagent").setLevel(logging.WARNING if quiet else logging.INFO)
