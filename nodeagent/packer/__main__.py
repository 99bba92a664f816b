"""Does one job on each tree that arrives on standard input. The first argument says which.

layer    stores what has changed as a layer, and reports each layer's id and unpacked size
export   writes the members of a plain archive
list     writes a line of JSON for each path that differs from the base
patch    writes a patch against the base

The second argument is the namespace of an overlay's attributes: `trusted` or `user`. Each tree is
one message: the JSON of a `TreeRequest`, with its directory, its output and its upper layers.
"""

import contextlib
import errno
import json
import os
import posixpath
import socket
import sys
from collections.abc import Callable, Iterator
from typing import IO

from nodeagent.ipc.packer import FIRST_VIEW_FD, MAX_MESSAGE, MAX_UPPERS, TreeRequest
from nodeagent.linux import privileges
from nodeagent.linux.syscalls import CAP_DAC_READ_SEARCH
from nodeagent.packer import archive, comparing, marks
from nodeagent.packer.walking import Tree, reading
from nodeagent.unpacker.reporting import BadArchiveError, Meter, report

_meter = Meter()


def layer(request: TreeRequest, tree: Tree, output: IO[bytes]) -> tuple[str, int]:
    return archive.write_layer(tree, output, _meter)


def export(request: TreeRequest, tree: Tree, output: IO[bytes]) -> None:
    members = archive.Archive(output.write, f"{request.at}/")
    for visit in tree.visits():
        members.add(visit)


def list_(request: TreeRequest, tree: Tree, output: IO[bytes]) -> None:
    for visit in comparing.differences(tree, {*request.own_directories}):
        modes = [file.status.st_mode if file else 0 for file in (visit.before, visit.now)]
        output.write(json.dumps([posixpath.join(request.at, visit.path), *modes]).encode() + b"\n")


def patch(request: TreeRequest, tree: Tree, output: IO[bytes]) -> None:
    from nodeagent.packer import patches  # Only this job needs difflib.

    for visit in comparing.differences(tree, {*request.own_directories}):
        path = posixpath.join(request.at, visit.path)
        is_the_one = path == request.relative_to
        name = (
            posixpath.basename(path) if is_the_one else posixpath.relpath(path, request.relative_to)
        )
        with reading(path), contextlib.suppress(FileNotFoundError):
            output.writelines(patches.patch(name, visit.before, visit.now, binary=request.binary))


def _trees(is_marked: Callable[[int], bool]) -> Iterator[tuple[TreeRequest, Tree, IO[bytes]]]:
    requests = socket.socket(fileno=sys.stdin.fileno())
    while (received := socket.recv_fds(requests, MAX_MESSAGE, 2 + MAX_UPPERS))[0]:
        request, (directory, output, *uppers) = TreeRequest(*json.loads(received[0])), received[1]
        with contextlib.ExitStack() as held:

            def listable(fd: int, held: contextlib.ExitStack = held) -> int:
                """What arrives is only a path, since the supervisor may not be let in."""
                held.callback(os.close, opened := os.open(".", os.O_RDONLY, dir_fd=fd))
                os.close(fd)
                return opened

            with reading(request.at):
                tree = Tree(
                    listable(directory),
                    None if request.base is None else listable(FIRST_VIEW_FD + request.base),
                    [*map(listable, uppers)] or None,
                    is_marked,
                    {*request.skipped},
                    request.only,
                )
            yield request, tree, held.enter_context(open(output, "wb"))


def _work(job: str, namespace: str) -> list[object]:
    is_marked = marks.start_trusted_reader() if namespace == "trusted" else marks.is_marked
    privileges.keep_only(CAP_DAC_READ_SEARCH)
    work: Callable[..., object] = {"layer": layer, "export": export, "patch": patch}.get(job, list_)
    results = []
    for request, tree, output in _trees(is_marked):
        try:
            results.append(work(request, tree, output))
        except BadArchiveError as error:
            raise BadArchiveError(f"in {request.at}, {error}") from None
    return results


try:
    report(result={"layers": [*filter(None, _work(*sys.argv[1:]))]})
except BadArchiveError as error:
    report(error=str(error))
except MemoryError:
    report(error="its names take too much memory")
except OSError as error:
    report(error=error.strerror, is_full=error.errno in (errno.ENOSPC, errno.EDQUOT))
