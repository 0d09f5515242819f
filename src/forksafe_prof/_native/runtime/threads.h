/* Our OS threads. Nothing here needs the GIL, or knows Python. */
#ifndef FSPROF_THREADS_H
#define FSPROF_THREADS_H

#include "native.h"

/* A place for one OS thread at a time. A fork empties it, and a new OS thread takes it afterwards. */
typedef struct Thread {
    const char *name;
    /* Does what is due, and goes on until `thread_must_leave`. So even a thread that lives only between two forks gets
     * its work done. */
    void (*run)(void);
    void (*wake)(struct Thread *thread); /* ends its wait; NULL if a futex wake on `wakeups` does */
    uint32_t wakeups; /* it reads this before it looks for work, and sleeps only while it stays the same */
    bool is_wanted;
    uint32_t is_taken; /* claimed by compare-and-swap, before the OS thread is made */
    uint32_t id; /* the kernel's, until the OS thread has been seen to be gone */
    unsigned long key; /* the pthread that is in `run` */
    uint64_t busy_ns; /* since when it has been doing something other than sleep; 0 while it sleeps */
    uint64_t given_up_ns; /* its `busy_ns` when a fork last stopped waiting for it */
} Thread;

enum { MONITOR_THREAD, CONFIG_THREAD, SAMPLER_THREAD, THREAD_COUNT };
extern Thread threads[THREAD_COUNT];
#define CUPTI_THREAD_NAME "fsprof-cupti" /* it has no place here: cupti/session.c says why */
#define FILES_THREAD_NAME "fsprof-files" /* nor has this, since several can exist at once */

int thread_want(Thread *thread); /* starts it unless a fork is under way; returns an errno value */
void thread_dismiss(Thread *thread); /* never waits */
void thread_wake(Thread *thread);
bool thread_must_leave(const Thread *thread);
void thread_set_busy(Thread *thread, bool is_busy);
void thread_stand_in(Thread *thread, void (*run)(void));
bool thread_join(Thread *thread, uint64_t deadline_ns);
bool thread_is_ours(uint32_t id);
unsigned threads_count(void);

extern uint32_t threads_forker; /* the id of the thread that last halted ours */
bool threads_halt(uint64_t deadline_ns);
void threads_reopen(void);
int threads_resume(void);
void threads_reset_in_child(ForkFacts fork);

/* futex.c */
void futex_wait(uint32_t *word, uint32_t seen, uint64_t deadline_ns);
void futex_wake(uint32_t *word);

/* os_thread.c */
uint32_t thread_id(void);
void os_thread_reset_in_child(ForkFacts fork);
unsigned long thread_key(void);
int os_thread_create(void *(*main)(void *), void *argument);
void os_thread_set_name(const char *name);
bool os_threads_are_named(void);
bool os_thread_exists(uint32_t id);
void os_thread_pause(unsigned tries);

#endif
