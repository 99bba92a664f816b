"""The copy of init in memory, which all sandboxes share."""

import os
import subprocess

import pytest

from nodeagent.linux.channel import memfd_with
from nodeagent.supervisor.processes.init_program import init_program
from tests.rigs.accounts import ORDINARY_UID


def can_read(fd):
    command = ["head", "-c1", f"/proc/self/fd/{fd}"]
    result = subprocess.run(
        command, pass_fds=[fd], user=ORDINARY_UID, capture_output=True, check=False
    )
    return result.returncode == 0


@pytest.fixture
def ordinary_memfd():
    yield (fd := memfd_with(b"text"))
    os.close(fd)


def test_a_sandboxs_uid_cannot_read_it(ordinary_memfd):
    assert (can_read(ordinary_memfd), can_read(init_program())) == (True, False)


def test_not_even_root_can_change_it(ordinary_memfd):
    def overwrite(fd):
        with open(f"/proc/self/fd/{fd}", "r+b") as file:
            file.write(b"x")

    overwrite(ordinary_memfd)
    with pytest.raises(PermissionError):
        overwrite(init_program())
