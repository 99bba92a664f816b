"""The process that unpacks an image, shut in its new root directory and with no capability.

It reads the archive on standard input, and writes JSON lines: `progress`, then `image` or `error`.
archive.py finds and checks the layers, and layers.py applies one. No library does both for OCI and
`docker save` archives and also names what it refuses, so this is built on `tarfile`.
"""
