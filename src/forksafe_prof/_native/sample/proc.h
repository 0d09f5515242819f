/* What the sampler thread asks the kernel about this process's threads. */
#ifndef FSPROF_PROC_H
#define FSPROF_PROC_H

#include "native.h"

/* A file in /proc/self/task/TID that is read again and again. All zeros is a file that is not open. */
typedef struct {
    uint32_t table; /* which descriptor table `fd` is in; each sampler thread has another */
    int fd;
} TaskFile;

typedef struct {
    uint64_t queued_ns; /* its finished waits for a core */
    uint64_t turns; /* how often it has been put on one */
} QueueTimes;

typedef struct {
    uint64_t last_on_core_ns; /* by that core's own clock */
    uint64_t cpu_ns; /* its CPU clock then */
} CoreTimes;

/* Gives the calling thread an empty descriptor table of its own, if it can. The table ends with the thread. */
void proc_enter_thread(void);
void proc_leave_thread(void);
bool proc_keeps_descriptors(void);
uint32_t proc_thread_number(void); /* changes whenever the sampler thread is replaced */

/* These terminate the text, and return its length; 0 if there is none. */
size_t proc_read(const char *path, char *text, size_t size);
size_t task_read(uint32_t tid, const char *name, TaskFile *kept, char *text, size_t size); /* `kept` may be NULL */
size_t task_read_link(uint32_t tid, const char *name, char *text, size_t size);
void task_file_close(TaskFile *file);

size_t proc_count_threads(void); /* 0 if /proc does not show them */
void proc_list_threads(void (*visit)(void *context, uint32_t tid), void *context);
bool task_queue_times(uint32_t tid, TaskFile *kept, QueueTimes *times);
bool task_core_times(uint32_t tid, TaskFile *kept, CoreTimes *times);
uint32_t proc_first_tid(void); /* the same as the pid */
uint32_t proc_own_tid(void); /* the sampler thread's */

static inline clockid_t task_cpu_clock(uint32_t tid) { return (clockid_t)(~tid << 3 | 6); }

/* False if the clock's thread has ended. */
static inline bool read_cpu_clock(clockid_t clock, uint64_t *used_ns) {
    struct timespec used;
    if (clock_gettime(clock, &used)) return false;
    *used_ns = (uint64_t)used.tv_sec * 1000000000ULL + (uint64_t)used.tv_nsec;
    return true;
}

#endif
