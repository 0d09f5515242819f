/* Splits a runnable thread's time between running and waiting for a core.
 *
 * A sample's state stands for its whole interval. Giving it the interval's CPU time instead would charge work to the
 * sleep that follows it. But whether a runnable thread has a core cannot be seen at the instant, since the sampler may
 * be the one who took it. So the kernel's totals give the proportion. */
#include "sample/thread_table.h"

#include <unistd.h>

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

uint16_t running_share(ThreadTable *threads, SampledThread *thread, bool is_runnable, uint64_t interval_ns) {
    if (!is_runnable && !thread->ran_ns) return 0;
    QueueTimes before = thread->queue;
    if (!task_queue_times(thread->tid, &thread->schedstat, &thread->queue)) {
        if (thread->ran_ns && !before.turns && thread->tid == (uint32_t)getpid()) threads->lacks |= LACKS_QUEUE_TIMES;
        return is_runnable && thread->ran_ns ? WHOLE_SHARE : 0;
    }
    bool was_runnable = thread->wait.kind == WAIT_FOR_CORE;
    if (is_runnable && was_runnable && thread->queue.turns == before.turns) {
        /* It has not slept and come back, so its CPU time is all that it ran. The rest is a wait that is still going
         * on, or else time that the hypervisor took. */
        thread->queued_ns = interval_ns - Py_MIN(thread->ran_ns, interval_ns);
        thread->queued_ahead_ns += thread->queued_ns;
        remember(thread, interval_ns);
        return share_of(thread->ran_ns, interval_ns);
    }
    uint64_t counted_ns = thread->queue.queued_ns - before.queued_ns;
    thread->queued_ns = counted_ns - Py_MIN(thread->queued_ahead_ns, counted_ns);
    thread->queued_ahead_ns = 0;
    remember(thread, interval_ns);
    if (!is_runnable || !thread->recent_ran_ns) return 0;
    return share_of(thread->recent_ran_ns, thread->recent_ran_ns + thread->recent_queued_ns);
}
