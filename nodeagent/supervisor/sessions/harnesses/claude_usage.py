"""Adds up the tokens of one turn of Claude Code, with its subagents', also if it is cut short."""

from collections.abc import Iterable

from nodeagent.model.sessions import Json
from nodeagent.supervisor.sessions.harnesses.base import count
from nodeagent.supervisor.sessions.responses import Tokens

_REMEMBERED_REPLIES = 256


class ClaudeUsage:
    """It has three sources, each of which leaves something out, so the largest is the best.

    The replies are seen as they come, but a subagent's show only their input. A result has the main
    agent's tokens alone. The totals by model have everything, and the session's earlier turns too.
    """

    def __init__(self) -> None:
        self.streamed: object = None
        """The id of the reply that is being streamed."""
        self._replies: dict[str, Tokens] = {}
        self._of_replies = self._of_results = self._of_models = Tokens()
        self._earlier: Tokens | None = Tokens()

    @property
    def total(self) -> Tokens | None:
        most = max(self._of_models, self._of_results, self._of_replies, key=lambda each: each.total)
        return most if most.total else None

    def expect_earlier_turns(self) -> None:
        self._earlier = None

    def set_earlier_turns(self, by_model: Json) -> None:
        self._earlier = _sum_of_models(by_model.values())

    def add_reply(self, message: Json) -> None:
        """A reply is reported several times, with counts that only grow."""
        if isinstance(name := message.get("id"), str):
            before = self._replies.pop(name[:128], Tokens())
            now = self._replies[name[:128]] = Tokens(*map(max, before, _of(message.get("usage"))))
            self._of_replies = self._of_replies.plus(now.minus(before))
            if len(self._replies) > _REMEMBERED_REPLIES:
                del self._replies[next(iter(self._replies))]

    def add_result(self, result: Json) -> None:
        self._of_results = self._of_results.plus(_of(result.get("usage")))
        if self._earlier is not None and isinstance(by_model := result.get("modelUsage"), dict):
            self._of_models = _sum_of_models(by_model.values()).minus(self._earlier)


def _of(usage: object) -> Tokens:
    kinds = ("input", "cache_creation_input", "cache_read_input", "output")
    fresh, written, cached, output = (count(usage, f"{kind}_tokens") for kind in kinds)
    thinking = count(usage, "output_tokens_details", "thinking_tokens")
    return Tokens(fresh + written + cached, output, cached, thinking)


def _sum_of_models(models: Iterable[object]) -> Tokens:
    total, kinds = Tokens(), ("input", "cacheCreationInput", "cacheReadInput", "output", "thinking")
    for usage in models:
        fresh, written, cached, output, thinking = (count(usage, f"{kind}Tokens") for kind in kinds)
        total = total.plus(Tokens(fresh + written + cached, output, cached, thinking))
    return total
