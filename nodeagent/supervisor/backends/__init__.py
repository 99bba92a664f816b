"""This package has the backends. Each builds the box that a sandbox runs in, and starts init there.

protocol.py    what a backend must do, and the traits that it declares
registry.py    the backends, by name. Nothing outside this folder asks which one it has.
search.py      finds out which of them this host has
request.py     what a backend is asked to build
nesting.py     which of its mounts and guards the launcher makes beforehand
root_user.py   what root inside a sandbox has that the usual user lacks
jail.py        the built box, which is the same for all of them; handles.py has its descriptors
profiles.py    what a sandbox sees of the system, and seccomp.py its filters
bubblewrap/    namespaces and seccomp on the node's own kernel
gvisor/        a kernel of its own, in user space
"""
