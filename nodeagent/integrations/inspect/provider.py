"""The hooks that Inspect calls as a run, a task or a sample starts and ends."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from inspect_ai.util import SandboxEnvironment, sandboxenv
from pydantic import BaseModel

from nodeagent.integrations.inspect.config import NodeagentConfig

if TYPE_CHECKING:
    from nodeagent.integrations.inspect.run import Run

_DOCKER_FILES = [
    "compose.yaml",
    "compose.yml",
    "docker-compose.yaml",
    "docker-compose.yml",
    "Dockerfile",
]


@sandboxenv(name="nodeagent")
class NodeagentProvider(SandboxEnvironment):
    """This is the sandbox type. Each sample gets an instance of `NodeagentEnvironment`."""

    @classmethod
    def config_files(cls) -> list[str]:
        """Docker's are listed to be refused, or their task would run without what they install."""
        return ["nodeagent.yaml", "nodeagent.yml", *_DOCKER_FILES]

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return False

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        """Reads a config from a log, or one that a task gave as a mapping, which may be a spec."""
        if config.keys() & NodeagentConfig.model_fields.keys():
            return NodeagentConfig(**config)
        return NodeagentConfig(spec=config)

    @classmethod
    def default_concurrency(cls) -> int | None:
        """There is no bound here, since the node knows its room and queues the rest."""
        return None

    @classmethod
    async def task_init(cls, task_name: str, config: BaseModel | str | None) -> None:
        with _whole_message():
            await _run().begin_task(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: BaseModel | str | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        sample = str(metadata.get("__sample_id__", ""))
        with _whole_message():
            return {"default": await _run().begin_sample(config, task_name, sample)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: BaseModel | str | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for each in environments.values():
            await _run().end_sample(each)

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: BaseModel | str | None, cleanup: bool
    ) -> None:
        await _run().end_task(cleanup=cleanup)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        from nodeagent.integrations.inspect.cleanup import clean_up

        await clean_up(id)


@contextlib.contextmanager
def _whole_message() -> Iterator[None]:
    """Inspect logs only an error's `message`, which would leave out the file and the key."""
    from nodeagent.model.errors import NodeagentError

    try:
        yield
    except NodeagentError as error:
        error.message, error.source, error.field = str(error), "", ""
        raise


def _run() -> "Run":
    try:
        from nodeagent.integrations.inspect.run import Run
    except ImportError as error:
        if (error.name or "").startswith("inspect_ai"):
            error.add_note("This Inspect is too old for nodeagent; install the extra `inspect`.")
        raise
    return Run.current()
