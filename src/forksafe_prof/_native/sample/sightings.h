/* What has been seen of threads with one stack. */
#ifndef FSPROF_SIGHTINGS_H
#define FSPROF_SIGHTINGS_H

#include "native.h"

typedef enum {
    SEEN_UNJUDGED, /* it was not runnable, or the kernel did not say */
    SEEN_INTERRUPTED, /* on a core, at an instant of our choosing */
    SEEN_PREEMPTED, /* where the scheduler had stopped it */
} Sighting;

typedef struct {
    bool has_blocked;
    uint8_t wait; /* the kind, when it last did */
    /* How often it was seen interrupted, and how often it should have been, to judge by how often it was preempted. */
    float interrupted, expected;
} Sightings;

/* Of all stacks. All zeros is a beginning. */
typedef struct {
    float interrupted, preempted; /* lately */
    float belief; /* in doubtful sightings, which adds up until one is believed */
    uint32_t in_round, interrupted_in_round;
    bool were_too_few; /* in some round, to judge the others by */
} SightingTotals;

/* For a sighting that has running time to give. */
void sighting_count(SightingTotals *totals, Sightings *stack, Sighting sighting);
/* Whether the time of a thread that was found preempted at `stack` should stay with the stack that got it last. */
bool sighting_is_misleading(SightingTotals *totals, const Sightings *stack, const Sightings *last);

#endif
