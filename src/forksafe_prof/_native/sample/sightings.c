/* Keeps running time from the lines at which the scheduler likes to stop a thread.
 *
 * A thread that shares a core is preempted when the kernel notices that its slice is over, and some system calls make
 * it look: reading a CPU clock, for one. The thread then stands at that call until it runs again, and a late sampler
 * gets in there too. So a call that takes 1% of the time can be in most samples. Only those that interrupt a running
 * thread are fair.
 *
 * The others are still worth having, since most programs have no such call. At a stack that is seen to attract them,
 * they are thinned by the Metropolis rule: it gets the time with a chance that is its weight over that of the last
 * trusted stack, which gets it otherwise. That keeps the proportions of the fair samples. */
#include "sample/sightings.h"

#define MOST_COUNTED 128 /* for one stack, so that an earlier phase of the program is forgotten */
#define MOST_DOUBTED 100
#define ROUND_SIGHTINGS 128
#define FEWEST_FAIR (ROUND_SIGHTINGS / 8)

/* 1 while little is known, and near 0 for a stack that only attracts preemption. */
static float weight(const Sightings *stack) { return (stack->interrupted + 1.0f) / (stack->preempted + 1.0f); }

/* By more than chance would explain. */
static bool attracts_preemption(const Sightings *stack) {
    int excess = stack->preempted - stack->interrupted;
    return excess > 0 && excess * excess >= 3 * (stack->preempted + stack->interrupted);
}

static bool is_believed(SightingTotals *totals, const Sightings *found, const Sightings *trusted) {
    totals->belief += Py_MIN(weight(found) / weight(trusted), 1);
    if (totals->belief < 1) return false;
    totals->belief--;
    return true;
}

static void forget_half_if_full(Sightings *stack) {
    if (Py_MAX(stack->interrupted, stack->preempted) > MOST_COUNTED) stack->interrupted /= 2, stack->preempted /= 2;
}

/* Only neighbours in time are compared, so a change in the machine's load does not count against the code that ran. */
static void count_in_pairs(RecentSightings *recent, Sightings *found, bool is_fair, uint64_t running_ns) {
    if (is_fair && recent->unpaired) {
        found->interrupted++;
        recent->unpaired->preempted++;
        forget_half_if_full(found);
        forget_half_if_full(recent->unpaired);
    }
    if (is_fair) recent->unpaired = NULL, recent->unpaired_ns = 0;
    else if (running_ns >= recent->unpaired_ns) recent->unpaired = found, recent->unpaired_ns = running_ns;
}

static void count_in_round(SightingTotals *totals, bool is_fair) {
    totals->interrupted_in_round += is_fair;
    if (++totals->in_round < ROUND_SIGHTINGS) return;
    totals->are_too_few = totals->interrupted_in_round < FEWEST_FAIR;
    totals->in_round = totals->interrupted_in_round = 0;
}

static SeenStack choose_stack(SightingTotals *totals, RecentSightings *recent, SeenStack found, Sighting sighting) {
    bool can_doubt = recent->trusted.sightings && sighting == SEEN_PREEMPTED;
    if (can_doubt && recent->doubted < MOST_DOUBTED && attracts_preemption(found.sightings)) {
        recent->doubted++;
        return is_believed(totals, found.sightings, recent->trusted.sightings) ? found : recent->trusted;
    }
    recent->doubted = 0;
    return recent->trusted = found;
}

SeenStack sighting_place(SightingTotals *totals, RecentSightings *recent, SeenStack found, Sighting sighting,
                         uint64_t running_ns) {
    SeenStack chosen = choose_stack(totals, recent, found, sighting);
    if (sighting != SEEN_UNJUDGED) {
        count_in_pairs(recent, found.sightings, sighting == SEEN_INTERRUPTED, running_ns);
        count_in_round(totals, sighting == SEEN_INTERRUPTED);
    }
    return chosen;
}
