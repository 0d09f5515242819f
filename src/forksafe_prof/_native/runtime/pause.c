/* Keeps the main thread out of the program's code while the monitor makes a descriptor.
 *
 * A new descriptor takes the lowest free number. A program with one thread may count on that number, or replace it with
 * dup2: its call would then fail, or we would take its file for ours. So a pending call has that thread wait. One that
 * is blocked is not waited for: the call stays queued, and stops it if it wakes. Every wait here has a short deadline.
 */
#include "runtime/runtime.h"

#define ARRIVAL_NS (5 * MS_NS) /* how long the main thread has to come to the call */
#define LONGEST_NS (20 * MS_NS) /* and how long it stays there, if the monitor is stuck */

enum { NOT_ASKED, ASKED, PAUSED };

static Thread *const monitor = &threads[MONITOR_THREAD];
static uint32_t state;
static uint64_t queued_ns; /* 0 unless our pending call has yet to run */

static bool wait_on_main_thread(void) {
    STORE(queued_ns, 0);
    if (!SWAP_IF(state, ASKED, PAUSED)) return false;
    thread_wake(monitor);
    uint64_t deadline_ns = now_ns() + LONGEST_NS;
    while (LOAD(state) == PAUSED && now_ns() < deadline_ns) futex_wait(&state, PAUSED, deadline_ns);
    return true;
}

void pause_main_thread(void) {
    if (thread_id() != LOAD(monitor->id) || !main_thread_takes_calls() || !SWAP_IF(state, NOT_ASKED, ASKED)) return;
    uint64_t since_ns = LOAD(queued_ns);
    if (since_ns) {
        door_remind_main_thread();
    } else {
        STORE(queued_ns, since_ns = now_ns());
        if (!door_add_pending_call(wait_on_main_thread)) return STORE(queued_ns, 0);
    }
    /* It cannot come from another call of ours, or from a fork, and may be waiting there for the monitor. */
    for (uint32_t wakeups; wakeups = LOAD(monitor->wakeups), now_ns() < since_ns + ARRIVAL_NS;) {
        if (LOAD(state) == PAUSED || LOAD(pending_calls_in_progress) || thread_must_leave(monitor)) return;
        futex_wait(&monitor->wakeups, wakeups, since_ns + ARRIVAL_NS);
    }
}

void pause_end(void) {
    if (LOAD(state) && __atomic_exchange_n(&state, NOT_ASKED, __ATOMIC_SEQ_CST) == PAUSED) futex_wake(&state);
    if (LOAD(queued_ns)) door_remind_main_thread();
}

/* A second call in the queue is harmless. */
void pause_reset_in_child(ForkFacts fork) { state = NOT_ASKED, queued_ns = 0; }

void pause_forget_interpreter(void) { STORE(queued_ns, 0); }
