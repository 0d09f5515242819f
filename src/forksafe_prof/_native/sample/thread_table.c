/* Keeps the table of threads, and finds cheaply which have run. One whose CPU clock stands still has the same stack. */
#include "sample/thread_table.h"

#include "runtime/runtime.h"
#include "sample/wakeups.h"

#define COLD_PER_LOOK 4
#define WARM_NS (200 * MS_NS)
#define CLOCK_NOISE_NS 10000

void thread_close_files(SampledThread *thread) {
    task_file_close(&thread->schedstat);
    task_file_close(&thread->sched);
    task_file_close(&thread->syscall);
}

static void read_clock(SampledThread *thread, uint64_t now) {
    uint64_t cpu_ns;
    /* A clock that went back is that of a new thread with the same id. The next look adds that. */
    if (!read_cpu_clock(task_cpu_clock(thread->tid), &cpu_ns) || cpu_ns < thread->cpu_ns) {
        thread->has_ended = true;
        return;
    }
    thread->ran_ns += cpu_ns - thread->cpu_ns;
    thread->cpu_ns = cpu_ns;
    if (thread->ran_ns) thread->moved_ns = now, thread->is_warm = true;
}

SampledThread *threads_find(ThreadTable *threads, uint32_t tid, uint64_t now) {
    for (size_t i = 1; i <= threads->count; i++) { /* lists of threads keep their order, so the first try is the best */
        size_t place = (threads->last_found + i) % threads->count;
        if (threads->all[place].tid == tid) return &threads->all[threads->last_found = place];
    }
    if (threads->count >= threads->limit) {
        threads->lacks |= LACKS_SOME_THREADS;
        return NULL;
    }
    SampledThread *thread = &threads->all[threads->count];
    *thread = (SampledThread){
        .tid = tid, .is_new = true, .is_warm = true, .found_ns = now, .moved_ns = now, .wait = {WAIT_FOR_OTHER}};
    thread->may_be_renamed = true; /* one that is found at a fork is no longer new at the next look */
    thread->is_ours = thread_is_ours(tid) || tid == proc_own_tid();
    if (tid) read_clock(thread, now);
    if (!tid || thread->has_ended) return NULL;
    threads->last_found = threads->count++;
    return thread;
}

typedef struct {
    ThreadTable *threads;
    uint64_t now;
} Listing;

static void on_listed(void *context, uint32_t tid) {
    Listing *listing = context;
    /* Otherwise this could be a new thread of ours. One of the program's is found by a later listing. */
    if (os_threads_are_named()) threads_find(listing->threads, tid, listing->now);
}

/* With many threads, one read of the process's clock tells whether any of the cold ones has run. That clock lags for a
 * thread that is on a core, and is compared only roughly, so a few of them are also asked in turn. */
static bool cold_ones_have_run(ThreadTable *threads, uint64_t now) {
    for (int i = 0; i < COLD_PER_LOOK; i++) read_clock(&threads->all[threads->next_cold++ % threads->count], now);
    uint64_t explained_ns = 0, own_ns = 0;
    for (size_t i = 0; i < threads->count; i++) {
        if (threads->all[i].tid != proc_own_tid()) explained_ns += threads->all[i].cpu_ns;
    }
    read_cpu_clock(CLOCK_THREAD_CPUTIME_ID, &own_ns);
    read_cpu_clock(CLOCK_PROCESS_CPUTIME_ID, &threads->process_ns);
    uint64_t unexplained_ns = threads->process_ns - own_ns - explained_ns;
    if (llabs((long long)(unexplained_ns - threads->unexplained_ns)) < CLOCK_NOISE_NS) return false;
    threads->unexplained_ns = unexplained_ns;
    return true;
}

void threads_update(ThreadTable *threads, uint64_t now) {
    bool are_few = threads->count <= FEW_THREADS, has_lost_one = false;
    SampledThread *end = threads->all + threads->count;
    for (SampledThread *thread = threads->all; thread != end; thread++) {
        /* A new thread is warm only for want of a history. Among many, that is too dear to go on with. */
        bool is_unproven = thread->is_new && !are_few;
        thread->ran_ns = thread->queued_ns = 0;
        thread->is_new = false;
        if (are_few || thread->is_warm || thread->is_ours) read_clock(thread, now);
        bool has_cooled = now - thread->moved_ns > WARM_NS || (is_unproven && !thread->ran_ns);
        if (thread->is_warm && has_cooled && thread->wait.kind != WAIT_FOR_CORE && thread->has_stack) {
            thread->is_warm = false;
            thread_close_files(thread);
        }
    }
    uint64_t process_before_ns = threads->process_ns, known_ns = 0;
    if (are_few) read_cpu_clock(CLOCK_PROCESS_CPUTIME_ID, &threads->process_ns);
    bool asks_all = !are_few && cold_ones_have_run(threads, now);
    for (SampledThread *thread = threads->all; thread != end; thread++) {
        if (asks_all && !thread->is_warm && !thread->is_ours) {
            read_clock(thread, now);
            threads->unexplained_ns -= thread->ran_ns;
        }
        has_lost_one |= thread->has_ended;
        known_ns += thread->ran_ns;
        if (thread->has_ended) threads->owed_to_young_ns += thread->owed_ns;
    }
    threads->strangers_ns = process_before_ns ? (int64_t)(threads->process_ns - process_before_ns - known_ns) : 0;
    threads->owed_to_young_ns += threads->strangers_ns;
    size_t count = proc_count_threads();
    if (!count) threads->lacks |= LACKS_NATIVE_THREADS;
    else if (has_lost_one || count != threads->count) proc_list_threads(on_listed, &(Listing){threads, now});
}

void threads_drop_ended(ThreadTable *threads) {
    size_t kept = 0;
    for (size_t i = 0; i < threads->count; i++) {
        SampledThread *thread = &threads->all[i];
        if (thread->has_ended) {
            thread_close_files(thread);
            wakeups_forget(thread->tid);
        } else if (kept++ != i) {
            threads->all[kept - 1] = *thread;
        }
    }
    threads->count = kept;
}
