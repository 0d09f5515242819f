/* What has been seen of threads with one stack. */
#ifndef FSPROF_SIGHTINGS_H
#define FSPROF_SIGHTINGS_H

#include "native.h"

typedef enum {
    SEEN_FREELY, /* it had no rival for its core, or was not runnable */
    SEEN_INTERRUPTED, /* on a core, at an instant of our choosing */
    SEEN_PREEMPTED, /* where the scheduler had stopped it */
} Sighting;

typedef struct {
    bool has_blocked;
    uint8_t wait; /* the kind, when it last did */
    /* How often it was seen interrupted, and how often it would have been if it were like other stacks. */
    float interrupted, expected;
} Sightings;

/* Counts the sighting, and returns whether it says more about the scheduler than about the program. `odds` is kept for
 * it between calls. */
bool sighting_is_misleading(Sightings *stack, Sighting sighting, float *odds);

#endif
