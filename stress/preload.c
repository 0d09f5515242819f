/* Preloaded into a program, this watches and holds the profiler's native threads from outside. job/traps.py drives it.
 *
 * Each thread is met in one call to the C library that it makes in every round of its work. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { OTHER, MONITOR, SAMPLER, CONFIG, KINDS };
static const char *const names[KINDS] = {"", "fsprof-monitor", "fsprof-sampler", "fsprof-config"};

static struct {
    atomic_int starts, rounds, id, noted_starts;
    atomic_int held_in, caught_in; /* pids, so that a child inherits no trap */
} threads[KINDS];
static __thread int own_kind;

int trap_starts(int kind) { return threads[kind].starts; }
int trap_rounds(int kind) { return threads[kind].rounds; }
int trap_is_set(int kind) { return threads[kind].held_in == getpid(); }
int trap_has_caught(int kind) { return threads[kind].caught_in == getpid(); }
void trap_set(int kind) { threads[kind].caught_in = 0, threads[kind].held_in = getpid(); }
void trap_release(int kind) { threads[kind].held_in = 0; }

static void pause_briefly(void) { nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL); }

/* These three are for a caller that must run no bytecode, and keep the GIL, while it waits. */
void trap_await_round(int kind) {
    for (int enough = threads[kind].rounds + 2; threads[kind].rounds < enough;) pause_briefly();
}

void trap_note_thread(int kind) {
    int starts = threads[kind].starts;
    threads[kind].noted_starts = syscall(SYS_tgkill, getpid(), threads[kind].id, 0) == 0 ? -1 : starts;
}

/* Until there has been one since the note. It spins, since an idle process gets no config thread. */
void trap_await_thread(int kind) {
    while (threads[kind].starts == threads[kind].noted_starts) continue;
}

static void meet(int kind) {
    if (own_kind != kind) return;
    threads[kind].rounds++;
    while (threads[kind].held_in == getpid()) {
        threads[kind].caught_in = getpid();
        pause_briefly();
    }
}

int prctl(int option, ...) {
    unsigned long rest[4];
    va_list list;
    va_start(list, option);
    for (int i = 0; i < 4; i++) rest[i] = va_arg(list, unsigned long);
    va_end(list);
    for (int kind = MONITOR; option == PR_SET_NAME && kind < KINDS; kind++) {
        if (strcmp((const char *)rest[0], names[kind]) != 0) continue;
        own_kind = kind;
        threads[kind].id = (int)syscall(SYS_gettid);
        threads[kind].starts++;
    }
    return (int)syscall(SYS_prctl, option, rest[0], rest[1], rest[2], rest[3]);
}

/* The monitor checks who owns FSPROF_DIR at each tick, with its lock held. */
uid_t geteuid(void) {
    meet(MONITOR);
    return (uid_t)syscall(SYS_geteuid);
}

/* The sampler reads its own CPU clock whenever it looks at the threads. */
int clock_gettime(clockid_t clock, struct timespec *result) {
    static int (*_Atomic original)(clockid_t, struct timespec *);
    if (!original) original = dlsym(RTLD_NEXT, "clock_gettime");
    if (clock == CLOCK_THREAD_CPUTIME_ID) meet(SAMPLER);
    return original(clock, result);
}
