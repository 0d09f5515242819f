/* Keeps running time from the lines at which the scheduler likes to stop a thread.
 *
 * A thread that shares a core is preempted when the kernel notices that its slice is over, and some system calls make
 * it look: reading a CPU clock, for one. The thread then stands at that call until it runs again, and a late sampler
 * gets in there too. So a call that takes 1% of the time can be in most samples. Only those that interrupt a running
 * thread are fair.
 *
 * The others are still worth having, since most programs have no such call. They are thinned by the Metropolis rule:
 * the time moves to the new stack with a chance that is the ratio of the two stacks' weights, and otherwise stays.
 * Stacks then get it in the proportions of the fair samples. */
#include "sample/sightings.h"

#define RECENT_SIGHTINGS 32
#define ROUND_SIGHTINGS 256
#define FEWEST_FAIR (ROUND_SIGHTINGS / 8)
#define MOST_COUNTED 128 /* for one stack, so that an earlier phase of the program is forgotten */

void sighting_count(SightingTotals *totals, Sightings *stack, Sighting sighting) {
    if (sighting == SEEN_UNJUDGED) return;
    bool is_fair = sighting == SEEN_INTERRUPTED;
    totals->interrupted += is_fair - totals->interrupted / RECENT_SIGHTINGS;
    totals->preempted += !is_fair - totals->preempted / RECENT_SIGHTINGS;
    if (is_fair) stack->interrupted++;
    else stack->expected += totals->interrupted / totals->preempted;
    if (Py_MAX(stack->interrupted, stack->expected) > MOST_COUNTED) stack->interrupted /= 2, stack->expected /= 2;

    totals->interrupted_in_round += is_fair;
    if (++totals->in_round < ROUND_SIGHTINGS) return;
    totals->were_too_few |= totals->interrupted_in_round < FEWEST_FAIR;
    totals->in_round = totals->interrupted_in_round = 0;
}

/* 1 while little is known, and near 0 for a stack that only attracts preemption. */
static float weight(const Sightings *stack) { return (stack->interrupted + 1) / (stack->expected + 1); }

bool sighting_is_misleading(SightingTotals *totals, const Sightings *stack, const Sightings *last) {
    if (!stack->expected) return false; /* so every stack is shown, and one that has ended for good does not return */
    totals->belief += Py_MIN(weight(stack) / weight(last), 1);
    if (totals->belief < 1) return true;
    totals->belief--;
    return false;
}
