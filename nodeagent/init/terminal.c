// Terminals. Init relays each one over two pipes, since no descriptor ever leaves a sandbox.
#include "init.h"

#include <pty.h>
#include <termios.h>

// More than a terminal can hold. Whatever follows that after an exit is a background process's.
enum { MAX_LAST_OUTPUT = 256 * 1024 };

// Copies in one direction without ever waiting. A descriptor of -1 is an end that is closed.
struct relay {
    int from, to;
    size_t start, end;
    char data[4096];
};

struct terminal {
    struct terminal *next;
    uint32_t id;
    int master;
    bool has_exited;
    ssize_t last_output;
    struct relay keys, screen;
};

static struct terminal *terminals;

static int nonblocking_copy(int fd) {
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    fcntl(copy, F_SETFL, O_NONBLOCK);
    return copy;
}

static void close_end(int *fd) {
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

// Returns the slave, or -1. The terminal lasts until `finish_terminal`, and its last user, are done.
int open_terminal(const struct request *request, int input, int output) {
    int master, slave;
    struct winsize size = {.ws_row = request->rows, .ws_col = request->columns};
    if (openpty(&master, &slave, NULL, NULL, &size))
        return -1;
    fcntl(master, F_SETFD, FD_CLOEXEC);
    fcntl(master, F_SETFL, O_NONBLOCK);
    fcntl(slave, F_SETFD, FD_CLOEXEC);
    struct termios settings;
    if (tcgetattr(slave, &settings) == 0) {
        settings.c_iflag |= IUTF8;
        tcsetattr(slave, TCSANOW, &settings);
    }

    struct terminal *terminal = checked(malloc(sizeof *terminal)), **last = &terminals;
    *terminal = (struct terminal){
        .id = request->id,
        .master = master,
        .keys = {.from = nonblocking_copy(input), .to = master},
        .screen = {.from = master, .to = nonblocking_copy(output)},
    };
    while (*last)  // At the end, so that the others keep their places in the poll.
        last = &(*last)->next;
    *last = terminal;
    return slave;
}

// Returns whether its programs must still be told. Linux tells them, but gVisor neither does that
// nor says which of them are in the foreground.
bool resize_terminal(const struct request *request) {
    struct winsize size = {.ws_row = request->rows, .ws_col = request->columns};
    for (struct terminal *each = terminals; each; each = each->next)
        if (each->id == request->id)
            return ioctl(each->master, TIOCSWINSZ, &size) == 0 && tcgetpgrp(each->master) < 0;
    return false;
}

// Its command has exited. What the terminal holds is passed on, and then the output is closed.
void finish_terminal(uint32_t id) {
    for (struct terminal *each = terminals; each; each = each->next) {
        if (each->id == id) {
            each->has_exited = true;
            each->screen.from = each->master;  // It may have been closed, and opened again.
            close_end(&each->keys.from);
        }
    }
}

size_t count_relays(void) {
    size_t count = 0;
    for (struct terminal *each = terminals; each; each = each->next)
        count += 2;
    return count;
}

static struct pollfd wait_of(const struct relay *relay, bool is_draining) {
    if (relay->start < relay->end || is_draining)
        return (struct pollfd){.fd = relay->to, .events = POLLOUT};
    return (struct pollfd){.fd = relay->from, .events = POLLIN};
}

void watch_relays(struct pollfd *watched) {
    for (struct terminal *each = terminals; each; each = each->next) {
        *watched++ = wait_of(&each->keys, false);
        *watched++ = wait_of(&each->screen, each->has_exited && each->screen.to >= 0);
    }
}

// Returns how many bytes it had to pass on: 0 if the source has none now, and -1 at its end.
static ssize_t copy_some(struct relay *relay, short events) {
    if (relay->start == relay->end) {
        ssize_t count = read(relay->from, relay->data, sizeof relay->data);
        if (count <= 0)
            return count < 0 && errno == EAGAIN ? 0 : -1;
        relay->start = 0;
        relay->end = count;
    } else if (events & POLLHUP) {
        relay->start = relay->end;  // No one is left to read it.
    }
    size_t waiting = relay->end - relay->start;
    ssize_t written = write(relay->to, relay->data + relay->start, waiting);
    relay->start += written >= 0 ? (size_t)written : errno == EAGAIN ? 0 : waiting;
    return waiting;
}

static void run_screen(struct terminal *terminal, short events) {
    struct relay *screen = &terminal->screen;
    ssize_t count = copy_some(screen, events);
    if (count < 0)  // The master stays open, as closing it would send the command SIGHUP.
        screen->from = -1;
    if (terminal->has_exited && screen->start == screen->end &&
        (count <= 0 || (terminal->last_output += count) > MAX_LAST_OUTPUT))
        close_end(&screen->to);
}

void run_relays(const struct pollfd *watched, size_t count) {
    struct terminal **link = &terminals, *each;
    for (size_t index = 0; index < count && (each = *link); index += 2) {
        if (watched[index].revents && copy_some(&each->keys, watched[index].revents) < 0)
            close_end(&each->keys.from);
        if (watched[index + 1].revents)
            run_screen(each, watched[index + 1].revents);
        if (each->has_exited && each->screen.from < 0 && each->screen.to < 0) {
            close(each->master);
            *link = each->next;
            free(each);
        } else {
            link = &each->next;
        }
    }
}
