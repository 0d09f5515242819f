/* When to look next. It reads no clock, so a test can step it by hand. */
#ifndef FSPROF_PACE_H
#define FSPROF_PACE_H

#include "native.h"

/* What one look found, and what it cost. */
typedef struct {
    uint64_t at_ns, interval_ns;
    uint64_t late_ns; /* how long after its due time it began; 0 if a fork was the cause */
    uint64_t ran_ns, queued_ns; /* of all the program's threads, in the interval */
    uint64_t own_ns; /* the sampler thread's CPU time in it */
    uint64_t written_bytes;
    bool is_runnable, has_changed; /* of any thread */
    uint32_t slowdown; /* what the capture's budget asks for */
} Look;

typedef struct {
    uint64_t asked_ns, keep_ns; /* as given to `sampler_new` */
    uint64_t period_ns; /* the mean gap between looks at a busy process */
    uint8_t slowed_by; /* why that is longer than was asked */
    uint64_t due_ns;
    bool is_idle; /* the next look is far off, so threads have to be watched */
    bool lacks_timers; /* some cannot be */

    int64_t crowd_ns; /* a new worker of a large pool is taken to be unused until this is spent */
    uint64_t active_ns, noise, bytes_per_look;
    uint32_t stretch, looks, slowdown;
    uint8_t stretched_by;
    Look recent; /* the sum of the last `looks` */
} Pace;

void pace_begin(Pace *pace, uint64_t period_ns, uint64_t keep_ns, bool is_in_crowd, uint64_t now);
void pace_after_look(Pace *pace, const Look *look);
/* Between looks. Returns when to call it again, which is no later than the next look. */
uint64_t pace_follow_budget(Pace *pace, uint32_t slowdown, uint64_t now);

#endif
