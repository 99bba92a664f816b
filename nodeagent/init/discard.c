// Reads and drops the output of processes that a command left behind, since closing its pipes would
// kill them. Done here, it costs the sandbox its own CPU time and descriptors, and no one else's.
#include "init.h"

#include <sys/epoll.h>
#include <sys/resource.h>

enum { MAX_DISCARDED = 4096 };

static int pipes = -1;
static rlim_t count, most;

// Returns a descriptor that is readable when `run_discards` has work to do.
int open_discards(void) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files))
        return -1;
    most = files.rlim_cur / 2 < MAX_DISCARDED ? files.rlim_cur / 2 : MAX_DISCARDED;
    return pipes = epoll_create1(EPOLL_CLOEXEC);
}

// Returns whether it has kept the descriptor.
bool discard(int fd) {
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};
    if (count == most || fcntl(fd, F_SETFL, O_NONBLOCK) || epoll_ctl(pipes, EPOLL_CTL_ADD, fd, &event))
        return false;
    count++;
    return true;
}

// Reads one pipe once, so that a flood holds up no request. epoll takes the pipes in turn.
void run_discards(void) {
    static char unused[64 * 1024];
    struct epoll_event event;
    if (epoll_wait(pipes, &event, 1, 0) != 1)
        return;
    ssize_t length = read(event.data.fd, unused, sizeof unused);
    if (length == 0 || (length < 0 && errno != EAGAIN)) {
        // Closing it would not be enough while a new child still has a copy.
        epoll_ctl(pipes, EPOLL_CTL_DEL, event.data.fd, NULL);
        close(event.data.fd);
        count--;
    }
}
