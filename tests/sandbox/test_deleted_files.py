"""The scan for deleted files, on processes of the test's own."""

import mmap
import os
import shutil
import subprocess

import pytest

from nodeagent.model.errors import LimitError
from nodeagent.supervisor.sandbox.limits import deleted_files


def test_a_running_program_counts_once_it_is_deleted(tmp_path):
    program, device = shutil.copy(shutil.which("sleep"), tmp_path), tmp_path.stat().st_dev
    size, null = os.stat(program).st_blocks * 512, subprocess.DEVNULL
    with subprocess.Popen([program, "999"], stdin=null, stdout=null, stderr=null) as process:
        try:
            assert deleted_files.size_held_by([process.pid], device) == 0
            os.unlink(program)
            assert deleted_files.size_held_by([process.pid], device) == size
            assert deleted_files.size_held_by([process.pid], device + 1) == 0
        finally:
            process.kill()


def test_a_file_that_is_held_in_two_ways_counts_once(tmp_path):
    def held():
        return deleted_files.size_held_by([os.getpid()], tmp_path.stat().st_dev)

    with open(tmp_path / "file", "w+b", buffering=0) as file:
        file.write(bytes(1 << 20))
        with mmap.mmap(file.fileno(), 4096):
            before = held()
            os.unlink(file.name)
            assert 1 << 20 <= held() - before < 2 << 20


@pytest.mark.parametrize("what", ["descriptors", "mappings"])
def test_a_scan_that_cannot_finish_fails(monkeypatch, what):
    assert deleted_files.size_held_by([os.getpid()], 0) == 0
    monkeypatch.setattr(deleted_files, f"MAX_{what.upper()}", 2)
    with pytest.raises(LimitError, match=f"more than 2 {what}"):
        deleted_files.size_held_by([os.getpid()], 0)
