/* Samples come at the rate that was asked, except while the process is idle, the machine is short of cores, a ring
 * would turn too soon, or a capture's budget is running out. */
#include "sample/pace.h"

#include "record/format.h"

/* An idle process is looked at after this fraction of the time that it has been idle. The end of a wait is then placed
 * to within half of that. */
#define IDLE_FRACTION 8
#define SHORTEST_IDLE_GAP_NS (10 * MS_NS) /* timers on CPU clocks are no finer than the kernel's tick */
#define UNWATCHED_GAP_NS (250 * MS_NS)
#define CROWD_GAP_NS (250 * MS_NS)
#define LONGEST_PERIOD_NS (1000 * MS_NS)
#define LONGEST_BUDGET_PERIOD_NS (600000 * MS_NS)
#define BUDGET_CHECK_NS (250 * MS_NS)
#define CROWD_NS (20 * MS_NS) /* of CPU time; each return from idleness counts as a quarter */
#define LOOKS_TO_JUDGE 8
#define MOST_STRETCH 32
#define RING_BYTES_KEPT (320u << 10) /* a ring's full chunks, less what each repeats at its start */

/* A linear congruential generator of our own: the state of libc's belongs to the program. */
static uint64_t random_below(Pace *pace, uint64_t limit) {
    pace->noise = pace->noise * 6364136223846793005ULL + 1442695040888963407ULL;
    return (uint64_t)((double)(pace->noise >> 11) * 0x1p-53 * (double)limit);
}

void pace_begin(Pace *pace, uint64_t period_ns, uint64_t keep_ns, bool is_in_crowd, uint64_t now) {
    *pace = (Pace){.asked_ns = period_ns, .keep_ns = keep_ns, .period_ns = period_ns, .stretch = 1};
    pace->crowd_ns = is_in_crowd ? CROWD_NS : 0;
    pace->active_ns = pace->noise = now;
    pace->due_ns = now + random_below(pace, period_ns);
}

/* `margin` makes each test that many times easier to meet. */
static uint8_t reason_to_slow(const Pace *pace, uint64_t margin) {
    const Look *sum = &pace->recent;
    if (margin * sum->own_ns > sum->interval_ns / 5) return SLOWED_BY_COST;
    bool is_late = margin * sum->late_ns > pace->looks * Py_MAX(pace->period_ns, 10 * MS_NS);
    bool is_starved = margin * sum->queued_ns > 4 * sum->ran_ns && margin * sum->queued_ns > sum->interval_ns / 2;
    return is_late || (is_starved && margin * sum->own_ns > sum->ran_ns / 10) ? SLOWED_BY_LOAD : SLOWED_BY_NOTHING;
}

static void give_way(Pace *pace, const Look *look) {
    Look *sum = &pace->recent;
    sum->interval_ns += look->interval_ns;
    /* One stall of the whole machine is no shortage of cores, nor one slow look a lasting cost. */
    sum->late_ns += Py_MIN(look->late_ns, 2 * Py_MAX(pace->period_ns, 10 * MS_NS));
    sum->ran_ns += look->ran_ns;
    sum->queued_ns += look->queued_ns;
    sum->own_ns += Py_MIN(look->own_ns, look->interval_ns / 2);
    if (++pace->looks < LOOKS_TO_JUDGE) return;
    uint8_t reason = reason_to_slow(pace, 1);
    if (reason) {
        pace->stretch = Py_MIN(2 * pace->stretch, (uint32_t)MOST_STRETCH);
        pace->stretched_by = reason;
    } else if (!reason_to_slow(pace, 3)) { /* twice the rate must not bring the reason back */
        pace->stretch = Py_MAX(pace->stretch / 2, 1u);
    }
    pace->looks = 0;
    *sum = (Look){0};
}

static void choose_period(Pace *pace, const Look *look) {
    uint64_t longest_ns = Py_MAX(pace->asked_ns, LONGEST_PERIOD_NS);
    pace->period_ns = Py_MIN(pace->asked_ns * pace->stretch, longest_ns);
    pace->slowed_by = pace->stretch > 1 ? pace->stretched_by : SLOWED_BY_NOTHING;
    pace->bytes_per_look = (7 * pace->bytes_per_look + look->written_bytes) / 8;
    uint64_t fitting_ns = pace->keep_ns / RING_BYTES_KEPT * pace->bytes_per_look;
    while (pace->period_ns < Py_MIN(fitting_ns, longest_ns)) { /* in steps, since each change is recorded */
        pace->period_ns = Py_MIN(pace->period_ns * 3 / 2 + 1, longest_ns);
        pace->slowed_by = SLOWED_BY_RING;
    }
    pace->slowdown = look->slowdown;
    uint64_t frugal_ns = Py_MIN(pace->asked_ns * look->slowdown, LONGEST_BUDGET_PERIOD_NS);
    if (frugal_ns > pace->period_ns) pace->period_ns = frugal_ns, pace->slowed_by = SLOWED_BY_BUDGET;
}

uint64_t pace_follow_budget(Pace *pace, uint32_t slowdown, uint64_t now) {
    if (pace->slowed_by != SLOWED_BY_BUDGET) return pace->due_ns;
    if (slowdown < pace->slowdown) pace->due_ns = Py_MIN(pace->due_ns, now + pace->asked_ns * slowdown);
    return Py_MIN(pace->due_ns, now + BUDGET_CHECK_NS);
}

void pace_after_look(Pace *pace, const Look *look) {
    if (pace->is_idle) pace->stretch = 1;
    else give_way(pace, look);
    choose_period(pace, look);
    if (look->is_runnable || look->has_changed || look->ran_ns > look->interval_ns / 50) {
        pace->active_ns = look->at_ns;
        pace->crowd_ns -= (int64_t)(look->ran_ns + (pace->is_idle ? CROWD_NS / 4 : 0));
    }
    uint64_t idle_gap_ns = (look->at_ns - pace->active_ns) / IDLE_FRACTION;
    /* Most of a large new pool only waits for work. Backing off by degrees would cost more than starting it did. */
    if (pace->crowd_ns > 0 && !look->is_runnable) idle_gap_ns = Py_MAX(idle_gap_ns, CROWD_GAP_NS);
    idle_gap_ns = Py_MIN(idle_gap_ns, pace->lacks_timers ? UNWATCHED_GAP_NS : LONGEST_PERIOD_NS);
    pace->is_idle = idle_gap_ns >= Py_MAX(2 * pace->period_ns, SHORTEST_IDLE_GAP_NS);
    /* Vary the gap, or samples could keep hitting one phase of a periodic program. A missed sample is not made up for:
     * the next one stands for more time. */
    uint64_t gap_ns = (pace->is_idle ? idle_gap_ns : pace->period_ns) - pace->period_ns / 2;
    uint64_t from_ns = Py_MIN(pace->due_ns, look->at_ns);
    pace->due_ns = from_ns + gap_ns + random_below(pace, pace->period_ns);
    /* A late look tends to come just as a thread gets its turn on a core. With a full gap after it, none would ever
     * fall within such a turn. */
    uint64_t soonest_ns = look->at_ns + pace->period_ns / 16;
    if (pace->due_ns < soonest_ns) pace->due_ns = soonest_ns + random_below(pace, pace->period_ns);
}
