"""Filesystems of a test's own. ./dev test gives the tests a mount namespace."""

import contextlib
import subprocess


@contextlib.contextmanager
def mounted(account, filesystem, options="rw"):
    path = account.directory()
    subprocess.run(["mount", "-t", filesystem, "-o", options, filesystem, path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def fill(path):
    """Leaves no byte free on its filesystem."""
    with contextlib.suppress(OSError), path.open("wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass
