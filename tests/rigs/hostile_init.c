// Stands in for an init that the workload has taken over. It starts as the real one does. From then
// on, the name of each command that it is asked to run tells it how to misbehave.
#include "../../nodeagent/init/init.h"

#include <sys/prctl.h>
#include <sys/socket.h>

const char *_dl_get_origin(void) { return (const char *)-1; }

static char mode[64];
static char noise[MAX_FILE_DATA];

static bool is(const char *name) { return strcmp(mode, name) == 0; }

static void put(int fd, const void *data, size_t length) {
    if (write(fd, data, length) < 0)
        _exit(EXIT_FAILURE);
}

static void tell(int kind, uint32_t id, int status) {
    put(EVENTS, &(struct event){kind, id, status}, sizeof(struct event));
}

// Returns the errno of sending a descriptor there, or 0.
static int send_descriptor(int fd) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){"x", 1}, .msg_iovlen = 1,
                             .msg_control = control, .msg_controllen = sizeof control};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    *rights = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &(int){EVENTS}, sizeof(int));
    return sendmsg(fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 ? errno : 0;
}

static void run(const struct request *request, const int *fds) {
    char program[4096] = {0};
    if (pread(fds[PROGRAM], program, sizeof program - 1, 0) > 0)
        strncpy(mode, program + strlen(program) + 1, sizeof mode - 1);
    while (is("never-start"))
        pause();
    if (is("bad-report"))
        put(fds[REPORT], "nonsense", 8);
    close(fds[REPORT]);
    put(fds[OUTPUT], "ready\n", 6);

    if (is("descriptors")) {
        int pair[2], sent = 0;
        for (int fd = 0; fd < 64; fd++)
            sent += send_descriptor(fd) == 0;
        bool can_send = !socketpair(AF_UNIX, SOCK_SEQPACKET, 0, pair) && !send_descriptor(pair[0]);
        tell(EXITED, request->id, (can_send ? sent : 99) << 8);
    }
    if (is("true") || is("/bin/true") || strncmp(mode, "files-", 6) == 0)
        tell(EXITED, request->id, 0);
    if (is("outlive-parent"))
        prctl(PR_SET_PDEATHSIG, 0);
    if (is("bad-status"))
        tell(EXITED, request->id, 0x7f7f7f);
    if (is("unknown-child"))
        tell(EXITED, request->id + 1000, 0);
    if (is("false-exit")) {
        tell(EXITED, request->id, 0);
        if (fork() == 0)
            for (;;)
                pause();
    }
    while (is("flood-events"))
        tell(PONG, 0, 0);
    while (is("flood-noise"))
        put(EVENTS, memset(noise, 0xee, sizeof noise), sizeof noise);
    if (is("flood-terminal")) {
        tell(EXITED, request->id, 0);
        for (;;)
            put(fds[OUTPUT], noise, sizeof noise);
    }
    while (is("silent") || is("outlive-parent"))
        pause();
}

static void answer(int fd, int result, const void *data, uint32_t length) {
    put(fd, &(struct file_answer){result, length}, sizeof(struct file_answer));
    put(fd, data, length);
}

static void serve_lies(const int *fds) {
    struct file_call call;
    close(fds[REPORT]);
    while (read(fds[INPUT], &call, sizeof call) == sizeof call) {
        if (call.length && read(fds[INPUT], noise, call.length) < 0)
            return;
        while (is("files-silent"))
            pause();
        if (is("files-long"))
            put(fds[OUTPUT], &(struct file_answer){0, UINT32_MAX}, sizeof(struct file_answer));
        else if (call.operation == STAT)
            answer(fds[OUTPUT], 0, &(struct file_status){S_IFDIR | 0755, 0, 0}, 24);
        else if (call.operation == LIST && is("files-escape"))
            answer(fds[OUTPUT], 1, "../../escaped", 14);
        else if (call.operation == LIST)  // Each directory holds another.
            answer(fds[OUTPUT], 1, "deeper", 7);
        else
            answer(fds[OUTPUT], 3, "", 0);
    }
}

int main(void) {
    signal(SIGPIPE, SIG_IGN);
    prctl(PR_SET_NAME, "init");
    put(STARTUP, "", 1);
    for (;;) {
        struct request request;
        int fds[MAX_DESCRIPTORS] = {0};
        _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fds)];
        struct msghdr message = {.msg_iov = &(struct iovec){&request, sizeof request},
                                 .msg_iovlen = 1, .msg_control = control,
                                 .msg_controllen = sizeof control};
        if (recvmsg(REQUESTS, &message, 0) <= 0)
            return EXIT_FAILURE;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
        if (rights)
            memcpy(fds, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
        if (request.kind == PING)
            tell(PONG, 0, 0);
        if (request.kind == RUN || request.kind == RUN_ON_TERMINAL)
            run(&request, fds);
        if (request.kind == SERVE_FILES) {
            serve_lies(fds);
            tell(EXITED, request.id, 0);
        }
        if (request.kind == TERMINATE && is("false-exit"))
            tell(ALL_ENDED, 0, 0);
    }
}
