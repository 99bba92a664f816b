# The profile of the standard tier: ordinary development work, and no new namespaces.
#
# Every profile also gets what no profile can change: its own namespaces, no capabilities,
# no_new_privs, a generated /etc with the trust stores, /proc, a minimal /dev, and the temporary
# directories.

# The strongest tier that this profile is fit for.
tier: standard

# Whether the sandbox may make user namespaces. When false the kernel's own limit forbids them, as
# a second line behind the filter below.
user_namespaces: false

# Paths of the node that are shown read-only, at the same place. A * matches within a name, a
# missing path is passed over, and a link into /usr stays a link. Each of the others costs a launch
# a mount, so list only what a program needs.
#
# List nothing that can hold a secret. Left out on purpose are /etc/ssl/private, /etc/pip.conf,
# /etc/npmrc, /etc/gitconfig, Maven's settings.xml, Java's jmxremote.password and net.properties,
# Chromium's keys and flags, php.ini, R's Renviron.site and Rprofile.site, and /etc/postgresql.
system:
  - /usr
  - /bin
  - /sbin
  - /lib
  - /lib64
  - /etc/alternatives       # awk, cc and java are links through here
  - /etc/ld.so.cache
  - /etc/os-release
  - /etc/debian_version
  - /etc/protocols
  - /etc/services
  - /etc/mime.types
  - /etc/manpath.config
  - /etc/groff
  - /etc/ssl/openssl.cnf
  - /etc/fonts
  - /var/cache/fontconfig   # or else each sandbox reads every font

  # Debian keeps these parts of its packages outside /usr.
  - /etc/java-*-openjdk/security
  - /etc/java-*-openjdk/jvm-*.cfg
  - /etc/java-*-openjdk/logging.properties
  - /etc/java-*-openjdk/management/management.properties
  - /etc/java-*-openjdk/jfr
  - /etc/maven/m2.conf
  - /etc/maven/logging
  - /etc/groovy
  - /etc/chromium.d/README  # its wrapper fails if the directory is empty
  - /etc/php/*/cli/conf.d
  - /etc/php/*/mods-available
  - /etc/R/ldpaths
  - /etc/R/Makeconf
  - /etc/R/Renviron
  - /var/lib/gems
  - /etc/matplotlibrc
  - /etc/ImageMagick-*
  - /etc/papersize
  - /var/lib/ghostscript
  - /etc/texmf
  - /var/lib/texmf

# The system calls that are allowed. Any other answers ENOSYS, as on an older kernel, so that the C
# library falls back. That is how clone3 and openat2 are handled, whose arguments lie in memory
# where a filter cannot read them. A call of another architecture kills the process. Names that
# this machine's architecture or libseccomp lacks are passed over.
#
# io_setup and its family are left out on purpose. They draw on one pool for the whole host,
# fs.aio-max-nr, which no namespace or cgroup divides.
allow: [
  # Descriptors
  read, readv, pread64, preadv, preadv2, write, writev, pwrite64, pwritev, pwritev2, lseek,
  open, openat, creat, close, close_range, dup, dup2, dup3, fcntl, flock, ioctl, pipe, pipe2,
  sendfile, splice, tee, copy_file_range, readahead, fadvise64, fallocate,
  fsync, fdatasync, sync, syncfs, sync_file_range, truncate, ftruncate,

  # Files and directories
  stat, lstat, fstat, newfstatat, statx, statfs, fstatfs, access, faccessat, faccessat2,
  getdents, getdents64, getcwd, chdir, fchdir, mkdir, mkdirat, rmdir, mknod, mknodat,
  link, linkat, symlink, symlinkat, readlink, readlinkat, unlink, unlinkat,
  rename, renameat, renameat2, umask, chmod, fchmod, fchmodat, fchmodat2,
  chown, fchown, lchown, fchownat, utime, utimes, futimesat, utimensat,
  getxattr, lgetxattr, fgetxattr, listxattr, llistxattr, flistxattr,
  setxattr, lsetxattr, fsetxattr, removexattr, lremovexattr, fremovexattr,

  # Waiting
  poll, ppoll, select, pselect6, epoll_create, epoll_create1, epoll_ctl, epoll_wait, epoll_pwait,
  epoll_pwait2, eventfd, eventfd2, inotify_init, inotify_init1, inotify_add_watch,
  inotify_rm_watch, futex, futex_waitv, get_robust_list, set_robust_list, pause, restart_syscall,

  # Memory
  brk, mmap, munmap, mremap, mprotect, madvise, mincore, msync, membarrier, memfd_create,
  mlock, mlock2, munlock, mlockall, munlockall, pkey_alloc, pkey_free, pkey_mprotect,
  get_mempolicy, mseal, map_shadow_stack,

  # Processes and threads
  clone, fork, vfork, execve, execveat, exit, exit_group, wait4, waitid, unshare,
  getpid, getppid, gettid, getpgid, getpgrp, setpgid, getsid, setsid, set_tid_address, rseq,
  arch_prctl, prctl, personality, pidfd_open, getrlimit, setrlimit, prlimit64, getrusage,

  # Debuggers, which reach only the sandbox's own processes
  ptrace, process_vm_readv, process_vm_writev,

  # Identity, which has one possible value
  getuid, geteuid, getresuid, getgid, getegid, getresgid, getgroups, capget, capset,
  setuid, setreuid, setresuid, setfsuid, setgid, setregid, setresgid, setfsgid, setgroups,

  # Scheduling
  sched_yield, sched_getaffinity, sched_setaffinity, sched_getattr, sched_setattr,
  sched_getparam, sched_setparam, sched_getscheduler, sched_setscheduler,
  sched_get_priority_max, sched_get_priority_min, sched_rr_get_interval,
  getpriority, setpriority, ioprio_get, ioprio_set, getcpu,

  # Signals
  kill, tkill, tgkill, pidfd_send_signal, rt_sigaction, rt_sigprocmask, rt_sigpending,
  rt_sigqueueinfo, rt_tgsigqueueinfo, rt_sigreturn, rt_sigsuspend, rt_sigtimedwait,
  sigaltstack, signalfd, signalfd4,

  # Time
  time, times, gettimeofday, clock_gettime, clock_getres, clock_nanosleep, nanosleep, alarm,
  getitimer, setitimer, timer_create, timer_delete, timer_getoverrun, timer_gettime,
  timer_settime, timerfd_create, timerfd_gettime, timerfd_settime,

  # Sockets
  socket, socketpair, bind, listen, accept, accept4, connect, shutdown, getsockname, getpeername,
  getsockopt, setsockopt, sendto, sendmsg, sendmmsg, recvfrom, recvmsg, recvmmsg,

  # System V and POSIX IPC, within the sandbox's IPC namespace
  shmget, shmat, shmdt, shmctl, semget, semop, semtimedop, semctl, msgget, msgsnd, msgrcv, msgctl,
  mq_open, mq_unlink, mq_timedsend, mq_timedreceive, mq_notify, mq_getsetattr,

  # The machine, and ways for a program to confine itself further
  uname, sysinfo, getrandom, seccomp,
  landlock_create_ruleset, landlock_add_rule, landlock_restrict_self,
]

