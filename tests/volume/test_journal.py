"""tests/nfs fills a real NFS volume. Here a failed sync drops its lines, as it does there."""

import errno
import os

import pytest

from nodeagent.supervisor.volume.journal import Appender


@pytest.mark.parametrize("is_a_hole_left", [False, True])
def test_lines_that_a_failed_sync_dropped_are_put_back_before_any_more(
    tmp_path, monkeypatch, is_a_hole_left
):
    def drop(fd):
        size = os.fstat(fd).st_size
        os.ftruncate(fd, len(b"first\n"))
        if is_a_hole_left:
            os.ftruncate(fd, size)
        raise OSError(errno.ENOSPC, "full")

    (path := tmp_path / "rows").touch()
    (appender := Appender(path)).append(b"first\n")
    appender.write(b"second\n")
    with monkeypatch.context() as full:
        full.setattr(os, "fdatasync", drop)
        for refused in (appender.sync, lambda: appender.write(b"refused\n")):
            with pytest.raises(OSError, match="full"):
                refused()
    appender.append(b"third\n")
    appender.close()
    assert path.read_bytes() == b"first\nsecond\nthird\n"
