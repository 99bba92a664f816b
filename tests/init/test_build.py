"""Compiling init."""

import os
import subprocess
import sys

import pytest

from nodeagent.init.build import compile_init
from tests.rigs.inits import with_init


def test_it_is_static_and_a_warning_fails_the_build(tmp_path):
    compile_init(tmp_path / "init")
    headers = subprocess.run(["readelf", "-l", tmp_path / "init"], capture_output=True, check=True)
    assert (b"LOAD" in headers.stdout, b"INTERP" in headers.stdout) == (True, False)
    (source := tmp_path / "careless.c").write_text("int main(void) { int unused; }")
    with pytest.raises(SystemExit, match="failed, as it says above"):
        compile_init(tmp_path / "careless", sources=[source])


def test_a_wheel_built_with_no_compiler_says_what_to_install(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    env = os.environ | {"PATH": str(tmp_path), "CC": ""}
    result = subprocess.run(build, env=env, capture_output=True, text=True, check=False)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "cannot run cc" in result.stderr
    assert "apt-get install gcc libc6-dev" in result.stderr


def test_a_node_whose_init_was_not_built_says_so(root):
    refused = root.cli("serve", before=with_init(root.home / "absent"))
    assert (refused.returncode, "has not been built" in refused.stderr) == (1, True)
