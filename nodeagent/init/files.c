// Makes file calls for one caller, as the user of a sandbox or of an agent's files.
// So no privileged process ever follows a path that the workload could have written.
#include "init.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>

// A call's data is a file's bytes, or up to two paths that each end in a zero.
static char data[MAX_FILE_DATA + 2];
static struct {
    struct file_answer head;
    char data[MAX_FILE_DATA];
} answer;
static char unlink_at_exit[PATH_MAX];

static bool read_all(void *buffer, size_t length) {
    for (ssize_t count; length; length -= count, buffer = (char *)buffer + count)
        if ((count = read(STDIN_FILENO, buffer, length)) <= 0)
            return false;
    return true;
}

static bool write_all(int fd, const void *buffer, size_t length) {
    for (ssize_t count; length; length -= count, buffer = (const char *)buffer + count)
        if ((count = write(fd, buffer, length)) < 0)
            return false;
    return true;
}

static ssize_t with_data(ssize_t length) {
    answer.head.length = length > 0 ? length : 0;
    return length;
}

// Answers with the next names, each ending in a zero. Returns 0 at the directory's end.
static ssize_t list(int fd) {
    _Alignas(struct dirent64) char entries[8192];
    ssize_t length = getdents64(fd, entries, sizeof entries);
    char *end = answer.data;
    for (ssize_t offset = 0; offset < length;) {
        const struct dirent64 *entry = (const void *)(entries + offset);
        end = stpcpy(end, entry->d_name) + 1;
        offset += entry->d_reclen;
    }
    with_data(end - answer.data);
    return length;
}

static int64_t nanoseconds(struct timespec time) {
    int64_t sum;
    if (__builtin_mul_overflow(time.tv_sec, 1000000000, &sum) ||
        __builtin_add_overflow(sum, time.tv_nsec, &sum))
        return time.tv_sec < 0 ? INT64_MIN : INT64_MAX;
    return sum;
}

// Returns whether the file has other names.
static ssize_t status_of(int fd, const char *path, int flags) {
    struct stat found;
    if (fstatat(fd, path, &found, flags))
        return -1;
    struct file_status status = {found.st_mode, found.st_size, nanoseconds(found.st_mtim)};
    memcpy(answer.data, &status, sizeof status);
    with_data(sizeof status);
    return found.st_nlink > 1;
}

static ssize_t identity_of(int fd, const char *path, int flags) {
    struct stat found;
    if (fstatat(fd, path, &found, flags))
        return -1;
    struct file_identity identity = {found.st_dev, found.st_ino};
    memcpy(answer.data, &identity, sizeof identity);
    return with_data(sizeof identity);
}

// Returns what the system call does, and leaves its errno.
static ssize_t make_call(const struct file_call *call) {
    const char *path = data, *other = data + strlen(data) + 1;
    struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, {call->number, call->flags}};
    switch (call->operation) {
    case OPEN:
        return openat(call->fd, path, call->flags | O_NONBLOCK | O_NOCTTY, (mode_t)call->number);
    case CLOSE: return close(call->fd);
    case READ: return with_data(read(call->fd, answer.data, sizeof answer.data));
    case WRITE: return write_all(call->fd, data, call->length) ? 0 : -1;
    case LIST: return list(call->fd);
    case STAT: return status_of(call->fd, path, call->flags);
    case IDENTIFY: return identity_of(call->fd, path, call->flags);
    case SET_MODE: return fchmod(call->fd, call->number);
    case SET_TIME:
        return *path ? utimensat(call->fd, path, times, AT_SYMLINK_NOFOLLOW)
                     : futimens(call->fd, times);
    case MAKE_DIRECTORY: return mkdir(path, call->number);
    case MAKE_FIFO: return mkfifo(path, call->number);
    case READ_LINK: return with_data(readlink(path, answer.data, PATH_MAX));
    case SYMLINK: return symlink(path, other);
    case LINK: return linkat(AT_FDCWD, path, AT_FDCWD, other, call->flags);
    case RENAME: return rename(path, other);
    case UNLINK: return unlinkat(call->fd, path, call->flags);
    case UNLINK_AT_EXIT:
        errno = ENAMETOOLONG;
        if (strlen(path) >= sizeof unlink_at_exit)
            return -1;
        strcpy(unlink_at_exit, path);
        return 0;
    }
    errno = ENOSYS;
    return -1;
}

// Ends when its input does. It blocks the signals that it can, so that it always cleans up.
_Noreturn void serve_files(void) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    umask(0);
    closefrom(STDERR_FILENO + 1);

    struct file_call call;
    ssize_t result = 0;
    while (read_all(&call, sizeof call) && call.length <= MAX_FILE_DATA &&
           read_all(data, call.length)) {
        data[call.length] = data[call.length + 1] = '\0';
        answer.head.length = 0;
        errno = ECANCELED;
        result = call.needs_previous && result < 0 ? -1 : make_call(&call);
        answer.head.result = result < 0 ? -errno : result;
        if (!write_all(STDOUT_FILENO, &answer, sizeof answer.head + answer.head.length))
            break;
    }
    unlink(unlink_at_exit);
    _exit(EXIT_SUCCESS);
}
