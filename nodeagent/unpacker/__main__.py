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


def say(**line: object) -> None:
    print(json.dumps(line), flush=True)


def unpack(max_size: int) -> None:
    archive, tree, said_at = Archive(sys.stdin.buffer), Tree(max_size), 0.0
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
                if time.monotonic() - said_at > 0.1:
                    said_at = time.monotonic()
                    say(
                        progress=[
                            sum(each.size for each in archive.layers[:number]) + position(),
                            total,
                        ]
                    )
        tree.end_layer()
    os.makedirs(archive.cwd or "/", 0o755, exist_ok=True)
    syscalls.syncfs(os.open("/", os.O_RDONLY))
    say(image=archive.description | {"size_bytes": tree.size})


try:
    unpack(int(sys.argv[1]))
except BadArchiveError as error:
    say(error=str(error))
except (tarfile.TarError, EOFError, zlib.error, MemoryError, RecursionError, ValueError) as error:
    say(error=f"it is cut short or damaged ({str(error) or 'it takes too much memory'})")
except OSError as error:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    say(error=f"it cannot be unpacked: {error}", is_full=is_full)
