/* Tells whether a look found a thread at an instant of our choosing, or of the scheduler's.
 *
 * The time at which the look began cannot tell: timers are late by tens of microseconds, and a loop can make a system
 * call more often than that. The kernel's count of our own wait for a core can. */
#include "sample/turn.h"

#include <sched.h>

#define AT_ONCE_NS 5000
#define MOMENT_NS 100000
#define SHORT_WAIT_NS 500000

static TaskFile schedstat, sched;
static bool is_wanted, is_timed;
static QueueTimes when_asleep, so_far;
static uint64_t asleep_cpu_ns, awake_cpu_ns; /* our CPU clock, just before and just after the sleep */

void turn_reset(void) {
    is_wanted = is_timed = false;
    when_asleep = so_far = (QueueTimes){0};
    asleep_cpu_ns = awake_cpu_ns = 0;
}

void turn_begin(void) {
    if (is_timed) read_cpu_clock(CLOCK_THREAD_CPUTIME_ID, &awake_cpu_ns);
}

void turn_end(void) {
    if (!is_wanted) return;
    is_timed = true;
    /* Linux lets a waking thread in at once if it has waited longer than it has run. Beside a thread that keeps making
     * system calls our waits are too short for that to come about, so we wait once for the length of a slice. */
    if (so_far.turns == 1 && so_far.queued_ns > AT_ONCE_NS && so_far.queued_ns < SHORT_WAIT_NS) sched_yield();
    so_far = (QueueTimes){0};
    task_queue_times(proc_own_tid(), &schedstat, &when_asleep);
    read_cpu_clock(CLOCK_THREAD_CPUTIME_ID, &asleep_cpu_ns);
}

bool turn_is_timed(void) { return is_wanted = true, is_timed; }

bool turn_is_unbroken(void) {
    QueueTimes times;
    if (!task_queue_times(proc_own_tid(), &schedstat, &times)) return false;
    so_far = (QueueTimes){times.queued_ns - when_asleep.queued_ns, times.turns - when_asleep.turns};
    return so_far.turns <= 1;
}

/* With no new turn we have not slept: the look was due by the time that the scheduler let us finish the last. */
bool turn_came_at_once(void) { return turn_is_unbroken() && so_far.turns && so_far.queued_ns <= AT_ONCE_NS; }

Place turn_place_of(uint64_t left_core_ns) {
    bool came_at_once = turn_came_at_once();
    CoreTimes own; /* our CPU clock is not read: that could end our slice before the other stacks have been read */
    if (!task_core_times(proc_own_tid(), &sched, &own) || left_core_ns > own.last_on_core_ns) return PLACE_QUEUED;
    /* We got our core between these two times. */
    uint64_t earliest_ns = own.last_on_core_ns - (own.cpu_ns - asleep_cpu_ns) - AT_ONCE_NS;
    uint64_t latest_ns = own.last_on_core_ns - (own.cpu_ns - awake_cpu_ns);
    if (left_core_ns >= earliest_ns) return came_at_once ? PLACE_ON_CORE : PLACE_MADE_WAY;
    /* Our waking can also hand the core to a third thread, which keeps it for as long as we wait. */
    uint64_t after_wait_ns = left_core_ns + so_far.queued_ns;
    if (after_wait_ns >= earliest_ns && after_wait_ns <= latest_ns) return PLACE_ON_CORE;
    return left_core_ns + MOMENT_NS >= earliest_ns ? PLACE_JUST_LEFT : PLACE_QUEUED;
}
