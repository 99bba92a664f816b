"""This package reads, writes and copies a live sandbox's files.

A child of init makes each system call, inside the sandbox and as its user. So no privileged process
follows a path that the workload could have written, and an image needs no program for it.

    calls.py           those system calls, as blocking methods
    session.py         the child and the thread that serve one call of the API
    operations.py      reads, writes, lists, moves and removes single files
    upload.py          serves an upload; writing.py writes each file, and unpacking.py reads a tree
    download.py        reads a file, and packs a tree
    browser_trust.py   uses the same calls to have Chromium trust the sandbox's roots
"""
