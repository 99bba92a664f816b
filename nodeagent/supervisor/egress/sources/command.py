"""Has the launcher run a secret's command, whose output comes straight here through a pipe."""

import contextlib
import functools
import os
import signal

from nodeagent.ipc.launcher import RunSecretCommand
from nodeagent.linux import aio, channel
from nodeagent.supervisor.egress.sources import values
from nodeagent.supervisor.egress.sources.failures import SourceError
from nodeagent.supervisor.egress.sources.programs import Program
from nodeagent.supervisor.processes.launcher_link import LauncherLink, StartError
from nodeagent.supervisor.processes.remedies import explain_failure

_MAX_OUTPUT = 2 * values.MAX_BYTES


async def run(
    launcher: LauncherLink, program: Program, argv: tuple[str, ...], hidden: tuple[str, ...]
) -> bytes:
    """Returns the secret. If the caller is cancelled, the command and all it started are killed."""
    request = functools.partial(
        RunSecretCommand,
        program=program.path,
        argv=argv,
        env=program.env,
        ids=program.ids,
        hidden=hidden,
    )
    with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
        output, their_output = channel.pipe(ours, theirs)
        try:
            process = await launcher.start(request, [their_output])
        except StartError as error:
            detail = f"{explain_failure(error.failed).message}; {program.hint}"
            raise SourceError("its command cannot be started", detail) from None
        try:
            theirs.close()
            printed = await _read_all(output)
            exited = await process.wait()
        finally:
            launcher.signal(process, signal.SIGKILL)
    if code := os.waitstatus_to_exitcode(exited.status if exited else signal.SIGKILL):
        status = code if code > 0 else 128 - code
        raise SourceError(f"its command exited with status {status}", program.hint)
    if not (value := values.one_line(printed)):
        raise SourceError(f"its command did not print {values.ONE_LINE}")
    return value


async def _read_all(output: int) -> bytes:
    printed = b""
    while len(printed) <= _MAX_OUTPUT:
        await aio.readable(output)
        if not (more := os.read(output, _MAX_OUTPUT)):
            return printed
        printed += more
    raise SourceError(f"its command did not print {values.ONE_LINE}")
