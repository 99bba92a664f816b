"""Prints a session's record for people to read."""

import contextlib
import json
from datetime import datetime
from typing import Any

import click

from nodeagent.model.errors import printable
from nodeagent.model.sessions import APPROVAL_TOOL, Approval, Json, TurnRecord

_SHOWN_LINES, _SHOWN_WIDTH = 8, 200
_OWN_WORDS = {"budget": "it has used its budget of tokens"}


def show_turn(turn: TurnRecord, *, full: bool) -> None:
    response, metadata = turn.response, turn.response["metadata"]
    when = datetime.fromtimestamp(response["created_at"]).astimezone()
    who = dict.fromkeys([metadata["harness"], response["model"]])
    heading = f"Turn {metadata['turn']}, {when:%Y-%m-%d %H:%M}, {', '.join(who)}"
    click.secho(printable(heading), bold=True)
    printer = ItemPrinter(full=full)
    for item in (*turn.input, *response["output"]):
        printer.show(item)
    colour = None if response["status"] == "completed" else "red"
    click.secho(f"[{printable(ending_of(response))}]\n", fg=colour, dim=not colour)


class ItemPrinter:
    """The printer shows an answer in full, and the work that led to it indented and cut short."""

    def __init__(self, *, full: bool = False, work_to_stderr: bool = False) -> None:
        self._full = full
        self._work_to_stderr = work_to_stderr
        self._approvals: set[str] = set()
        self._last_streamed = ""
        """The last character of the answer that is being streamed."""

    def show_event(self, event: Json) -> None:
        """Prints an answer's words as they come, and any other item once it is whole."""
        match event:
            case {"type": "response.output_text.delta", "delta": text} if text:
                is_split = self._last_streamed == "\r" and text.startswith("\n")
                click.echo(_with_line_ends(text[is_split:]), nl=False)
                self._last_streamed = text[-1]
            case {"type": "response.output_text.done"}:
                click.echo(nl=not _with_line_ends(self._last_streamed).endswith("\n"))
                self._last_streamed = ""
            case {"type": "response.output_item.done", "item": item}:
                if item.get("role") != "assistant":
                    self.show(item)

    def show(self, item: Json) -> None:
        match item["type"]:
            case "message" if item["role"] == "assistant":
                click.echo("\n".join(_lines(_text(item["content"]), full=True)))
            case "message":
                self._show_work("> ", "> ", _text(item["content"]), full=True, fg="cyan")
            case "reasoning":
                text = _text(item["summary"] or item.get("content", []))
                self._show_work("  ~ ", "    ", text, dim=True)
            case "compaction":
                self._show_work("  ~ ", "", "[the harness compacted its history]", dim=True)
            case "function_call" if item["name"] == APPROVAL_TOOL:
                self._approvals.add(item["call_id"])
                text = f"{json.loads(item['arguments'])['tool']} needs approval: {item['call_id']}"
                self._show_work("  ? ", "    ", text, fg="magenta")
            case "function_call":
                text = f"{item['name']}: {_arguments(item['arguments'])}"
                self._show_work("  $ ", "    ", text, fg="yellow")
            case "function_call_output" if item["call_id"] in self._approvals:
                self._show_work("  ! ", "    ", _answer_in(item), fg="magenta")
            case "function_call_output":
                self._show_work("  | ", "  | ", item["output"], dim=True)

    def _show_work(
        self, first: str, rest: str, text: str, full: bool = False, **style: Any
    ) -> None:
        for index, line in enumerate(_lines(text, full or self._full)):
            click.secho((rest if index else first) + line, err=self._work_to_stderr, **style)


def request_lines(asked: Approval) -> list[str]:
    """Shows all of a request, since what is left out might be what matters."""
    shown = asked.arguments
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(shown), dict):
            shown = "\n".join(
                f"{key}: {value if isinstance(value, str) else json.dumps(value)}"
                for key, value in arguments.items()
            )
    return [f"    {printable(asked.tool)}", *(f"      {line}" for line in _lines(shown, full=True))]


def _answer_in(item: Json) -> str:
    if item["status"] != "completed":
        return "it was never answered"
    answer = json.loads(item["output"])
    verb = "allowed" if answer["allowed"] else "denied"
    by = f" by {answer['actor']}" if answer["actor"] else ""
    return f"{verb}{by}: {answer['message']}".removesuffix(": ")


def ending_of(response: Json) -> str:
    words = response["status"].replace("_", " ")
    if response["error"]:
        words += f": {' '.join(response['error']['message'].split())}"
    elif details := response["incomplete_details"]:
        said = _OWN_WORDS.get(details["reason"]) or response["metadata"].get("sandbox_message")
        words += f": {said or details['reason'].replace('_', ' ')}"
    if usage := response["usage"]:
        words += f"; {usage['input_tokens']:,} tokens in, {usage['output_tokens']:,} out"
    return str(words)


def _with_line_ends(text: str) -> str:
    """Returns a piece of an answer, fit for a terminal, with a newline where any line ends."""
    return "\n".join(_lines(text + ".", full=True))[:-1]


def _text(parts: list[Json]) -> str:
    """An image or a file is named."""
    return "\n".join(part.get("text", f"[{part.get('filename', 'an image')}]") for part in parts)


def _arguments(text: str) -> str:
    """Returns only the command, if a tool call's arguments hold one."""
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"command": str(main)} | {"cmd": str(main)} | {"input": str(main)}:
                return main
    return text


def _lines(text: str, full: bool) -> list[str]:
    lines = text.splitlines()
    if not full:
        more = len(lines) - _SHOWN_LINES
        lines = [
            line if len(line) <= _SHOWN_WIDTH else line[:_SHOWN_WIDTH] + "..."
            for line in lines[:_SHOWN_LINES]
        ] + [f"... {more:,} more lines"] * (more > 0)
    return ["\t".join(map(printable, line.split("\t"))) for line in lines]
