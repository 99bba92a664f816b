# For programs that start bubblewrap themselves, as some harnesses and browsers do.
#
# It is weaker than the default profile: in a user namespace of its own a process holds
# capabilities, and so reaches kernel code (mounts, network configuration) that is otherwise root's.
# It gains no file or network that the sandbox lacks. It can use up the host's terminals and its
# contexts for asynchronous I/O.
extends: default
tier: trusted
user_namespaces: true

allow: [
  mount, umount2, pivot_root, chroot, setns, sethostname,
  open_tree, move_mount, mount_setattr,
  io_setup, io_destroy, io_submit, io_cancel, io_getevents, io_pgetevents,
]

# Debian's bubblewrap 0.12 does not start without openat2. But a filter cannot see its mode, so it
# can create a setuid file. That is inert in the temporary directories, which are nosuid and are
# discarded. In a host workspace it would be live, so there the call stays refused.
allow_without_host_workspace: [openat2]

guards:
  namespaces: []
  mounts: []

  # With those capabilities a process could give a workspace file a capability that holds on the
  # host. A filter cannot read the attribute's name, so no attribute can be set.
  file capabilities:
    - calls: [setxattr, lsetxattr, fsetxattr]
      error: EOPNOTSUPP
