/* What every C file shares. Each folder has a header of its own name, and calls only the folders before it:
 *
 *   cpython  runtime  record  sample  monitor  calls  cupti  encode
 *
 * Where an earlier folder needs a later one, it goes through the table in module.c. Unless its comment says
 * otherwise, a function is called with the GIL held. */
#ifndef FSPROF_NATIVE_H
#define FSPROF_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <fcntl.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <time.h>
#include <unistd.h>

#define NEVER_NS ((uint64_t)INT64_MAX)
#define MS_NS 1000000ULL

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), (value), __ATOMIC_SEQ_CST)
#define ADD(place, amount) __atomic_add_fetch(&(place), (amount), __ATOMIC_SEQ_CST)
#define SWAP_IF(place, expected, value) \
    ({ \
        __typeof__(place) seen_ = (expected); \
        __atomic_compare_exchange_n(&(place), &seen_, (value), false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); \
    })
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* 0 if there is no such clock. */
static inline uint64_t clock_ns(clockid_t clock) {
    struct timespec now;
    return clock_gettime(clock, &now) ? 0 : (uint64_t)now.tv_sec * 1000000000ULL + (uint64_t)now.tv_nsec;
}

/* One clock for every process of a machine. In a time namespace the kernel's clocks differ from it, so never give the
 * kernel one of its times as a deadline. */
extern __attribute__((visibility("hidden"))) uint64_t clock_offset_ns; /* one below zero wraps round */
static inline uint64_t now_ns(void) { return clock_ns(CLOCK_MONOTONIC) - clock_offset_ns; }

static inline struct timespec to_timespec(uint64_t ns) {
    return (struct timespec){.tv_sec = (time_t)(ns / 1000000000ULL), .tv_nsec = (long)(ns % 1000000000ULL)};
}

/* A user's pipes have a quota of pages, and past it the program's own would be made smaller. No GIL is needed. */
static inline bool small_pipe(int ends[2], int bytes) {
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0) return false;
    fcntl(ends[1], F_SETPIPE_SZ, bytes);
    return true;
}

/* What a new child knows of the fork that made it. */
typedef struct {
    pid_t parent;
    bool hooks_ran; /* false after a fork from C, which skips Python's fork hooks */
    bool is_late; /* no handler ran either, so the child has been running, and may have threads of its own */
} ForkFacts;

/* clock.c */
void clock_follow_namespace(void); /* after a setns, before the next `now_ns`. It needs no GIL, and keeps errno. */
void clock_reset_in_child(ForkFacts fork);
int clock_setup(PyObject *module);

#endif
