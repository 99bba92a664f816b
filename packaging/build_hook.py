"""Has hatchling compile init into the wheel, which is then for one architecture alone."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PROGRAM = "nodeagent/init/nodeagent-init"


class CompileInit(BuildHookInterface[Any]):
    """The build hook that pyproject.toml names."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(f"{self.root}/nodeagent/init/build.py")
        build["compile_init"](Path(self.root, PROGRAM))
        build_data["artifacts"].append(f"/{PROGRAM}")
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
