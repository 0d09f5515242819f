/* What is behind the descriptors that a thread waits for. They are in its table, not ours, so /proc has to tell. */
#include "sample/waits.h"

#include <fcntl.h>
#include <linux/stat.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef AT_STATX_DONT_SYNC
#define AT_STATX_DONT_SYNC 0x4000
#endif
#define MAX_LOOKED_AT 8 /* of one call's descriptors */

typedef struct {
    uint32_t fds[MAX_LOOKED_AT];
    size_t count;
} Descriptors;

static Wait wait_on_path(uint32_t tid, uint64_t fd) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%u/fd/%u", tid, (uint32_t)fd);
    struct statx status; /* from the kernel's cache: the file's server may be what the thread is waiting for */
    if (syscall(SYS_statx, AT_FDCWD, path, AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO, &status))
        return (Wait){WAIT_FOR_OTHER};
    if (S_ISFIFO(status.stx_mode)) return (Wait){WAIT_FOR_PIPE, SUBJECT_INODE, status.stx_ino};
    return (Wait){S_ISREG(status.stx_mode) || S_ISBLK(status.stx_mode) ? WAIT_FOR_DISK : WAIT_FOR_OTHER};
}

Wait wait_on_descriptor(uint32_t tid, uint64_t fd) {
    char name[24], target[48];
    snprintf(name, sizeof name, "fd/%u", (uint32_t)fd);
    task_read_link(tid, name, target, sizeof target);
    if (!strncmp(target, "pipe:[", 6)) return (Wait){WAIT_FOR_PIPE, SUBJECT_INODE, strtoull(target + 6, NULL, 10)};
    if (!strncmp(target, "socket:[", 8)) return (Wait){WAIT_FOR_SOCKET, SUBJECT_INODE, strtoull(target + 8, NULL, 10)};
    if (target[0] == '/') return wait_on_path(tid, fd);
    return (Wait){strstr(target, "pidfd") ? WAIT_FOR_CHILD : WAIT_FOR_OTHER};
}

static void add(Descriptors *set, uint32_t fd) {
    if (set->count < MAX_LOOKED_AT) set->fds[set->count++] = fd;
}

/* A wait for several things is for the commonest kind. Those of no known kind, such as an eventfd, only serve to end
 * the wait early. */
static Wait wait_on_any(uint32_t tid, const Descriptors *set) {
    if (!set->count) return (Wait){WAIT_FOR_SLEEP};
    size_t counts[WAIT_FOR_OTHER] = {0};
    Wait best = {WAIT_FOR_OTHER};
    for (size_t i = 0; i < set->count; i++) {
        Wait wait = wait_on_descriptor(tid, set->fds[i]);
        if (wait.kind == WAIT_FOR_OTHER) continue;
        counts[wait.kind]++;
        if (best.kind == WAIT_FOR_OTHER || counts[wait.kind] >= counts[best.kind]) best = wait;
    }
    return best.kind == WAIT_FOR_OTHER || counts[best.kind] == 1 ? best : (Wait){best.kind};
}

/* The call may have returned, and its argument be unmapped. Reading through /proc cannot fault. */
static bool copy_argument(void *copy, uint64_t address, size_t size) {
    int fd = open("/proc/thread-self/mem", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return false;
    bool is_copied = pread(fd, copy, size, (off_t)address) == (ssize_t)size;
    close(fd);
    return is_copied;
}

Wait wait_in_poll(uint32_t tid, uint64_t address, uint64_t count) {
    struct pollfd polled[MAX_LOOKED_AT];
    count = Py_MIN((uint32_t)count, (uint32_t)MAX_LOOKED_AT);
    if (count && !copy_argument(polled, address, count * sizeof *polled)) return (Wait){WAIT_FOR_OTHER};
    Descriptors set = {0};
    for (size_t i = 0; i < count; i++) {
        if (polled[i].fd >= 0) add(&set, (uint32_t)polled[i].fd);
    }
    return wait_on_any(tid, &set);
}

Wait wait_in_select(uint32_t tid, uint64_t count, const uint64_t addresses[2]) {
    uint8_t bits[FD_SETSIZE / 8];
    count = Py_MIN((uint32_t)count, (uint32_t)FD_SETSIZE);
    Descriptors set = {0};
    for (int side = 0; side < 2 && count; side++) {
        if (!addresses[side]) continue;
        if (!copy_argument(bits, addresses[side], (count + 7) / 8)) return (Wait){WAIT_FOR_OTHER};
        for (uint32_t fd = 0; fd < count; fd++) {
            if (bits[fd / 8] >> fd % 8 & 1) add(&set, fd);
        }
    }
    return wait_on_any(tid, &set);
}

/* asyncio's loop makes a socket to wake itself with just after its epoll, so that has the next number that was free. */
static void leave_out_own_socket(Descriptors *set, uint32_t epoll) {
    uint32_t *own = NULL;
    for (uint32_t *fd = set->fds; fd != set->fds + set->count; fd++) {
        if (set->count == 1 || (*fd > epoll && (!own || *fd < *own))) own = fd;
    }
    if (own) *own = set->fds[--set->count];
}

Wait wait_in_epoll(uint32_t tid, uint64_t fd, bool is_in_event_loop, bool has_timeout) {
    char name[24], text[1024];
    snprintf(name, sizeof name, "fdinfo/%u", (uint32_t)fd);
    size_t length = task_read(tid, name, NULL, text, sizeof text);
    if (!length) return (Wait){WAIT_FOR_OTHER};
    Descriptors set = {0};
    for (const char *row = text; (row = strstr(row, "tfd:")) && strchr(row, '\n'); row += 4)
        add(&set, (uint32_t)strtoul(row + 4, NULL, 10));
    if (is_in_event_loop) leave_out_own_socket(&set, (uint32_t)fd);
    return set.count || has_timeout || !is_in_event_loop ? wait_on_any(tid, &set) : (Wait){WAIT_FOR_OTHER};
}
