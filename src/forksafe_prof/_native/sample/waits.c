/* Tells waits apart by the system call that a thread is blocked in. */
#include "sample/waits.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#ifndef SYS_epoll_pwait2 /* wheels are built with old headers, and run on new kernels */
#define SYS_epoll_pwait2 441 /* on every architecture */
#endif

#define SEMAPHORE_BYTES 32u
#define MAPPINGS_KEPT_NS (2000 * MS_NS)

static char state_letter(uint32_t tid) {
    char text[128];
    const char *name_end = task_read(tid, "stat", NULL, text, sizeof text) ? strrchr(text, ')') : NULL;
    return name_end && name_end[1] ? name_end[2] : 0;
}

TaskState task_state(uint32_t tid, TaskFile *kept, BlockedCall *call) {
    char text[256], *next;
    if (!task_read(tid, "syscall", kept, text, sizeof text)) { /* it is refused after setuid */
        char letter = state_letter(tid);
        return !letter ? TASK_UNKNOWN : letter == 'R' ? TASK_RUNNABLE : TASK_BLOCKED;
    }
    if (text[0] == 'r') return TASK_RUNNABLE;
    if (text[0] == '-') return TASK_BLOCKED; /* in a page fault, or stopped */
    call->number = strtoull(text, &next, 10);
    for (size_t i = 0; i < Py_ARRAY_LENGTH(call->args); i++) call->args[i] = strtoull(next, &next, 16);
    return TASK_IN_CALL;
}

/* Asks for one mapping, which Linux can from 6.11. */
static bool query_inode(int maps, uint64_t address, uint64_t *inode) {
    struct {
        uint64_t size, flags, address, start, end, permissions, page_size, offset, inode, unused[4];
    } query = {.size = sizeof query, .address = address};
    if (ioctl(maps, _IOWR('f', 17, query), &query)) return false;
    *inode = query.inode;
    return true;
}

static uint64_t scan_for_inode(int fd, uint64_t start) {
    char block[4096], line[96]; /* a line's start has every field but the path */
    size_t used = 0;
    unsigned long long from = 0, inode = 0;
    for (ssize_t size; from < start && (size = read(fd, block, sizeof block)) > 0;) {
        for (ssize_t i = 0; i < size && from < start; i++) {
            if (used < sizeof line - 1) line[used++] = block[i];
            if (block[i] != '\n') continue;
            line[used] = 0;
            used = 0;
            from = strtoull(line, NULL, 16);
            if (from == start) sscanf(line, "%*s %*s %*s %*s %llu", &inode);
        }
    }
    return inode;
}

/* The inode of the file that is mapped from `start`; 0 if there is none. */
static uint64_t find_mapped_inode(uint64_t start) {
    int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    if (maps < 0) return 0;
    uint64_t inode;
    if (!query_inode(maps, start, &inode)) inode = scan_for_inode(maps, start);
    close(maps);
    return inode;
}

/* A large program has thousands of mappings, so answers are kept. Not for long: an address can be mapped again. */
static uint64_t mapped_inode(uint64_t start) {
    static struct {
        uint64_t start, inode, found_ns;
    } known[31];
    __typeof__(&known[0]) slot = &known[(start >> 12) % Py_ARRAY_LENGTH(known)];
    uint64_t now = now_ns();
    if (slot->start != start || now - slot->found_ns > MAPPINGS_KEPT_NS)
        *slot = (__typeof__(*slot)){start, find_mapped_inode(start), now};
    return slot->inode;
}

/* A semaphore between processes is at the start of a file, whose inode names it in all of them. */
static Wait wait_on_futex(uint64_t address, uint64_t operation) {
    uint64_t offset = address % 4096;
    bool may_be_shared = !(operation & FUTEX_PRIVATE_FLAG) && offset < SEMAPHORE_BYTES;
    uint64_t inode = may_be_shared ? mapped_inode(address - offset) : 0;
    return inode ? (Wait){WAIT_FOR_LOCK, SUBJECT_SEMAPHORE, inode} : (Wait){WAIT_FOR_LOCK, SUBJECT_ADDRESS, address};
}

static Wait wait_for_child(int32_t pid) {
    return pid > 0 ? (Wait){WAIT_FOR_CHILD, SUBJECT_PROCESS, (uint64_t)pid} : (Wait){WAIT_FOR_CHILD};
}

