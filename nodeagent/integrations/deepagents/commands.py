"""What a command line is run as, and how its events become one bounded response. Pure."""

from deepagents.backends.protocol import ExecuteResponse

from nodeagent import StreamEvent, shell_command
from nodeagent.model.errors import InvalidInputError
from nodeagent.model.status import EXIT_FAILED, Outcome, Output, Reason

LINK_PYTHON = (
    "command -v python || { found=$(command -v python3) && mkdir -p ~/.local/bin && "
    'ln -s "$found" ~/.local/bin/python; }'
)
"""Models type `python`, which Debian lacks. That directory is the last on a sandbox's PATH."""

_ONE_STREAM = "exec 2>&1; "
"""Two pipes would not keep the order of the lines."""
_LONGEST_ARGUMENT = 120 * 1024
"""Linux takes 128Ki, and an edit or a here-document can be longer."""


def invocation(line: str) -> tuple[list[str], bytes]:
    """Returns the command that runs a command line, and that command's input."""
    command = shell_command(_ONE_STREAM + line)  # This refuses what is not text.
    if len(script := line.encode()) <= _LONGEST_ARGUMENT:
        return command, b""
    return shell_command(_ONE_STREAM + 'eval "$(cat)"'), script


def refusal(error: InvalidInputError) -> ExecuteResponse:
    """The model wrote the command, so it is the one to be told."""
    return ExecuteResponse(f"nodeagent: {error}", EXIT_FAILED)


class Transcript:
    """A transcript keeps the start of a command's output, and its outcome."""

    def __init__(self, max_output: int) -> None:
        self._room = max_output
        self._output = bytearray()
        self._outcome: Outcome | None = None

    def add(self, event: StreamEvent) -> None:
        if isinstance(event, Output):
            self._output += event.data[: max(self._room, 0)]
            self._room -= len(event.data)
        elif isinstance(event, Outcome):
            self._outcome = event

    def response(self) -> ExecuteResponse:
        assert self._outcome
        text, code = self._output.decode(errors="replace"), self._outcome.exit_code
        if self._outcome.reason is not Reason.EXITED:
            gap = "\n" if text and not text.endswith("\n") else ""
            text += f"{gap}nodeagent: {self._outcome.message or self._outcome.reason.value}"
            code = code or EXIT_FAILED
        return ExecuteResponse(text, code, truncated=self._room < 0)
