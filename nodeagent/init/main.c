// Init's life: put itself out of the workload's reach, then serve the supervisor.
#include "init.h"

#include <err.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

static bool is_terminating;

// Takes the place of glibc's own, which aborts a static program whose /proc/self/exe is no path,
// as under gVisor. Only dlopen needs it, and -1 is glibc's word for "unknown".
const char *_dl_get_origin(void) {
    return (const char *)-1;
}

void send_event(enum event_kind kind, uint32_t id, int status) {
    struct event event = {kind, id, status};
    if (write(EVENTS, &event, sizeof event) != sizeof event)
        _exit(EXIT_FAILURE);
}

void *checked(void *allocated) {
    if (!allocated)
        _exit(EXIT_FAILURE);
    return allocated;
}

// Returns false if no request is waiting.
static bool serve_request(void) {
    struct request request;
    int fds[MAX_DESCRIPTORS], count = 0;
    _Alignas(struct cmsghdr) char control[CMSG_LEN(sizeof fds) + sizeof(size_t)];
    struct msghdr message = {
        .msg_iov = &(struct iovec){&request, sizeof request},
        .msg_iovlen = 1,
        .msg_control = control,
        .msg_controllen = CMSG_LEN(sizeof fds),
    };
    ssize_t received = recvmsg(REQUESTS, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (received < 0 && (errno == EAGAIN || errno == EINTR))
        return false;
    if (received != sizeof request)  // The supervisor has gone, and the sandbox goes with it.
        _exit(EXIT_FAILURE);
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    if (rights && rights->cmsg_type == SCM_RIGHTS) {
        count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(fds, CMSG_DATA(rights), count * sizeof(int));
    }

    switch (request.kind) {
    case PING:
        send_event(PONG, 0, has_children());
        break;
    case RUN:
    case RUN_ON_TERMINAL:
    case SERVE_FILES:
        start_child(&request, fds, count);
        break;
    case SIGNAL:
        signal_child(request.id, request.number);
        break;
    case RESIZE:
        if (resize_terminal(&request))
            signal_session(request.id, SIGWINCH);
        break;
    case TERMINATE:  // From here, pid -1 is every other process, and none can fork past it.
        kill(-1, SIGTERM);
        kill(-1, SIGCONT);
        is_terminating = true;
        break;
    case DISCARD:
        if (count && discard(fds[count - 1]))
            count--;
        break;
    }
    while (count)
        close(fds[--count]);
    return true;
}

static _Noreturn void serve(int child_exits, int discards) {
    struct pollfd *watched = NULL;
    for (;;) {
        size_t relays = count_relays();
        watched = checked(realloc(watched, (3 + relays) * sizeof *watched));
        watched[0] = (struct pollfd){.fd = REQUESTS, .events = POLLIN};
        watched[1] = (struct pollfd){.fd = child_exits, .events = POLLIN};
        watched[2] = (struct pollfd){.fd = discards, .events = POLLIN};
        watch_relays(watched + 3);
        if (poll(watched, 3 + relays, -1) < 0 && errno != EINTR)
            _exit(EXIT_FAILURE);

        // Requests come first, so that a resize takes effect before the keys that follow it.
        while (watched[0].revents && serve_request())
            continue;
        run_relays(watched + 3, relays);
        if (watched[2].revents)
            run_discards();
        struct signalfd_siginfo unused;
        bool has_exits = watched[1].revents && read(child_exits, &unused, sizeof unused) > 0;
        if ((has_exits || is_terminating) && !reap_children() && is_terminating) {
            is_terminating = false;
            send_event(ALL_ENDED, 0, 0);
        }
    }
}

// As PID 1 it has arguments only on gVisor.
int main(int argc, char **argv) {
    // The launcher starts it in this way for an agent's files, with no sandbox.
    if (argc == 2 && !strcmp(argv[1], "files"))
        serve_files();
    // A command can have this program executed again, as /proc/self/exe.
    if (getpid() != 1)
        errx(EXIT_FAILURE, "only nodeagent starts this program");
    closefrom(STARTUP + 1);
    prctl(PR_SET_NAME, "init", 0, 0, 0);
    if (strlen(argv[0]) > strlen("init"))  // Or `ps` would show the path of a descriptor.
        strcpy(memset(argv[0], 0, strlen(argv[0])), "init");

    prctl(PR_SET_DUMPABLE, 1, 0, 0, 0);  // Or its own files in /proc would be root's.
    open_oom_score();
    if (argc > 4)
        set_up_gvisor(argv + 1);
    for (int i = 1; i < argc; i++)  // Or `ps` would show them.
        memset(argv[i], 0, strlen(argv[i]));
    // From now on no process of the same uid can trace it, or read its memory or descriptors.
    if (prctl(PR_SET_DUMPABLE, 0, 0, 0, 0))
        err(EXIT_FAILURE, "cannot hide its memory");

    // It has no signal handlers, so Linux drops whatever the workload sends to it.
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGCHLD);
    int child_exits = signalfd(-1, &blocked, SFD_NONBLOCK | SFD_CLOEXEC);
    sigaddset(&blocked, SIGPIPE);
    sigaddset(&blocked, SIGIO);
    int nothing = open("/dev/null", O_WRONLY), discards = open_discards();
    if (child_exits < 0 || nothing < 0 || discards < 0 || sigprocmask(SIG_SETMASK, &blocked, NULL))
        err(EXIT_FAILURE, "cannot start");

    // The kernel adds the sender's pid to this byte. The socket is closed before any command runs.
    if (write(STARTUP, "", 1) != 1 || dup2(nothing, STARTUP) < 0 || close(nothing))
        _exit(EXIT_FAILURE);
    serve(child_exits, discards);
}
