/* What we ask of the kernel about threads. None of it needs the GIL. */
#include "runtime/threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define YIELDS 50

static __thread uint32_t cached_thread_id;
static uint32_t unnamed_threads; /* counted from before their birth */

/* The kernel's id for the calling thread. It is cached, since every record needs it. */
uint32_t thread_id(void) {
    if (!cached_thread_id) cached_thread_id = (uint32_t)syscall(SYS_gettid);
    return cached_thread_id;
}

void os_thread_reset_in_child(ForkFacts fork) { cached_thread_id = unnamed_threads = 0; }

/* Unlike its id, the forking thread keeps its key in the child. */
unsigned long thread_key(void) { return (unsigned long)pthread_self(); }

/* It blocks every signal from birth, so it can take none that is meant for the program. `main` must begin with
 * `os_thread_set_name`. */
int os_thread_create(void *(*main)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    ADD(unnamed_threads, 1);
    int code = pthread_create(&thread, NULL, main, argument);
    if (code) ADD(unnamed_threads, -1);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!code) pthread_detach(thread);
    return code;
}

void os_thread_set_name(const char *name) {
    prctl(PR_SET_NAME, name);
    ADD(unnamed_threads, -1);
}

/* A new thread has its maker's name until it gets a core, and so looks like one of the program's. */
bool os_threads_are_named(void) { return !LOAD(unnamed_threads); }

bool os_thread_exists(uint32_t id) { return syscall(SYS_tgkill, getpid(), id, 0) == 0; }

/* Between two looks at a thread that is on its way out, which usually takes microseconds. */
void os_thread_pause(unsigned tries) {
    struct timespec pause = to_timespec(20000);
    if (tries < YIELDS) sched_yield();
    else nanosleep(&pause, NULL);
}
