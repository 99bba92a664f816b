"""`./dev lint` runs `buf breaking` against each released proto. This shows that the check works."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

BUF = Path(sys.executable).with_name("buf")
RELEASED = Path(__file__).with_name("0.1.0") / "proto.binpb"
FIELD = "string reason = 1;"


@pytest.mark.parametrize(
    ("replacement", "complaint"),
    [
        (f"{FIELD} string added = 999;", None),
        ("", 'field "1" with name "reason" on message "HaltRequest" was deleted'),
        ("reserved 1;", 'field "1" with name "reason" on message "HaltRequest" was deleted'),
        ("string why = 1;", 'changed name from "reason" to "why"'),
    ],
)
def test_a_field_may_be_added_but_not_removed_or_renamed(tmp_path, replacement, complaint):
    proto = shutil.copytree("proto", tmp_path / "proto")
    path = proto / "nodeagent/v1/node.proto"
    before, start, rest = path.read_text().partition("message HaltRequest {")
    assert FIELD in rest.partition("}")[0]
    path.write_text(before + start + rest.replace(FIELD, replacement, 1))
    command = [BUF, "breaking", proto, "--against", RELEASED]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if complaint:
        assert (result.returncode, complaint in result.stdout) == (100, True), result
    else:
        assert result.returncode == 0, result
