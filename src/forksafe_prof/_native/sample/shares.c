/* Tells running from waiting for a core.
 *
 * What holds at the instant stands for the whole interval. Giving a sample the interval's CPU time instead would charge
 * work to the sleep that follows it, or to the system call in which the thread lost its core. */
#include "sample/thread_table.h"
#include "sample/turn.h"

#define MOST_OWED_NS (50 * MS_NS)
#define YOUNG_NS (50 * MS_NS)

static uint16_t share_of(uint64_t part_ns, uint64_t whole_ns) {
    return part_ns >= whole_ns ? WHOLE_SHARE : (uint16_t)((double)part_ns / (double)whole_ns * WHOLE_SHARE);
}

static void remember(SampledThread *thread, uint64_t interval_ns) {
    uint64_t sum_ns = thread->ran_ns + thread->queued_ns;
    /* A new thread's totals are from its birth, and must not outweigh what follows. */
    double weight = thread->is_new && sum_ns > interval_ns ? (double)interval_ns / (double)sum_ns : 1;
    thread->recent_ran_ns = thread->recent_ran_ns * 3 / 4 + (uint64_t)(weight * (double)thread->ran_ns);
    thread->recent_queued_ns = thread->recent_queued_ns * 3 / 4 + (uint64_t)(weight * (double)thread->queued_ns);
}

/* At any moment since this look began: it may have blocked again by now. */
bool thread_is_on_another_core(const SampledThread *thread) {
    uint64_t cpu_ns;
    return read_cpu_clock(task_cpu_clock(thread->tid), &cpu_ns) && cpu_ns != thread->cpu_ns;
}

/* For a runnable thread. It also sets the sighting. */
static Place find_place(SampledThread *thread) {
    CoreTimes times;
    Place place = PLACE_QUEUED;
    if (thread_is_on_another_core(thread)) place = turn_is_unbroken() ? PLACE_ON_CORE : PLACE_MADE_WAY;
    else if (task_core_times(thread->tid, &thread->sched, &times)) place = turn_place_of(times.last_on_core_ns);
    thread->sighting = place == PLACE_ON_CORE ? SEEN_INTERRUPTED : SEEN_PREEMPTED;
    return place;
}

static bool had_core(Place place) { return place == PLACE_ON_CORE || place == PLACE_MADE_WAY; }

/* Brings `queued_ns` up to date. Returns whether the thread has kept its place, on a core or in the queue for one. */
static bool count_queue_time(SampledThread *thread, QueueTimes times, bool was_always_runnable, uint64_t interval_ns) {
    bool has_kept_place = was_always_runnable && times.turns == thread->queue.turns;
    if (has_kept_place) { /* the rest is a wait that is still going on, or time that the hypervisor took */
        thread->queued_ns = interval_ns - Py_MIN(thread->ran_ns, interval_ns);
        thread->queued_ahead_ns += thread->queued_ns;
    } else {
        uint64_t counted_ns = times.queued_ns - thread->queue.queued_ns;
        thread->queued_ns = counted_ns - Py_MIN(thread->queued_ahead_ns, counted_ns);
        thread->queued_ahead_ns = 0;
    }
    thread->queue = times;
    remember(thread, interval_ns);
    return has_kept_place;
}

/* Short threads are seen a few times or never, so they have one account between them. */
static int64_t *account_of(ThreadTable *threads, SampledThread *thread, uint64_t now) {
    return now - thread->found_ns < YOUNG_NS ? &threads->owed_to_young_ns : &thread->owed_ns;
}

/* On a busy machine the sampler gets in mostly when some thread gives up its core, so it finds too few threads running.
 * Their CPU clocks correct that: what is owed goes first to samples on a core, and what those cannot hold to samples
 * that were preempted. A thread that is queued where it is known to block has been woken, and has yet to run. */
static uint16_t pay_owed_time(const SampledThread *thread, int64_t owed_ns, Place place, uint64_t interval_ns) {
    int64_t slack_ns = (int64_t)Py_MIN(interval_ns, MOST_OWED_NS / 4);
    bool is_between_jobs = thread->is_where_it_blocks || (!thread->state.node && (thread->is_new || thread->is_python));
    if (!had_core(place) && is_between_jobs) return 0;
    owed_ns += place == PLACE_ON_CORE ? 2 * slack_ns : place == PLACE_MADE_WAY ? 0 : -slack_ns;
    return share_of((uint64_t)Py_MAX(owed_ns, 0), interval_ns);
}

