"""Unpacks standard input into the working directory. The argument is the size limit in bytes."""

import errno
import json
import os
import sys
import tarfile
import time
import zlib

from nodeagent.linux import privileges, syscalls
from nodeagent.unpacker.archive import Archive, BadArchiveError
from nodeagent.unpacker.layers import Tree


def report(**line: object) -> None:
    print(json.dumps(line), flush=True)


def unpack(max_size: int) -> None:
    archive, tree, reported_at = Archive(sys.stdin.buffer), Tree(max_size), 0.0
    os.chroot(".")
    privileges.drop_capabilities()
    os.umask(0)
    os.chmod("/", 0o755)
    total = sum(layer.size for layer in archive.layers)
    for number, layer in enumerate(archive.layers):
        with archive.opened(layer) as (entries, position):
            for entry in entries:
                tree.add(entries, entry)
                entries.members.clear()  # type: ignore[attr-defined]
                if time.monotonic() - reported_at > 0.1:
                    reported_at = time.monotonic()
                    done = sum(each.size for each in archive.layers[:number]) + position()
                    report(progress=[done, total])
        tree.end_layer()
    os.makedirs(archive.cwd or "/", 0o755, exist_ok=True)
    syscalls.syncfs(os.open("/", os.O_RDONLY))
    report(image=archive.description | {"size_bytes": tree.size})


try:
    unpack(int(sys.argv[1]))
except BadArchiveError as error:
    report(error=str(error))
except (tarfile.TarError, EOFError, zlib.error, MemoryError, RecursionError, ValueError) as error:
    report(error=f"it is cut short or damaged ({str(error) or 'it takes too much memory'})")
except OSError as error:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    report(error=f"it cannot be unpacked: {error}", is_full=is_full)
