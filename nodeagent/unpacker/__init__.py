"""The unpacker is the process that reads archives, shut in one directory with no capability.

It reads an image's archive or one layer on standard input, and talks to the supervisor in JSON
lines on standard output. It is built on `tarfile`, since no library reads both OCI and
`docker save` archives and also names what it refuses.

    __main__.py    confines the process, and does one of its jobs
    reporting.py   tells the supervisor of progress, and asks it for room
    streams.py     decompresses, hashes and reads tar streams
    archive.py     finds an archive's members, and copies out its layers
    manifests.py   chooses the image for this machine, and reads its config
    layers.py      applies the entries of an image's layer to the root directory
    changes.py     does the same for a layer that the packer has made of a sandbox's files
"""
