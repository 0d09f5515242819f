/* What has been seen of threads with one stack. */
#ifndef FSPROF_SIGHTINGS_H
#define FSPROF_SIGHTINGS_H

#include "native.h"

typedef enum {
    SEEN_UNJUDGED, /* there was nothing to judge it by */
    SEEN_INTERRUPTED, /* on a core, at an instant of our choosing */
    SEEN_PREEMPTED, /* where the scheduler had stopped it, for all we know */
} Sighting;

typedef struct {
    bool has_blocked;
    uint8_t wait; /* the kind, when it last did */
    uint8_t interrupted, preempted; /* of the pairs of sightings, one of each kind, that have been counted */
} Sightings;

typedef struct {
    uint32_t node, flags;
    Sightings *sightings; /* NULL if there is no stack */
} SeenStack;

/* Of one thread. All zeros is a beginning. */
typedef struct {
    SeenStack trusted; /* the latest; it gets the time of those that are not believed */
    /* Of the sightings since it was last interrupted, the one with the most running time. */
    Sightings *unpaired;
    uint64_t unpaired_ns;
    uint8_t doubted; /* sightings since `trusted` */
} RecentSightings;

/* Of all threads. All zeros is a beginning. */
typedef struct {
    float belief; /* in doubtful sightings, which adds up until one is believed */
    uint32_t in_round, interrupted_in_round;
    bool are_too_few; /* the fair ones of the last round, to judge the others by */
} SightingTotals;

/* Returns the stack that should get the running time of this sighting. */
SeenStack sighting_place(SightingTotals *totals, RecentSightings *recent, SeenStack found, Sighting sighting,
                         uint64_t running_ns);

#endif
