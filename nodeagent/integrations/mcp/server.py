"""Serves the tools over standard input and output, until the client leaves or a signal comes."""

import asyncio
import inspect
import itertools
import signal
from typing import Any

import msgspec
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

import nodeagent
from nodeagent.integrations.mcp.instructions import instructions, what_outlives
from nodeagent.integrations.mcp.keeper import SandboxKeeper
from nodeagent.integrations.mcp.tools import TOOLS, Answer, Tool
from nodeagent.model.errors import NodeagentError, printable, quoted

_PROGRESS_SECONDS = 10
_ERROR_CHARACTERS = 2000
_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


async def serve(keeper: SandboxKeeper) -> None:
    """Starts the sandbox before it reads a message, so that a bad spec fails at once."""
    loop = asyncio.get_running_loop()
    signalled: asyncio.Queue[int] = asyncio.Queue()
    for each in _STOP_SIGNALS:
        if signal.getsignal(each) is not signal.SIG_IGN:
            signal.signal(each, lambda got, _: loop.call_soon_threadsafe(signalled.put_nowait, got))
    serving, stopping = asyncio.create_task(_serve(keeper)), asyncio.create_task(signalled.get())
    await asyncio.wait([serving, stopping], return_when=asyncio.FIRST_COMPLETED)
    serving.cancel()
    await keeper.close()
    if stopping.done():
        # The SDK reads its input in a thread that cannot be interrupted, so no return would end.
        signal.signal(stopping.result(), signal.SIG_DFL)
        signal.raise_signal(stopping.result())
    serving.result()


async def _serve(keeper: SandboxKeeper) -> None:
    server = make_server(keeper, instructions((await keeper.current()).plan))
    try:
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
    except* BrokenPipeError:
        pass  # The client left without waiting for an answer.


def make_server(keeper: SandboxKeeper, about: str) -> Server[Any]:
    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[*map(_declaration, TOOLS.values())])

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name not in TOOLS:
            raise MCPError(types.INVALID_PARAMS, f"there is no tool {quoted(params.name)}")
        # The SDK cancels every `await` of a cancelled handler, which would cut the client's
        # clean-up short. A task of its own is cancelled only once.
        work = asyncio.create_task(_call(keeper, TOOLS[params.name], params.arguments or {}))
        try:
            for seconds in itertools.count(_PROGRESS_SECONDS, _PROGRESS_SECONDS):
                if (await asyncio.wait([work], timeout=_PROGRESS_SECONDS))[0]:
                    break
                await context.session.report_progress(seconds)
        finally:
            work.cancel()
        answer = work.result()
        content = [*Answer.of(*_replacements(keeper)).content, *answer.content]
        return types.CallToolResult(content=[*content], is_error=answer.is_error)

    return Server(
        "nodeagent",
        version=nodeagent.__version__,
        instructions=about,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


def _declaration(tool: type[Tool]) -> types.Tool:
    schema = msgspec.json.schema(tool)["$defs"][tool.__name__]
    paragraphs = inspect.cleandoc(schema.pop("description")).split("\n\n")
    del schema["title"]
    for field in schema["properties"].values():
        field.setdefault("type", "string")  # Some model APIs refuse an enum that has no type.
    return types.Tool(
        name=tool.name,
        title=tool.title,
        description="\n\n".join(each.replace("\n", " ") for each in paragraphs),
        input_schema=schema,
        annotations=types.ToolAnnotations(read_only_hint=tool.only_reads),
    )


async def _call(keeper: SandboxKeeper, kind: type[Tool], arguments: dict[str, Any]) -> Answer:
    # Models send null for what they leave out, and numbers as text.
    given = {name: value for name, value in arguments.items() if value is not None}
    try:
        tool = msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        return _failure(f"{kind.name} takes {', '.join(kind.__struct_fields__)}: {error}")
    try:
        held = await keeper.current()
    except NodeagentError as error:
        cause = keeper.held and keeper.held.ending.result()
        return _failure(f"The sandbox has ended ({cause}), and no new one could start: {error}")
    try:
        answer = await tool.call(held.sandbox)
    except NodeagentError as error:
        answer = _failure(str(error))
    if answer.is_error and (cause := await held.why_ended()):
        note = (
            f"[The sandbox ended during this call: {cause}. The call was not repeated. The next "
            "one gets a new sandbox.]"
        )
        return Answer([*answer.content, *Answer.of(note).content], is_error=True)
    return answer


def _failure(message: str) -> Answer:
    return Answer.of(printable(message)[:_ERROR_CHARACTERS], is_error=True)


def _replacements(keeper: SandboxKeeper) -> list[str]:
    """These go with the first answer that is sent, so a cancelled call does not use them up."""
    return [
        f"[This is a new sandbox. The last one ended: {cause}. Its processes are gone, and "
        f"{what_outlives(held.plan)}.]"
        for cause in keeper.take_endings()[-1:]
        if (held := keeper.held)
    ]
