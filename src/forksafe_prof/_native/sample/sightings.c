/* Finds the lines at which the scheduler likes to stop a thread.
 *
 * A thread that shares a core is preempted when the kernel notices that its slice is over, and some system calls make
 * it look: reading a CPU clock, for one. The thread then stands at that call until it runs again, and a late sampler
 * gets in there too. So a call that takes 1% of the time can be in most samples. Only those that interrupt a running
 * thread on time are fair, and such a call is missing from them. */
#include "sample/sightings.h"

#define MOST_EXPECTED 32 /* so that a line that begins to do real work is soon believed */

bool sighting_is_misleading(Sightings *stack, Sighting sighting, float *odds) {
    if (sighting == SEEN_FREELY || stack->has_blocked) return false;
    float is_fair = sighting == SEEN_INTERRUPTED;
    *odds += (is_fair - *odds) / 32;
    stack->interrupted += is_fair;
    stack->expected += *odds;
    if (stack->expected > MOST_EXPECTED) stack->expected /= 2, stack->interrupted /= 2;
    return sighting == SEEN_PREEMPTED && stack->expected > 3 * (stack->interrupted + 1);
}
