"""The unpacker is the process that unpacks an image, shut in the new root with no capability.

It reads the archive on standard input, and writes JSON lines: `progress`, then `image` or `error`.
It is built on `tarfile`, since no library reads both OCI and `docker save` archives and also names
what it refuses.

    __main__.py   confines the process, and reports to the supervisor
    archive.py    finds the config and the layers, and checks their digests
    layers.py     applies a layer's entries to the root directory
"""
