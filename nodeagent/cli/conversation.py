"""Prints a session's record for people to read."""

import contextlib
import json
from datetime import datetime
from typing import Any

import click

from nodeagent.model.errors import printable
from nodeagent.model.sessions import Json, TurnRecord

_SHOWN_LINES, _SHOWN_WIDTH = 8, 200


def show_turn(turn: TurnRecord, *, full: bool) -> None:
    response, metadata = turn.response, turn.response["metadata"]
    when = datetime.fromtimestamp(response["created_at"]).astimezone()
    who = dict.fromkeys([metadata["harness"], response["model"]])
    heading = f"Turn {metadata['turn']}, {when:%Y-%m-%d %H:%M}, {', '.join(who)}"
    click.secho(printable(heading), bold=True)
    for item in (*turn.input, *response["output"]):
        show_item(item, full=full)
    colour = None if response["status"] == "completed" else "red"
    click.secho(f"[{printable(ending_of(response))}]\n", fg=colour, dim=not colour)


def show_item(item: Json, *, full: bool = False, work_to_stderr: bool = False) -> None:
    """Prints an answer in full, and the work that led to it indented and cut short."""
    match item["type"]:
        case "message" if item["role"] == "assistant":
            click.echo("\n".join(_lines(_text(item["content"]), full=True)))
            return
        case "message":
            _show("> ", "> ", _lines(_text(item["content"]), full=True), work_to_stderr, fg="cyan")
        case "reasoning":
            lines = _lines(_text(item["summary"] or item.get("content", [])), full)
            _show("  ~ ", "    ", lines, work_to_stderr, dim=True)
        case "function_call":
            lines = _lines(f"{item['name']}: {_arguments(item['arguments'])}", full)
            _show("  $ ", "    ", lines, work_to_stderr, fg="yellow")
        case "function_call_output":
            _show("  | ", "  | ", _lines(item["output"], full), work_to_stderr, dim=True)


def ending_of(response: Json) -> str:
    words = response["status"].replace("_", " ")
    if response["error"]:
        words += f": {' '.join(response['error']['message'].split())}"
    elif details := response["incomplete_details"]:
        said = response["metadata"].get("sandbox_message")
        words += f": {said or details['reason'].replace('_', ' ')}"
    if usage := response["usage"]:
        words += f"; {usage['input_tokens']:,} tokens in, {usage['output_tokens']:,} out"
    return str(words)


def _show(first: str, rest: str, lines: list[str], err: bool, **style: Any) -> None:
    for index, line in enumerate(lines):
        click.secho((rest if index else first) + line, err=err, **style)


def _text(parts: list[Json]) -> str:
    return "\n".join(part["text"] for part in parts)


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
