import subprocess
from pathlib import Path

import pytest

from tests.rigs.accounts import NODEAGENT
from tests.rigs.needs import need_program

pytestmark = pytest.mark.manifests


def test_systemd_understands_every_line_of_the_unit(tmp_path):
    need_program("systemd-analyze")
    shipped = Path("packaging/nodeagent.service").read_text()

    def complaints(text):
        unit = tmp_path / "nodeagent.service"
        unit.write_text(text.replace("/opt/nodeagent/bin/nodeagent", NODEAGENT))
        done = subprocess.run(
            ["systemd-analyze", "verify", unit], capture_output=True, text=True, check=False
        )
        # It also reads the machine's own units.
        return [line for line in done.stderr.splitlines() if unit.name in line]

    assert complaints(shipped) == []
    assert complaints(shipped.replace("Delegate=", "Delegates="))
