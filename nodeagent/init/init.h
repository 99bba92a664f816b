// What init and the supervisor say to each other, and what init's files share.
// nodeagent/ipc/init.py describes each message, and must agree with this file.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { REQUESTS = STDIN_FILENO, EVENTS = STDOUT_FILENO, STARTUP = STDERR_FILENO };

enum request_kind {
    PING = 1, RUN, RUN_ON_TERMINAL, SERVE_FILES, SIGNAL, RESIZE, TERMINATE, DISCARD
};
struct request {
    uint32_t kind, id;
    int32_t number;
    uint16_t rows, columns;
    int32_t oom_permille;
};

// The descriptors of a request that starts a child. Each kind has as many of them as it needs.
enum { REPORT, INPUT, OUTPUT, PROGRAM, ERRORS, MAX_DESCRIPTORS };

enum event_kind { PONG = 1, EXITED, ALL_ENDED };
struct event {
    uint32_t kind, id;
    int32_t status;
};

enum step { FORK = 1, OPEN_TERMINAL, CHANGE_DIRECTORY, EXECUTE };
struct failure {
    int32_t step, error;
};

enum { MAX_FILE_DATA = 64 * 1024 };
enum file_operation {
    OPEN = 1, CLOSE, READ, WRITE, LIST, STAT, SET_MODE, SET_TIME, MAKE_DIRECTORY, MAKE_FIFO,
    READ_LINK, SYMLINK, LINK, RENAME, UNLINK, UNLINK_AT_EXIT, IDENTIFY
};
struct file_call {
    uint16_t operation, needs_previous;
    uint32_t length;
    int32_t fd, flags;
    int64_t number;
};
struct file_answer {
    int32_t result;
    uint32_t length;
};
struct file_status {
    int64_t mode, size, modified;
};
struct file_identity {
    uint64_t device, inode;
};

// main.c
void send_event(enum event_kind kind, uint32_t id, int status);
void *checked(void *allocated);

// gvisor.c
void set_up_gvisor(char **arguments);
bool load_root_filter(void);

// children.c
void open_oom_score(void);
void start_child(const struct request *request, const int *fds, int count);
void signal_child(uint32_t id, int number);
void signal_session(uint32_t id, int number);
bool has_children(void);
bool reap_children(void);

// terminal.c
int open_terminal(const struct request *request, int input, int output);
bool resize_terminal(const struct request *request);
void finish_terminal(uint32_t id);
size_t count_relays(void);
void watch_relays(struct pollfd *watched);
void run_relays(const struct pollfd *watched, size_t count);

// discard.c
int open_discards(void);
bool discard(int fd);
void run_discards(void);

// files.c
_Noreturn void serve_files(void);
