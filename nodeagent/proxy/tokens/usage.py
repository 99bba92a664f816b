"""This module turns the usage objects of OpenAI, Anthropic and Gemini into one kind of count."""

import json
from collections import Counter
from typing import Any

from nodeagent.ipc.proxy import Tokens

_MOST = 2**32
"""A larger figure is taken as this, so that no sum can overflow."""
_FIGURES = {
    "input": ("input_tokens", "prompt_tokens", "promptTokenCount"),
    "output": ("output_tokens", "completion_tokens", "candidatesTokenCount"),
    "total": ("total_tokens", "totalTokenCount"),
    # These are within the input or the output.
    "cached": (
        "input_tokens_details.cached_tokens",
        "prompt_tokens_details.cached_tokens",
        "cachedContentTokenCount",
    ),
    "reasoning": (
        "output_tokens_details.reasoning_tokens",
        "output_tokens_details.thinking_tokens",
        "completion_tokens_details.reasoning_tokens",
    ),
    # These come on top of them.
    "cache_read": ("cache_read_input_tokens",),
    "cache_written": ("cache_creation_input_tokens",),
    "tool_input": ("toolUsePromptTokenCount",),
    "thoughts": ("thoughtsTokenCount",),
}
_STEPS_APART = ("compaction", "advisor_message")
"""Anthropic lists these kinds of step in `iterations`, and leaves them out of the other figures."""


class UsageSum:
    """This merges the usage objects of one reply. Each is cumulative, and may leave figures out."""

    def __init__(self) -> None:
        self._figures = Counter[str]()
        self._apart = Tokens()

    def add(self, raw: bytes) -> bool:
        """Returns whether that was a usage object."""
        try:
            usage = json.loads(raw)
        except (ValueError, RecursionError):
            return False
        if not (figures := _figures_of(usage)):
            return False
        self._figures |= figures
        apart, steps = Tokens(), usage.get("iterations")
        for step in steps if isinstance(steps, list) else ():
            if isinstance(step, dict) and step.get("type") in _STEPS_APART:
                apart += _tokens_of(_figures_of(step))
        self._apart += apart.beyond(self._apart)
        return True

    @property
    def tokens(self) -> Tokens:
        return _tokens_of(self._figures) + self._apart


def _figures_of(usage: Any) -> Counter[str]:
    figures = Counter[str]()
    for name, places in _FIGURES.items():
        for place in places:
            value = usage
            for key in place.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if type(value) in (int, float) and value >= 0:
                figures[name] = max(figures[name], int(min(value, _MOST)))
    if isinstance(usage, dict) and "prompt_tokens" in usage:
        # A gateway that translates Anthropic's usage keeps these, but has already added them in.
        figures["cached"] = max(figures["cached"], figures.pop("cache_read", 0))
        del figures["cache_written"]
    return figures


def _tokens_of(figures: Counter[str]) -> Tokens:
    taken = sum(figures[name] for name in ("input", "cache_read", "cache_written", "tool_input"))
    # Some servers leave the reasoning out of the output, and have it only in the total.
    given = max(figures["output"] + figures["thoughts"], figures["total"] - taken)
    cached = max(figures["cached"], figures["cache_read"])
    return Tokens(taken, given, cached, max(figures["reasoning"], figures["thoughts"]))
