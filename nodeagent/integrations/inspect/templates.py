"""Turns the config that Inspect hands over into what each of its sandboxes is launched with."""

import os
from dataclasses import dataclass

from inspect_ai.util import ComposeConfig, is_compose_yaml, is_dockerfile
from msgspec.structs import replace
from pydantic import BaseModel

from nodeagent.integrations.inspect.config import NodeagentConfig
from nodeagent.integrations.inspect.labels import PREFIX
from nodeagent.model.decode import decode, load
from nodeagent.model.errors import InvalidInputError, child_field
from nodeagent.model.labels import Labels
from nodeagent.model.spec import Spec

AGENT_VARIABLE = "NODEAGENT_INSPECT_AGENT"

_IS_FOR_DOCKER = (
    "is for Docker, and nodeagent builds no images, so the task needs a spec file in its place. "
    "To use the same image, run `docker save -o image.tar IMAGE` and "
    "`nodeagent image import image.tar NAME`, and write `image: NAME` and `user: root` in that "
    "file. To use the node's own programs instead, leave the file empty. Then run with "
    "`--sandbox nodeagent:FILE`. If the task names no file, nodeagent.yaml beside it needs no flag"
)


@dataclass(frozen=True)
class Template:
    """A template is what the sandboxes of one config have in common."""

    spec: Spec
    agent: str

    def labelled(self, labels: dict[str, str]) -> Spec:
        return replace(self.spec, labels=self.spec.labels | decode(Labels, labels))


def read_template(config: BaseModel | str | None) -> Template:
    if isinstance(config, ComposeConfig):
        raise InvalidInputError(_IS_FOR_DOCKER, source="a ComposeConfig")
    if isinstance(config, NodeagentConfig):
        given, agent = config.spec, config.agent
        is_inline = isinstance(given, dict)
        spec = decode(Spec, given, base=os.getcwd()) if is_inline else _load(str(given))
    elif isinstance(config, str | None):
        spec, agent = Spec() if config is None else _load(config), ""
    else:
        problem = f"takes a spec file or a NodeagentConfig, not {type(config).__name__}"
        raise InvalidInputError(problem, field="sandbox")
    for key in spec.labels:
        if key.startswith(PREFIX):
            problem = f"starts with {PREFIX}, which the plug-in keeps for its own labels"
            raise InvalidInputError(problem, field=child_field("labels", key))
    agent = agent or os.environ.get(AGENT_VARIABLE, "")
    if agent and spec.ephemeral is None and not spec.workspace:
        spec = replace(spec, ephemeral=True)  # Or all samples would share the agent's workspace.
    return Template(spec, agent)


def _load(path: str) -> Spec:
    if is_dockerfile(path):
        raise InvalidInputError(_IS_FOR_DOCKER, source=path)
    try:
        return load(Spec, path)
    except InvalidInputError as error:
        if error.field == "services" or (is_compose_yaml(path) and os.path.isfile(path)):
            raise InvalidInputError(_IS_FOR_DOCKER, source=path) from None
        raise
