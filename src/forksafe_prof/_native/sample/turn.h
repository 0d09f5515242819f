/* The sampler thread's turn on a core, from when it is woken until it sleeps again. */
#ifndef FSPROF_TURN_H
#define FSPROF_TURN_H

#include "sample/proc.h"

/* Where a runnable thread of the program was. */
typedef enum {
    PLACE_ON_CORE, /* at the instant that we woke, and it has not run on since if that core was ours */
    PLACE_MADE_WAY, /* it ran on after that, until the scheduler gave us its core */
    PLACE_JUST_LEFT, /* it gave up a core microseconds before we got ours */
    PLACE_QUEUED,
} Place;

void turn_reset(void); /* for a new sampler thread */
void turn_begin(void);
void turn_end(void);

/* False until the turn after the one in which it is first called, so that an idle process pays for nothing. Till then,
 * the others count from the thread's birth. */
bool turn_is_timed(void);

/* These are about the turn so far, and so cover every stack that has been read in it. */
bool turn_is_unbroken(void); /* the thread has kept its core since it got one */
bool turn_came_at_once(void); /* and it did not wait for that */
Place turn_place_of(uint64_t left_core_ns); /* of a thread that is not on a core now */

#endif
