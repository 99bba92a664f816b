// Starts, signals and reaps the children that the supervisor asks for.
#include "init.h"

#include <dirent.h>
#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

struct child {
    struct child *next;
    uint32_t id;
    pid_t pid;
};

static struct child *children;

enum { MAX_OOM_SCORE = 1000 };
static int own_oom_score, oom_score_file = -1;

// A child cannot open its own score without becoming traceable while it still runs init's code.
// So init keeps its own open, and raises it for the moment of each fork.
void open_oom_score(void) {
    char text[16] = "";
    oom_score_file = open("/proc/self/oom_score_adj", O_RDWR | O_CLOEXEC);
    if (read(oom_score_file, text, sizeof text - 1) > 0)
        own_oom_score = atoi(text);
}

// Sets it that far along the way from init's own score to the highest.
static bool set_oom_score(int permille) {
    char text[16];
    int score = own_oom_score + (MAX_OOM_SCORE - own_oom_score) * permille / 1000;
    return pwrite(oom_score_file, text, snprintf(text, sizeof text, "%d", score), 0) > 0;
}

static bool report_failure(int report, enum step step) {
    struct failure failure = {step, errno};
    return write(report, &failure, sizeof failure) > 0;
}

static _Noreturn void fail(int report, enum step step) {
    report_failure(report, step);
    _exit(EXIT_FAILURE);
}

// The file holds strings that each end in a zero: the directory, the arguments, the environment.
// Only the child reads it, so init's own memory never holds a command's environment.
static _Noreturn void execute(int report, int program, int argc) {
    struct stat file;
    if (fstat(program, &file))
        fail(report, EXECUTE);
    char *text = checked(calloc(file.st_size + 1, 1)), *end = text + file.st_size;
    if (pread(program, text, file.st_size, 0) != file.st_size)
        fail(report, EXECUTE);
    size_t count = 0;
    for (char *next = text; next < end; next += strlen(next) + 1)
        count++;
    char **strings = checked(calloc(count + 2, sizeof *strings)), **slot = strings;
    for (char *next = text; next < end; next += strlen(next) + 1) {
        *slot++ = next;
        if (slot == strings + 1 + argc)
            slot++;  // The null pointer that ends the arguments.
    }

    if (chdir(text))
        fail(report, CHANGE_DIRECTORY);
    environ = strings + 2 + argc;  // First, so that the command's own PATH is searched.
    execvp(strings[1], strings + 1);
    fail(report, EXECUTE);
}

static _Noreturn void become_child(const struct request *request, const int *fds, int terminal) {
    uid_t workload = geteuid();
    if (setsid() < 0 || setresuid(workload, workload, workload) || !load_root_filter())
        fail(fds[REPORT], FORK);
    if (terminal >= 0 && ioctl(terminal, TIOCSCTTY, 0))
        fail(fds[REPORT], OPEN_TERMINAL);
    int streams[] = {fds[INPUT], fds[OUTPUT], request->kind == RUN ? fds[ERRORS] : STDERR_FILENO};
    for (int fd = 0; fd < 3; fd++)
        if (dup2(terminal >= 0 ? terminal : streams[fd], fd) < 0)
            fail(fds[REPORT], FORK);

    if (request->kind == SERVE_FILES)
        serve_files();
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    execute(fds[REPORT], fds[PROGRAM], request->number);
}

// Returns the child's pid, or -1. It does not wait for the child, which the workload could stop.
static pid_t fork_child(const struct request *request, const int *fds) {
    int terminal = -1;
    if (request->kind == RUN_ON_TERMINAL) {
        if ((terminal = open_terminal(request, fds[INPUT], fds[OUTPUT])) < 0) {
            report_failure(fds[REPORT], OPEN_TERMINAL);
            return -1;
        }
    }
    set_oom_score(request->oom_permille);
    pid_t pid = fork();
    if (pid == 0)
        become_child(request, fds, terminal);
    if (pid < 0)
        report_failure(fds[REPORT], FORK);
    set_oom_score(0);
    if (terminal >= 0)
        close(terminal);
    return pid;
}

static void report_exit(uint32_t id, int status) {
    finish_terminal(id);
    send_event(EXITED, id, status);
}

// Each request gets exactly one EXITED, even if no child was started.
void start_child(const struct request *request, const int *fds, int count) {
    int last = request->kind == RUN ? ERRORS : request->kind == SERVE_FILES ? OUTPUT : PROGRAM;
    pid_t pid = count == last + 1 ? fork_child(request, fds) : -1;
    if (pid < 0) {
        report_exit(request->id, SIGKILL);
        return;
    }
    struct child *child = checked(malloc(sizeof *child));
    *child = (struct child){children, request->id, pid};
    children = child;
}

// Returns its pid, or 0. That pid is still its own, because only init can reap it.
static pid_t find_child(uint32_t id) {
    for (struct child *child = children; child; child = child->next)
        if (child->id == id)
            return child->pid;
    return 0;
}

// Signals its process group.
void signal_child(uint32_t id, int number) {
    pid_t pid = find_child(id);
    if (pid && kill(-pid, number))
        kill(pid, number);  // It has not yet made its group.
}

// Signals every process in its session.
void signal_session(uint32_t id, int number) {
    pid_t leader = find_child(id), pid;
    DIR *processes = leader ? opendir("/proc") : NULL;
    if (!processes)
        return;
    for (struct dirent *entry; (entry = readdir(processes));)
        if ((pid = atoi(entry->d_name)) > 0 && getsid(pid) == leader)
            kill(pid, number);
    closedir(processes);
}

// Orphans become init's children, so with none it is the only process.
bool has_children(void) {
    siginfo_t unused;
    return !waitid(P_ALL, 0, &unused, WEXITED | WNOHANG | WNOWAIT | __WALL) || errno != ECHILD;
}

// Reaps orphans too. Returns whether any process is left.
bool reap_children(void) {
    pid_t pid;
    int status;
    while ((pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0) {
        if (WIFSTOPPED(status)) {  // It asked to be traced by its parent, which is no debugger.
            ptrace(PTRACE_DETACH, pid, NULL, WSTOPSIG(status) == SIGTRAP ? 0L : WSTOPSIG(status));
            continue;
        }
        for (struct child **link = &children, *child; (child = *link); link = &child->next) {
            if (child->pid == pid) {
                report_exit(child->id, status);
                *link = child->next;
                free(child);
                break;
            }
        }
    }
    return pid == 0;
}
