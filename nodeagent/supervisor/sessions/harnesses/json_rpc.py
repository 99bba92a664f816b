"""The base of the adapters whose harness is a JSON-RPC server on standard input and output."""

import abc
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nodeagent.model.sessions import Json
from nodeagent.supervisor.sessions import items
from nodeagent.supervisor.sessions.harnesses.base import Adapter, EndOfText, News, is_id

OnResult = Callable[[Json], Iterable[News] | None]
Respond = Callable[[Json], None]

_NO_SUCH_METHOD = {"code": -32601, "message": "nodeagent does not offer this method"}


@dataclass
class JsonRpcAdapter(Adapter):
    """This pairs calls with their results, and answers every request of the harness's."""

    is_server = True

    _calls: int = 0
    _awaited: dict[int, tuple[str, OnResult]] = field(default_factory=dict)

    @abc.abstractmethod
    def on_notification(self, method: str, params: Json) -> Iterator[News]: ...

    @abc.abstractmethod
    def on_request(self, method: str, params: Json, respond: Respond) -> Iterable[News] | None:
        """Returns None if it does not know the request."""

    def call(self, method: str, params: Json, then: OnResult) -> None:
        """If the harness answers with an error, the turn fails."""
        self._calls += 1
        self._awaited[self._calls] = method, then
        self.send({"jsonrpc": "2.0", "id": self._calls, "method": method, "params": params})

    def notify(self, method: str, params: Json) -> None:
        self.send({"jsonrpc": "2.0", "method": method, "params": params})

    def finish(self, error: str = "") -> None:
        self.report.error = self.report.error or error
        self.report.finished = self.has_said_all = True

    def read(self, event: Any, line: str) -> Iterator[News]:
        if self.report.finished or not isinstance(event, dict):
            return
        params = given if isinstance(given := event.get("params"), dict) else {}
        match event:
            case {"method": str(method), "id": own_id} if is_id(own_id):
                yield from self._answer(own_id, method, params)
            case {"method": str(method)}:
                yield from self.on_notification(method, params)
            case {"id": int(number)} if number in self._awaited:
                method, then = self._awaited.pop(number)
                if (error := event.get("error")) is None:
                    result = event.get("result")
                    yield from then(result if isinstance(result, dict) else {}) or ()
                else:
                    self.finish(_words_for(method, error))
                    yield EndOfText(is_whole=False)
            case {"id": None, "error": error}:  # It could not read a call, so none will end.
                self.finish(_words_for("a call", error))

    def _answer(self, own_id: object, method: str, params: Json) -> Iterable[News]:
        def respond(result: Json) -> None:
            self.send({"jsonrpc": "2.0", "id": own_id, "result": result})

        if (news := self.on_request(method, params, respond)) is None:
            self.send({"jsonrpc": "2.0", "id": own_id, "error": _NO_SUCH_METHOD})
        return news or ()


def _words_for(method: str, given: object) -> str:
    error = given if isinstance(given, dict) else {"message": given}
    words = items.text_of(error.get("message") or "it gave no reason")
    details = f" {items.text_of(data)}" if (data := error.get("data")) else ""
    return f"{method} failed: {words}{details}"
