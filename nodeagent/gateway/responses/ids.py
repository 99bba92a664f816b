"""The ids of responses and conversations, which say by themselves where they are stored. Pure.

An id names a session but never an agent. That comes from the key, so no id leads to another key's.
"""

import hashlib
import re
import secrets
from typing import NamedTuple, Self

from nodeagent.gateway.errors import HttpError
from nodeagent.model.errors import quoted
from nodeagent.model.names import Name

_RESPONSE = re.compile(r"(resp_([1-9][0-9]{0,8})_[0-9a-f]{24})_(.+)")
_MADE_CONVERSATION = re.compile(r"conv_([0-9a-f]{20})x[0-9a-f]{6}")


class ResponseId(NamedTuple):
    """A response's id is its turn's id, and then its session's name."""

    turn: str
    number: int
    session: str

    @classmethod
    def parse(cls, text: str, param: str = "") -> Self:
        if not (parts := _RESPONSE.fullmatch(text)) or not Name.is_valid(parts[3]):
            raise no_such_response(text, param)
        return cls(parts[1], int(parts[2]), parts[3])

    def __str__(self) -> str:
        return response_id(self.turn, self.session)


def response_id(turn: str, session: str) -> str:
    return f"{turn}_{session}"


def no_such_response(text: str, param: str = "") -> HttpError:
    code = "previous_response_not_found" if param else "not_found"
    return HttpError(404, f"there is no response {quoted(text)}", code=code, param=param)


def new_conversation(agent: str, idempotency_key: str = "") -> str:
    """A retry with the same idempotency key gets the same session, and so finds its turn."""
    return _conversation(agent, _hashed(agent, idempotency_key or secrets.token_hex())[:20])


def session_of(conversation: str, agent: str) -> str:
    """Any name will do, but an id that was made for another key is refused, not started afresh."""
    try:
        Name.parse(conversation)
    except ValueError as error:
        raise HttpError(400, str(error), code="invalid_input", param="conversation") from None
    made = _MADE_CONVERSATION.fullmatch(conversation)
    if made and conversation != _conversation(agent, made[1]):
        problem = f"there is no conversation {quoted(conversation)}"
        raise HttpError(404, problem, code="not_found", param="conversation")
    return conversation


def _conversation(agent: str, unique: str) -> str:
    return f"conv_{unique}x{_hashed(agent, unique)[:6]}"


def _hashed(agent: str, text: str) -> str:
    return hashlib.sha256(f"{agent}/{text}".encode()).hexdigest()
