/* What /proc says about a process, for threads that cannot ask Python. No GIL is needed. */
#include "runtime/runtime.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

/* Returns how many bytes it read, or -1. It ends them with a NUL. */
ssize_t read_small_file(const char *path, char *text, size_t capacity) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? -1 : read(fd, text, capacity - 1);
    int saved_errno = errno;
    if (fd >= 0) close(fd);
    errno = saved_errno;
    text[Py_MAX(size, 0)] = '\0';
    return size;
}

/* With no descriptor. False if its first thread has ended, and wherever /proc does not say. */
bool process_runs_a_program(pid_t pid) {
    char path[32], target;
    snprintf(path, sizeof path, "/proc/%d/exe", pid);
    return readlink(path, &target, 1) > 0;
}

/* How far the boot clock, on which /proc gives start times, is ahead of ours: by the time that the machine has been
 * suspended, and by our time namespace's offset. A stall between the two readings can only add to it, so the least of a
 * few tries is the best, and is never less than the truth. */
static int64_t boot_less_monotonic_ns(void) {
    int64_t least_ns = INT64_MAX;
    for (int tries = 0; tries < 3; tries++) {
        uint64_t before_ns = now_ns();
        int64_t lead_ns = (int64_t)(clock_ns(CLOCK_BOOTTIME) - before_ns);
        if (lead_ns < least_ns) least_ns = lead_ns;
    }
    return least_ns;
}

typedef struct {
    char state;
    unsigned long long threads, start_ticks;
} ProcessStat;

static bool read_stat(const char *folder, pid_t id, ProcessStat *found) {
    char path[48], line[1024];
    snprintf(path, sizeof path, "%s/%d/stat", folder, id);
    const char *rest = read_small_file(path, line, sizeof line) > 0 ? strrchr(line, ')') : NULL;
    const char *format = ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %llu %*s %llu";
    return rest && sscanf(rest, format, &found->state, &found->threads, &found->start_ticks) == 3;
}

/* Whether the process that had `pid` at `seen_ns` still runs. One that reuses the pid started later. */
bool process_is_alive(pid_t pid, uint64_t seen_ns) {
    ProcessStat found;
    if (pid <= 0) return false;
    /* A chroot may lack /proc, and it may hide a process after a change of uid. */
    if (!read_stat("/proc", pid, &found)) return kill(pid, 0) == 0 || errno != ESRCH;
    uint64_t tick_ns = 1000 * MS_NS / (uint64_t)sysconf(_SC_CLK_TCK);
    bool has_ended = (found.state == 'Z' || found.state == 'X') && found.threads <= 1;
    /* A start before the zero of our boot clock has wrapped round, and the cast undoes that. */
    int64_t start_ns = (int64_t)((found.start_ticks - 1) * tick_ns) - boot_less_monotonic_ns();
    return !has_ended && start_ns <= (int64_t)seen_ns;
}

/* Whether this process's first thread has ended, and it has no more than `others` besides. */
bool process_has_only(unsigned others) {
    ProcessStat found;
    return !process_runs_a_program(getpid()) && read_stat("/proc", getpid(), &found) && found.state == 'Z' &&
           found.threads <= 1 + others;
}

/* Whether a thread of this process is on a core, or waits for nothing but one. */
bool process_thread_is_runnable(uint32_t id) {
    ProcessStat found;
    return read_stat("/proc/self/task", (pid_t)id, &found) && found.state == 'R';
}
