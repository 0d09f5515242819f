/* What Python has told the monitor about this worker, what went wrong, and the lock. */
#include "monitor/monitor.h"

#include <stdarg.h>

WorkerState worker;
const char *const problem_names[PROBLEM_COUNT] = {"daemon", "capture", "thread-start"};

enum { FREE, HELD, CONTENDED };
static uint32_t lock;

bool monitor_lock(uint64_t deadline_ns) {
    if (SWAP_IF(lock, FREE, HELD)) return true;
    while (__atomic_exchange_n(&lock, CONTENDED, __ATOMIC_SEQ_CST) != FREE) {
        if (now_ns() >= deadline_ns) return false;
        futex_wait(&lock, CONTENDED, deadline_ns);
    }
    return true;
}

void monitor_unlock(void) {
    if (__atomic_exchange_n(&lock, FREE, __ATOMIC_SEQ_CST) == CONTENDED) futex_wake(&lock);
}

bool monitor_lock_reset_in_child(void) { return __atomic_exchange_n(&lock, FREE, __ATOMIC_SEQ_CST) != FREE; }

void problem_resolve(int problem) {
    free(worker.problems[problem]);
    worker.problems[problem] = NULL;
}

void problem_report(int problem, const char *format, ...) {
    problem_resolve(problem);
    va_list details;
    va_start(details, format);
    if (vasprintf(&worker.problems[problem], format, details) < 0) worker.problems[problem] = NULL;
    va_end(details);
    /* Fields must be UTF-8, and a path need not be. */
    for (char *c = worker.problems[problem]; c && *c; c++) *c = *c & 0x80 ? '?' : *c;
}

/* With no memory, the old one stays. */
static bool replace(Bytes *kept, Bytes given) {
    char *copy = bytes_equal(*kept, given) ? NULL : malloc(given.size + 1);
    if (!copy) return false;
    memcpy(copy, given.data, given.size);
    free((char *)kept->data);
    *kept = (Bytes){copy, given.size};
    return true;
}

void worker_describe(Bytes identity, Bytes problems) {
    worker.identity_is_new |= replace(&worker.identity, identity);
    replace(&worker.python_problems, problems);
}

/* The paths are left, for a child. */
void worker_forget(bool may_free) {
    if (may_free) {
        free((char *)worker.identity.data);
        free((char *)worker.python_problems.data);
        for (int problem = 0; problem < PROBLEM_COUNT; problem++) problem_resolve(problem);
    }
    worker = (WorkerState){worker.home, worker.config_path, worker.message_version};
}
