"""Images for root inside: one that holds BusyBox, and a real Debian."""

import io
import json
import shutil
import tarfile
from pathlib import Path

from tests.rigs.images import ARCHITECTURE, digest_of, tar_of
from tests.rigs.needs import cannot_run, need_program

DEBIAN = Path(__file__).parents[2] / ".cache/debian"


def layer_of(entries):
    """By name: bytes for a file, text for a link's target, or a number for a directory's mode."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, content in entries.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                entry.size, entry.mode = len(content), 0o755
            elif isinstance(content, str):
                entry.type, entry.linkname = tarfile.SYMTYPE, content
            else:
                entry.type, entry.mode = tarfile.DIRTYPE, content
            tar.addfile(entry, io.BytesIO(content) if entry.isfile() else None)
    return packed.getvalue()


def busybox():
    """Returns the entries of /usr/bin, with a static BusyBox and the links that tests use."""
    need_program("busybox")
    applets = [
        "sh",
        "cat",
        "ls",
        "id",
        "pwd",
        "readlink",
        "head",
        "sleep",
        "stat",
        "touch",
        "rm",
        "chmod",
        "cp",
        "find",
        "env",
        "mkdir",
        "dd",
    ]
    program = Path(shutil.which("busybox")).read_bytes()
    return {"usr/bin/busybox": program} | {f"usr/bin/{each}": "busybox" for each in applets}


def small_image():
    """Returns a layer with BusyBox, and a few files in /data for tests to change."""
    more = {f"usr/bin/{each}": "busybox" for each in ("mv", "ln", "rmdir", "true", "tail")}
    data = {"data/kept": b"kept\n", "data/old/file": b"old\n", "data/text": b"one\ntwo\n"}
    return layer_of(busybox() | more | data | {"bin": "usr/bin"})


def archive_of(layer, **config):
    """As `docker save` writes it, with no time spent on compression."""
    described = {"os": "linux", "architecture": ARCHITECTURE, "config": config}
    described["rootfs"] = {"diff_ids": [digest_of(layer)]}
    manifest = [{"Config": "config.json", "Layers": ["layer.tar"]}]
    files = {"config.json": described, "manifest.json": manifest}
    encoded = {name: json.dumps(content).encode() for name, content in files.items()}
    return tar_of(encoded | {"layer.tar": layer})


def stock(node, name, make_layer, **config):
    """Imports an image of one layer, unless the node has it."""
    if name not in {each.name for each in node.client.images()}:
        path = node.workspace() / "image.tar"
        path.write_bytes(archive_of(make_layer(), **config))
        node.client.import_image(path, name)
        path.unlink()
    return {"image": name}


def stock_debian(node):
    if not DEBIAN.is_dir():
        cannot_run("this needs the Debian image that `./dev test work` builds")
    return stock(node, "debian", (DEBIAN / "root.tar").read_bytes)
