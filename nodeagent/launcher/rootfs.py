"""A root filesystem: an image under an overlay, or a bare skeleton.

Mount points and generated files are made in the overlay's fresh upper layer, where they hide
whatever the image has in their place. So no one ever follows a link that the image chose.
"""

import os

from nodeagent.ipc.launcher import STAGE, STAGED_ROOT, STAGED_SCRATCH, Root, Step
from nodeagent.launcher.steps import step
from nodeagent.linux import syscalls

_SAFE = syscalls.MS_NOSUID | syscalls.MS_NODEV
_IMAGE = f"{STAGE}/image"
_UPPER, _WORK = f"{STAGED_SCRATCH}/upper", f"{STAGED_SCRATCH}/work"
_MAX_FILE = 64 * 1024 * 1024


def lay_out(root: Root, image: int | None, contents: list[int], uid: int | None) -> None:
    with step(Step.LAY_OUT_ROOT):
        os.mkdir(STAGED_ROOT)
        if image is None or root.image is None:
            syscalls.mount("tmpfs", STAGED_ROOT, _SAFE, "mode=755")
            _fill(STAGED_ROOT, root, contents)
            syscalls.mount("tmpfs", STAGED_ROOT, _SAFE | syscalls.MS_REMOUNT | syscalls.MS_RDONLY)
            return
        os.mkdir(_IMAGE)
        syscalls.move_mount(image, _IMAGE)
        os.mkdir(_WORK)
        _fill(_UPPER, root, contents)
        for directory, _, _ in os.walk(_UPPER) if uid else ():
            os.chown(directory, uid or 0, uid or 0)
    lower = ":".join(f"{_IMAGE}/{path}" for path in reversed(root.image.paths))
    options = f"lowerdir={lower},upperdir={_UPPER},workdir={_WORK}"
    with step(Step.MOUNT_OVERLAY, root.image.directory):
        syscalls.mount("overlay", STAGED_ROOT, _SAFE, options + ",userxattr" * (uid is None))


def _fill(top: str, root: Root, contents: list[int]) -> None:
    files = dict.fromkeys(root.empty_files) | dict(zip(root.files, contents, strict=True))
    for directory in {*root.directories, *map(os.path.dirname, (*files, *root.links))}:
        os.makedirs(top + directory, exist_ok=True)
    for path, content in files.items():
        with open(top + path, "xb", buffering=0) as file:
            if content is not None:
                os.sendfile(file.fileno(), content, 0, _MAX_FILE)
    for path, target in root.links.items():  # Last, so that nothing is made through one.
        os.symlink(target, top + path)
