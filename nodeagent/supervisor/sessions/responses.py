"""The OpenResponses `Response`. Pure."""

import operator
from typing import NamedTuple

from nodeagent.model.sessions import Json


class Tokens(NamedTuple):
    """This counts the tokens that a turn has used."""

    input: int = 0
    output: int = 0
    cached: int = 0
    """Among the input."""
    reasoning: int = 0
    """Among the output."""

    @property
    def total(self) -> int:
        return self.input + self.output

    def plus(self, other: "Tokens | None") -> "Tokens":
        return Tokens(*map(operator.add, self, other or Tokens()))

    def minus(self, other: "Tokens") -> "Tokens":
        return Tokens(*(max(each, 0) for each in map(operator.sub, self, other)))

    def as_usage(self) -> Json:
        return {
            "input_tokens": self.input,
            "output_tokens": self.output,
            "total_tokens": self.total,
            "input_tokens_details": {"cached_tokens": self.cached},
            "output_tokens_details": {"reasoning_tokens": self.reasoning},
        }


def new_response(
    response_id: str, previous: str | None, model: str, now: int, metadata: dict[str, str]
) -> Json:
    return {
        "id": response_id,
        "object": "response",
        "created_at": now,
        "completed_at": None,
        "status": "in_progress",
        "incomplete_details": None,
        "error": None,
        "model": model,
        "previous_response_id": previous,
        "output": [],
        "usage": None,
        "metadata": metadata,
        # The schema needs these. The harness chooses the real ones, and does not tell.
        "instructions": None,
        "tools": [],
        "tool_choice": "auto",
        "truncation": "disabled",
        "parallel_tool_calls": True,
        "text": {"format": {"type": "text"}},
        "top_p": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "top_logprobs": 0,
        "temperature": 1,
        "reasoning": None,
        "max_output_tokens": None,
        "max_tool_calls": None,
        "store": True,
        "background": True,
        "service_tier": "default",
        "safety_identifier": None,
        "prompt_cache_key": None,
    }


def completed() -> Json:
    return {"status": "completed"}


def failed(code: str, message: str) -> Json:
    return {"status": "failed", "error": {"code": code, "message": message}}


def incomplete(reason: str) -> Json:
    return {"status": "incomplete", "incomplete_details": {"reason": reason}}


CANCELLED, OVER_BUDGET = incomplete("cancelled"), incomplete("budget")