# Exceptions to the list above, in named groups that another profile can replace. A call fails with
# `error` (EPERM unless given) when every condition holds. Arguments count from 0.
guards:
  # A file in a host workspace belongs to that directory's owner, who may be root, and the host
  # does not mount it nosuid.
  setuid files:
    - calls: [chmod, fchmod, creat, mknod]
      when: [{argument: 1, has_any: [S_ISUID, S_ISGID]}]
    - calls: [fchmodat, fchmodat2, mknodat]
      when: [{argument: 2, has_any: [S_ISUID, S_ISGID]}]
    - calls: [open]
      when:
        - {argument: 1, has_any: [O_CREAT, O_TMPFILE]}
        - {argument: 2, has_any: [S_ISUID, S_ISGID]}
    - calls: [openat]
      when:
        - {argument: 2, has_any: [O_CREAT, O_TMPFILE]}
        - {argument: 3, has_any: [S_ISUID, S_ISGID]}

  # Linux lets no signal from inside kill init, but a process of the same uid could lower its limits
  # until the kernel does.
  limits of init:
    - calls: [prlimit64]
      when: [{argument: 0, is_any: [INIT_PID]}]

  # While one of these waits on a socket or a terminal, it holds the lock of the pipe at its other
  # end, and the supervisor would hang as soon as it touched that pipe. With an offset they work on
  # files alone. Programs take EINVAL to mean that they must read and write instead.
  splicing a stream:
    - calls: [splice]
      when: [{argument: 1, is_any: [NO_OFFSET]}, {argument: 3, is_any: [NO_OFFSET]}]
      error: EINVAL
    - calls: [sendfile]
      when: [{argument: 2, is_any: [NO_OFFSET]}]
      error: EINVAL

  # These type into a terminal.
  terminal input:
    - calls: [ioctl]
      when: [{argument: 1, is_any: [TIOCSTI, TIOCLINUX]}]

  # A network namespace does not confine vsock, and the rarer families load kernel modules.
  socket families:
    - calls: [socket, socketpair]
      when: [{argument: 0, is_none: [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK]}]
      error: EAFNOSUPPORT
    - calls: [socket]
      when:
        - {argument: 0, is_any: [AF_NETLINK]}
        - {argument: 2, is_none: [NETLINK_ROUTE]}
      error: EAFNOSUPPORT

  namespaces:
    - calls: [clone, unshare]
      when:
        - argument: 0
          has_any: [CLONE_NEWUSER, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWNET, CLONE_NEWIPC,
                    CLONE_NEWUTS, CLONE_NEWCGROUP]

  # These are not on the list. They answer EPERM only so that a tool says "not permitted".
  mounts:
    - calls: [mount, umount2, pivot_root, chroot, setns]
  kernel interfaces:
    - calls: [add_key, request_key, keyctl, bpf, perf_event_open, userfaultfd, open_by_handle_at,
              io_uring_setup, io_uring_enter, io_uring_register, init_module, finit_module,
              delete_module, kexec_load, kexec_file_load, syslog, reboot, swapon, swapoff]
