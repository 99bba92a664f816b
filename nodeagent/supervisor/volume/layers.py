"""Stores each layer's blob once, under the digest of its decompressed bytes.

An image holds a hard link to each of its blobs, and so does the volume's store, through which a
later import finds it. So a blob's link count tells whether anything names it, with no lock. An
image never depends on the store: a race with `collect` can only cost some sharing.
"""

import contextlib
import errno
import filecmp
import os
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from nodeagent.supervisor.volume import writes
from nodeagent.supervisor.volume.layout import Layout

DIRECTORY = "layers"
OF_CHANGES = ".tar.zst"
"""The blob of a layer that was packed from a sandbox's files has a name that ends so."""
_BLOCK = 4096


def blob(image: Path, diff_id: str) -> Path:
    suffix = "" if diff_id.startswith("sha256:") else OF_CHANGES
    return image / DIRECTORY / (diff_id.rpartition(":")[2] + suffix)


def open_blob(image: Path, diff_id: str) -> IO[bytes]:
    return blob(image, diff_id).open("rb")


def offer(layout: Layout, own: Path) -> Path | None:
    """Puts a checked blob in the store. If one is there already, returns a link to that instead."""
    writes.make_directories(layout.layers)
    try:
        os.link(own, layout.layers / own.name)
    except FileExistsError:
        try:
            os.link(layout.layers / own.name, stored := own.with_suffix(".stored"))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE, errno.EMLINK):
                raise
        else:
            return stored
    return None


def are_identical(own: Path, stored: Path) -> bool:
    return filecmp.cmp(own, stored, shallow=False)


def adopt(own: Path, stored: Path) -> None:
    """Has the image use the store's blob in place of its own."""
    stored.replace(own)
    stored.unlink(missing_ok=True)  # Renaming does nothing if both are one file.


def supplant(layout: Layout, own: Path, stored: Path) -> None:
    """Has the store use the image's blob in place of its own, which is unfit."""
    stored.unlink()
    os.link(own, stored)
    stored.replace(layout.layers / own.name)


def collect(layout: Layout) -> None:
    """Removes the blobs that no image or snapshot names."""
    for name in writes.names_in(layout.layers):
        with contextlib.suppress(OSError):  # Another node was first. NFS then says ESTALE.
            if (layout.layers / name).stat().st_nlink == 1:
                (layout.layers / name).unlink()


def size_of(images: Iterable[Path]) -> int:
    """Sums up those images' directories. A blob that several of them share counts once."""
    sizes = {}
    for image in images:
        with contextlib.suppress(FileNotFoundError):
            for found in map(os.stat, [*image.glob("*.json"), *(image / DIRECTORY).iterdir()]):
                sizes[found.st_ino] = in_blocks(found.st_size)
    return sum(sizes.values())


def in_blocks(size: int) -> int:
    return size + -size % _BLOCK
