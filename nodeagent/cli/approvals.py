"""Asks the user about a harness's requests to use a tool, while its turn is being followed."""

import contextlib
import sys
import threading
from typing import TYPE_CHECKING, BinaryIO

import click

from nodeagent.cli.context import say
from nodeagent.cli.display.conversation import request_lines
from nodeagent.model.errors import NodeagentError
from nodeagent.model.sessions import Approval, Json

if TYPE_CHECKING:
    from nodeagent.client.blocking import Session

_ANSWERS = {"y": True, "yes": True, "n": False, "no": False, "": False}
_NO_ONE = "No one was there to approve it."


class Prompter:
    """The prompter asks in a thread, since a deadline or another caller may answer first."""

    def __init__(self, session: "Session", answers: BinaryIO) -> None:
        """`answers` must have no buffer, or its thread would hold a lock as Python exits."""
        self._session = session
        self._answers = answers
        self._waiting: dict[str, Approval] = {}
        self._changed = threading.Condition()
        self._shown: Approval | None = None
        threading.Thread(target=self._read_answers, daemon=True).start()

    def note(self, event: Json) -> None:
        if (asked := Approval.in_event(event)) and asked in self._session.approvals():
            self._update(asked.id, asked)
        elif event["type"] == "response.output_item.done" and "output" in event["item"]:
            self._update(event["item"]["call_id"], None)

    def _update(self, approval_id: str, asked: Approval | None) -> None:
        with self._changed:
            if asked:
                self._waiting[approval_id] = asked
            else:
                self._waiting.pop(approval_id, None)
            if (first := next(iter(self._waiting.values()), None)) is not self._shown:
                self._show(first)
                self._changed.notify()

    def _show(self, asked: Approval | None) -> None:
        self._shown = asked
        if asked:
            if sys.platform != "win32" and self._answers.isatty():
                import termios

                # What was typed before this request was shown must not answer it.
                termios.tcflush(self._answers, termios.TCIFLUSH)
            click.secho("\n".join(request_lines(asked)), err=True, bold=True)
            until = f"{asked.expires.astimezone():%H:%M:%S}"
            click.secho(f"    Allow it? It is denied at {until}. [y/N]", err=True, bold=True)

    def _read_answers(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._shown)
            line = b""
            with contextlib.suppress(OSError):
                line = self._answers.readline()
            is_allowed = _ANSWERS.get(line.decode("utf-8-sig", "replace").strip().lower())
            with self._changed:
                if (asked := self._shown) is None or is_allowed is None:
                    self._show(self._shown)
                    continue
            self._answer(asked, is_allowed, "" if line else _NO_ONE)

    def _answer(self, asked: Approval, is_allowed: bool, why: str) -> None:
        try:
            self._session.approve(asked.id) if is_allowed else self._session.deny(asked.id, why)
        except NodeagentError as error:
            say(f"the answer was not taken: {error}")
        except ValueError:
            return  # The client has been closed.
        self._update(asked.id, None)
