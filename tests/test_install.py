import json
from pathlib import Path

import pytest

from tests.rigs.needs import cannot_run

pytestmark = pytest.mark.install


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_does_the_main_job_outside_the_checkout(anyone, origin, way):
    venv = Path(".cache/installs", way).resolve()
    if not venv.exists():
        cannot_run("nothing is installed; use ./dev test install")
    where = "import nodeagent; print(nodeagent.__file__)"
    assert anyone.cli("-c", where, program=venv / "bin/python").stdout.startswith(str(venv))
    config = anyone.file(
        anyone.directory() / "c", {"network": {"hosts": {"api.test": "127.0.0.1"}}}
    )
    result = anyone.cli(
        *("--config", config, "run", "--json", "--allow", f"api.test:{origin.port}"),
        *("--", "curl", origin.url(), origin.url("other.test")),
        program=venv / "bin/nodeagent",
    )
    assert [each["verdict"] for each in json.loads(result.stdout)["egress"]] == ["allow", "deny"]
    assert origin.connections == 1
