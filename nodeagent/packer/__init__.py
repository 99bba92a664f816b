"""The packer reads trees that sandboxes have written, for snapshots, diffs and exports.

It runs as the trees' owner, and can read past their modes but change nothing. It works from
descriptors and follows no link, so nothing in a tree can lead it elsewhere.

__main__.py   takes the job and its trees from the supervisor
walking.py    visits a tree, or only what an overlay's upper layers say has changed in it
marks.py      reads the attributes by which an overlay marks a directory
archive.py    writes what was visited as a tar archive
comparing.py  tells what differs from a base; patches.py writes that as a patch
"""
