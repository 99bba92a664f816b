"""Does one job on standard input, in the working directory. The arguments say which.

split MAX_SIZE   copies the layers out of an image's archive, and describes the image
apply DIFF_ID    unpacks a layer of an image or of a snapshot
check DIFF_ID    only checks a layer's digest
"""

import errno
import os
import sys

from nodeagent.linux import privileges
from nodeagent.model.errors import quoted
from nodeagent.unpacker import changes, streams
from nodeagent.unpacker.layers import Tree
from nodeagent.unpacker.reporting import BadArchiveError, Meter, report

_FULL = (errno.ENOSPC, errno.EDQUOT)


def confine(umask: int) -> None:
    """Nothing can be imported after this."""
    os.chroot(".")
    privileges.drop_capabilities()
    os.umask(umask)


def split(max_size: str) -> dict[str, object]:
    # Only this job needs them, and the others run once for each layer.
    from nodeagent.unpacker.archive import Archive
    from nodeagent.unpacker.manifests import Chooser

    confine(0o077)
    archive = Archive(sys.stdin.buffer, Meter(), int(max_size))
    image = Chooser(archive).choose()
    description = image.description(archive.copy_out(image.layers))
    return {"image": description, "lengths": archive.lengths}


def apply(diff_id: str) -> dict[str, object]:
    confine(0)
    blob, meter = sys.stdin.buffer, Meter()
    total = os.fstat(blob.fileno()).st_size
    content = streams.Content(blob, lambda _: meter.progress(blob.tell(), total))
    is_of_image = not diff_id.startswith(changes.PREFIX)
    tree = Tree(content, meter) if is_of_image else changes.ChangedTree(content, meter)
    for entry in streams.entries_of(streams.open_tar(content)):
        try:
            tree.add(entry)
        except OSError as error:
            if not error.errno or error.errno in _FULL:
                raise
            problem = f"{quoted(entry.name)} cannot be unpacked: {error.strerror}"
            raise BadArchiveError(problem) from None
    _require_digest(content, diff_id)
    root_home = tree.root_home() if isinstance(tree, Tree) else ""
    tree.finish()
    return {"size": meter.size, "root_home": root_home}


def check(diff_id: str) -> dict[str, object]:
    confine(0o077)
    _require_digest(streams.Content(sys.stdin.buffer, lambda _: None), diff_id)
    return {}


def _require_digest(content: streams.Content, diff_id: str) -> None:
    if content.digest() != diff_id.removeprefix(changes.PREFIX):
        raise BadArchiveError(f"the layer {diff_id} does not match its digest")


try:
    report(result={"split": split, "apply": apply, "check": check}[sys.argv[1]](sys.argv[2]))
except BadArchiveError as error:
    report(error=str(error))
except (*streams.DAMAGE, MemoryError, RecursionError, OverflowError, ValueError) as error:
    report(error=f"it is cut short or damaged ({str(error)[:200] or 'it takes too much memory'})")
except OSError as error:
    if error.errno:
        report(error=f"it cannot be unpacked: {error.strerror}", is_full=error.errno in _FULL)
    else:
        report(error=f"it is cut short or damaged ({error})")
