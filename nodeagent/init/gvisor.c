// What init must set up on gVisor, and bubblewrap does for it elsewhere.
#include "init.h"

#include <err.h>
#include <ftw.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static struct sock_fprog root_filter;

static bool write_text(const char *path, const char *text) {
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    bool is_written = fd >= 0 && write(fd, text, strlen(text)) > 0;
    close(fd);
    return is_written;
}

static bool drop_bounding_set(int kept) {
    for (int capability = 0; prctl(PR_CAPBSET_READ, capability, 0, 0, 0) >= 0; capability++)
        if (capability != kept && prctl(PR_CAPBSET_DROP, capability, 0, 0, 0))
            return false;
    return errno == EINVAL;
}

// gVisor lets a process kill PID 1. A signal is allowed by its target's real and saved uids, so
// those are init's own. With the workload's as its effective uid, init needs no capability to
// signal commands or to give a child that uid, and it keeps none.
static void take_own_uid(uid_t own, uid_t workload) {
    if (!drop_bounding_set(-1) || setgroups(0, NULL) || setresgid(workload, workload, workload) ||
        setresuid(own, workload, own))
        err(EXIT_FAILURE, "cannot give up its privileges");
}

// gVisor's own root is runsc on the host. So the workload keeps the uid that it has in gVisor, and
// a user namespace within gVisor shows that as another. Shown as root, it keeps one capability.
static void appear_as(uid_t shown, uid_t workload) {
    char map[32];
    snprintf(map, sizeof map, "%u %u 1", shown, workload);
    unsigned kept = shown ? 0 : 1 << CAP_DAC_OVERRIDE;
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2] = {{kept, kept, 0}};
    if (prctl(PR_SET_DUMPABLE, 1, 0, 0, 0) || unshare(CLONE_NEWUSER) ||
        !write_text("/proc/self/uid_map", map) || !write_text("/proc/self/gid_map", map) ||
        !drop_bounding_set(shown ? -1 : CAP_DAC_OVERRIDE) || syscall(SYS_capset, &header, sets))
        err(EXIT_FAILURE, "cannot enter a user namespace");
}

static uid_t new_owner;

static int give_away(const char *path, const struct stat *found, int kind, struct FTW *place) {
    (void)found, (void)kind, (void)place;
    if (lchown(path, new_owner, new_owner) && errno != EROFS)
        return FTW_STOP;
    return strcmp(path, "/dev/shm") ? FTW_CONTINUE : FTW_SKIP_SUBTREE;  // It may hold mounts.
}

// A workload that has gVisor's uid 0 would own these, and through /proc/1/fd what init inherited.
static void take_roots_files(uid_t own) {
    new_owner = own;
    for (int fd = 0; fd <= STARTUP; fd++)
        if (fchown(fd, own, own))
            err(EXIT_FAILURE, "cannot hide descriptor %d", fd);
    int how = FTW_PHYS | FTW_ACTIONRETVAL;
    if (nftw("/dev", give_away, 8, how) || nftw("/sys/fs/cgroup", give_away, 8, how))
        err(EXIT_FAILURE, "cannot take gVisor's own files from its root");
}

static void read_root_filter(const char *hex) {
    size_t size = strlen(hex) / 2;
    unsigned char *bytes = checked(malloc(size));
    for (size_t i = 0; i < size; i++)
        bytes[i] = strtoul((char[]){hex[2 * i], hex[2 * i + 1], '\0'}, NULL, 16);
    root_filter = (struct sock_fprog){size / sizeof *root_filter.filter, (void *)bytes};
}

// The arguments are OWN_UID WORKLOAD_UID SHOWN_UID ROOT_FILTER [PATH TEXT]...
// The filter is in hexadecimal, and may be empty.
void set_up_gvisor(char **arguments) {
    uid_t own = atoi(arguments[0]), workload = atoi(arguments[1]), shown = atoi(arguments[2]);
    for (char **file = arguments + 4; *file; file += 2)
        write_text(file[0], file[1]);  // It only informs, so a release that lacks it still runs.
    if (chmod("/sys/fs/cgroup", 0555) && errno != EROFS)  // It is a tmpfs with no size.
        err(EXIT_FAILURE, "cannot close /sys/fs/cgroup");
    if (!workload)
        take_roots_files(own);
    take_own_uid(own, workload);
    if (*arguments[3])
        read_root_filter(arguments[3]);
    if (!shown || shown != workload)
        appear_as(shown, workload);
}

// It fakes changes of uid, so each child loads it once it has made its own.
bool load_root_filter(void) {
    return !root_filter.len || !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &root_filter, 0, 0);
}