/* By the kernel function that the thread sleeps in. A futex stays WAIT_FOR_LOCK with no address, so it may be the
 * GIL's. */
static Wait wait_by_channel(uint32_t tid) {
    static const struct {
        const char *part;
        uint8_t kind;
    } channels[] = {
        {"futex", WAIT_FOR_LOCK},           {"nanosleep", WAIT_FOR_SLEEP}, {"pipe_", WAIT_FOR_PIPE},
        {"do_wait_intr", WAIT_FOR_OTHER},   {"do_wait", WAIT_FOR_CHILD},   {"unix_", WAIT_FOR_SOCKET},
        {"sk_", WAIT_FOR_SOCKET},           {"skb_", WAIT_FOR_SOCKET},     {"inet_", WAIT_FOR_SOCKET},
        {"clone", WAIT_FOR_CHILD},          {"vfork", WAIT_FOR_CHILD},     {"rwsem", WAIT_FOR_OTHER},
        {"lock_inode_wait", WAIT_FOR_LOCK},
    };
    char name[96];
    task_read(tid, "wchan", NULL, name, sizeof name);
    for (size_t i = 0; i < Py_ARRAY_LENGTH(channels); i++) {
        const char *found = strstr(name, channels[i].part);
        if (found && (found == name || found[-1] == '_')) return (Wait){channels[i].kind};
    }
    if (strstr(name, "ep_poll") || strstr(name, "epoll")) return (Wait){WAIT_FOR_OTHER, .is_in_epoll = true};
    return (Wait){state_letter(tid) == 'D' ? WAIT_FOR_DISK : WAIT_FOR_OTHER};
}

Wait explain_wait(uint32_t tid, TaskState state, const BlockedCall *call, bool is_in_event_loop) {
    if (state != TASK_IN_CALL) return wait_by_channel(tid);
    const uint64_t *args = call->args;
    switch (call->number) {
    case SYS_futex: return wait_on_futex(args[0], args[1]);
    case SYS_flock:
    case SYS_fcntl:
    case SYS_semop:
    case SYS_semtimedop: return (Wait){WAIT_FOR_LOCK};

#ifdef SYS_poll /* newer architectures have only the calls that replace these */
    case SYS_pause: return (Wait){WAIT_FOR_SLEEP};
    case SYS_vfork: return (Wait){WAIT_FOR_CHILD};
    case SYS_poll: return wait_in_poll(tid, args[0], args[1]);
    case SYS_select: return wait_in_select(tid, args[0], args + 1);
    case SYS_epoll_wait:
#endif
    case SYS_epoll_pwait2:
    case SYS_epoll_pwait: {
        Wait wait = wait_in_epoll(tid, args[0], is_in_event_loop, (int32_t)args[3] != -1);
        wait.is_in_epoll = true;
        return wait;
    }
    case SYS_ppoll: return wait_in_poll(tid, args[0], args[1]);
    case SYS_pselect6: return wait_in_select(tid, args[0], args + 1);

    case SYS_nanosleep:
    case SYS_clock_nanosleep:
    case SYS_rt_sigsuspend: return (Wait){WAIT_FOR_SLEEP};

    case SYS_wait4: return wait_for_child((int32_t)args[0]);
    case SYS_waitid: return wait_for_child(args[0] == P_PID ? (int32_t)args[1] : 0);

    case SYS_read:
    case SYS_readv:
    case SYS_write:
    case SYS_writev:
    case SYS_sendfile:
    case SYS_accept:
    case SYS_accept4:
    case SYS_connect:
    case SYS_recvfrom:
    case SYS_recvmsg:
    case SYS_recvmmsg:
    case SYS_sendto:
    case SYS_sendmsg:
    case SYS_sendmmsg: return wait_on_descriptor(tid, args[0]);

    case SYS_pread64:
    case SYS_pwrite64:
    case SYS_preadv:
    case SYS_pwritev:
    case SYS_fsync:
    case SYS_fdatasync:
    case SYS_msync:
    case SYS_sync:
    case SYS_syncfs: return (Wait){WAIT_FOR_DISK};

    /* These wait for the lock on the address space, in the state that otherwise means the disk. */
    case SYS_mmap:
    case SYS_munmap:
    case SYS_mremap:
    case SYS_mprotect:
    case SYS_madvise:
    case SYS_brk: return (Wait){WAIT_FOR_OTHER};

    default: return wait_by_channel(tid);
    }
}