static uint16_t find_share(ThreadTable *threads, SampledThread *thread, bool has_kept_place, uint64_t now,
                           uint64_t interval_ns) {
    if (has_kept_place && !thread->ran_ns) return 0;
    uint64_t recent_ns = thread->recent_ran_ns + thread->recent_queued_ns;
    uint16_t usual = recent_ns ? share_of(thread->recent_ran_ns, recent_ns) : 0;
    bool seldom_waits = usual >= WHOLE_SHARE * 9 / 10;
    if (seldom_waits && thread->ran_ns >= interval_ns * 9 / 10 && !thread->is_new) {
        if (turn_came_at_once()) thread->sighting = SEEN_INTERRUPTED;
        else find_place(thread);
        return has_kept_place ? share_of(thread->ran_ns, interval_ns) : usual;
    }
    Place place = find_place(thread);
    if (had_core(place) && seldom_waits && !thread->is_new) return WHOLE_SHARE;
    int64_t owed_ns = *account_of(threads, thread, now);
    /* A call that blocks for microseconds at a time is seldom caught on a core, but it has just been on one. */
    if (place == PLACE_JUST_LEFT && thread->is_where_it_blocks && owed_ns > 2 * (int64_t)interval_ns)
        return thread->sighting = SEEN_UNJUDGED, WHOLE_SHARE;
    return pay_owed_time(thread, owed_ns, place, interval_ns);
}

uint16_t running_share(ThreadTable *threads, SampledThread *thread, bool is_runnable, uint64_t now,
                       uint64_t interval_ns) {
    thread->sighting = SEEN_UNJUDGED;
    if (!is_runnable && !thread->ran_ns) return 0;
    QueueTimes times;
    if (!task_queue_times(thread->tid, &thread->schedstat, &times)) {
        if (thread->tid == proc_first_tid()) threads->lacks |= LACKS_QUEUE_TIMES; /* any other may just have ended */
        return is_runnable && thread->ran_ns ? WHOLE_SHARE : 0;
    }
    bool was_runnable = thread->wait.kind == WAIT_FOR_CORE;
    bool has_kept_place = count_queue_time(thread, times, is_runnable && was_runnable, interval_ns);
    if (threads->was_idle) { /* its state will stand for the length of its burst, not for the interval */
        thread->owed_ns = threads->owed_to_young_ns = 0;
        uint64_t burst_ns = thread->ran_ns + thread->unseen_ns;
        return is_runnable && thread->ran_ns ? share_of(burst_ns, burst_ns + thread->queued_ns) : 0;
    }
    int64_t *owed_ns = account_of(threads, thread, now);
    if (!thread->is_new) *owed_ns += (int64_t)Py_MIN(thread->ran_ns, interval_ns);
    uint16_t share = is_runnable ? find_share(threads, thread, has_kept_place, now, interval_ns) : 0;
    if (thread->sighting && !turn_is_timed()) thread->sighting = SEEN_UNJUDGED;
    *owed_ns -= (int64_t)(interval_ns * share / WHOLE_SHARE);
    /* Chance makes it drift, and an old debt must not land on other code. */
    int64_t most_ns = (int64_t)Py_MAX(MOST_OWED_NS, 4 * interval_ns);
    *owed_ns = Py_MAX(Py_MIN(*owed_ns, most_ns), -(int64_t)MOST_OWED_NS);
    return share;
}

/* For a sample that is not written after all. A later one gets its time. */
void return_share(ThreadTable *threads, SampledThread *thread, uint64_t now, uint64_t interval_ns) {
    *account_of(threads, thread, now) += (int64_t)(interval_ns * thread->state.running_share / WHOLE_SHARE);
}

/* For a thread that is known to have been in one call for the interval. */
uint16_t share_by_clock(ThreadTable *threads, SampledThread *thread, uint64_t now, uint64_t interval_ns) {
    int64_t *owed_ns = account_of(threads, thread, now), before_ns = *owed_ns;
    running_share(threads, thread, false, now, interval_ns);
    *owed_ns = before_ns;
    return share_of(thread->ran_ns, threads->was_idle ? thread->ran_ns + thread->queued_ns + 1 : interval_ns);
}

/* A wait of microseconds often ends while we have the thread's core, and is then seen as a wait for that. The kernel's
 * count of the time in the queue says how many of those sightings can be true. */
bool was_woken_during_look(SampledThread *thread, bool is_runnable, uint64_t interval_ns) {
    uint16_t share = thread->state.running_share;
    int64_t *owed_ns = &thread->owed_queue_ns;
    *owed_ns = Py_MIN(*owed_ns + (int64_t)Py_MIN(thread->queued_ns, interval_ns), (int64_t)MOST_OWED_NS);
    if (!is_runnable) return false;
    if (!share && thread->is_where_it_blocks && thread->ran_ns && *owed_ns < -(int64_t)interval_ns) return true;
    *owed_ns -= (int64_t)(interval_ns * (WHOLE_SHARE - share) / WHOLE_SHARE);
    *owed_ns = Py_MAX(*owed_ns, -3 * (int64_t)interval_ns);
    return false;
}
