"""Reads a request to create a response, and refuses by name what a harness cannot honour. Pure."""

from typing import Annotated, Any

import msgspec

from nodeagent.gateway.errors import HttpError
from nodeagent.model.sessions import Json

_Short = Annotated[str, msgspec.Meta(max_length=512)]
_Metadata = Annotated[
    dict[Annotated[str, msgspec.Meta(max_length=64)], _Short], msgspec.Meta(max_length=16)
]


class Conversation(msgspec.Struct, forbid_unknown_fields=True):
    """This is the longer way to name a conversation."""

    id: str


class Kept(msgspec.Struct, kw_only=True):
    """These parameters are stored with the turn, and each view of the response repeats them."""

    background: bool = False
    instructions: Annotated[str, msgspec.Meta(max_length=100_000)] | None = None
    metadata: _Metadata = msgspec.field(default_factory=dict)
    safety_identifier: _Short | None = None
    user: _Short | None = None


class Parameters(Kept, kw_only=True):
    """These are all the parameters that change what the gateway does."""

    model: str
    input: str | list[Any]
    stream: bool = False
    previous_response_id: str | None = None
    conversation: str | Conversation | None = None

    @property
    def items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input

    @property
    def conversation_id(self) -> str | None:
        given = self.conversation
        return given.id if isinstance(given, Conversation) else given

    @property
    def kept(self) -> Kept:
        return Kept(**{name: getattr(self, name) for name in Kept.__struct_fields__})


_FIELDS = {each.name: each for each in msgspec.structs.fields(Parameters)}
_DEFAULTS: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "include": ([],),
    "parallel_tool_calls": (True,),
    "presence_penalty": (0,),
    "reasoning": ({},),
    "service_tier": ("auto", "default"),
    "store": (True,),
    "stream_options": ({}, {"include_obfuscation": False}),
    "temperature": (1,),
    "text": ({}, {"format": {"type": "text"}}),
    "tool_choice": ("auto",),
    "tools": ([],),
    "top_logprobs": (0,),
    "top_p": (1,),
    "truncation": ("disabled",),
}
"""These are the API's own defaults, which many clients always send. Each is like leaving it out."""
_OWN_TOOLS = "a harness runs its own tools, and the spec's `mcp_servers` can add to them"
_REASONS = {
    "max_output_tokens": "a harness makes many requests; the spec's `budget` caps their tokens",
    "max_tool_calls": _OWN_TOOLS,
    "parallel_tool_calls": _OWN_TOOLS,
    "store": "each turn is recorded in its session",
    "tool_choice": _OWN_TOOLS,
    "tools": _OWN_TOOLS,
}


def read(body: Json) -> Parameters:
    """A parameter that is null counts as absent."""
    given = {}
    for name, value in body.items():
        if value is None or value in _DEFAULTS.get(name, ()):
            continue
        if name not in _FIELDS:
            raise unsupported(name, _REASONS.get(name, "a harness cannot honour it"))
        try:
            given[name] = msgspec.convert(value, _FIELDS[name].type)
        except msgspec.ValidationError as error:
            raise HttpError(400, str(error), code="invalid_type", param=name) from None
    for name, field in _FIELDS.items():
        if field.required and name not in given:
            raise HttpError(400, "is missing", code="missing_required_parameter", param=name)
    if given.keys() >= {"conversation", "previous_response_id"}:
        problem = "cannot go with `previous_response_id`; keep one"
        raise HttpError(400, problem, code="mutually_exclusive_parameters", param="conversation")
    return Parameters(**given)


def unsupported(name: str, reason: str) -> HttpError:
    problem = f"is not supported, since {reason}; leave it out"
    return HttpError(400, problem, code="unsupported_parameter", param=name[:100])
