/* The sampler thread's turn on a core, from when it is woken until it sleeps again. */
#ifndef FSPROF_TURN_H
#define FSPROF_TURN_H

#include "sample/proc.h"

/* How a thread that is queued for a core came to leave one. */
typedef enum {
    LEFT_AS_WE_WOKE, /* our waking interrupted it */
    LEFT_FOR_US, /* it ran on after that, until the scheduler gave us its core */
    LEFT_OTHERWISE,
} Leaving;

void turn_reset(void); /* for a new sampler thread */
void turn_begin(void);
void turn_end(void);

/* These are about the turn so far, and so cover every stack that has been read in it. */
bool turn_is_unbroken(void); /* the thread has kept its core since it got one */
bool turn_came_at_once(void); /* and it did not wait for that */
Leaving turn_explain_leaving(uint64_t left_core_ns);

#endif
