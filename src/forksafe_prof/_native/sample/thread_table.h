/* The process's threads, as one sampler knows them. */
#ifndef FSPROF_THREAD_TABLE_H
#define FSPROF_THREAD_TABLE_H

#include "cpython/reader.h"
#include "sample/awaits.h"
#include "sample/sightings.h"
#include "sample/waits.h"

#define MAX_SAMPLED_THREADS 8192
#define FEW_THREADS 16 /* up to this many, every clock and thread state is read at every look */

typedef struct {
    uint32_t tid;
    bool is_ours, is_new, has_ended;
    bool is_warm; /* it has run lately, so it is asked about at every look */

    /* By the kernel's clocks. `ran_ns` and `queued_ns` are since the look before. */
    uint64_t cpu_ns, ran_ns, queued_ns, found_ns, moved_ns;
    QueueTimes queue;
    uint64_t queued_ahead_ns; /* of a wait for a core that the kernel will count when it ends */
    uint64_t recent_ran_ns, recent_queued_ns;
    int64_t owed_ns; /* its CPU time, less the running time of its samples */
    int64_t owed_queue_ns; /* the same for its waits for a core */
    TaskFile schedstat, sched, syscall;

    /* Its states in the reader's list of threads: the first, and how many. */
    uint32_t first_state, state_count;
    bool is_python, has_python_name;

    Wait wait; /* at its last look */
    bool is_in_library_wait; /* it waits for a lock in `threading`, so not for native threads */
    bool is_in_event_loop; /* asyncio's */
    Awaits awaits;
    bool is_where_it_blocks; /* some thread has been seen blocked with the stack that it has now */
    Sighting sighting;
    RecentSightings recent;
    uint64_t runnable_ns; /* when it was last found so */
    StateBody state, written;
    bool is_written, has_stack;
    uint64_t wake_due_ns; /* until then, no further wake is written */
    uint64_t unseen_ns; /* CPU time that it used between the rare looks at an idle process */
    bool is_bursting; /* it has been runnable at every look since the process was idle */

    bool may_be_renamed; /* it has run since its name was read */
    uint8_t name_reads;
    uint64_t name_hash, name_due_ns;
} SampledThread;

typedef struct {
    SampledThread *all; /* MAX_SAMPLED_THREADS of them, in the order found */
    size_t count, limit, last_found, next_cold;
    uint64_t unexplained_ns; /* the process's CPU time less its threads', when all were last asked */
    uint64_t process_ns; /* the process's CPU clock */
    int64_t strangers_ns; /* its CPU time since the look before, less that of the threads which that look knew */
    int64_t owed_to_young_ns; /* as a thread's `owed_ns`, for those just found and those never seen */
    bool was_idle;
    uint8_t lacks; /* what the kernel has not told */
} ThreadTable;

/* thread_table.c */
void threads_update(ThreadTable *threads, uint64_t now); /* finds who has begun, run or ended */
SampledThread *threads_find(ThreadTable *threads, uint32_t tid,
                            uint64_t now); /* adds it if need be; NULL if it cannot */
void threads_drop_ended(ThreadTable *threads);
void thread_close_files(SampledThread *thread);

/* shares.c: the part of the interval that a thread had a core, given whether it is runnable now. */
uint16_t running_share(ThreadTable *threads, SampledThread *thread, bool is_runnable, uint64_t now,
                       uint64_t interval_ns);
void return_share(ThreadTable *threads, SampledThread *thread, uint64_t now, uint64_t interval_ns);
uint16_t share_by_clock(ThreadTable *threads, SampledThread *thread, uint64_t now, uint64_t interval_ns);
bool was_woken_during_look(SampledThread *thread, bool is_runnable, uint64_t interval_ns);
bool thread_is_on_another_core(const SampledThread *thread);

/* native_work.c: sets each Python thread's `native_share`. */
typedef struct {
    uint64_t began_ns, seen_ns; /* of the latest run of looks that found native threads at work */
} NativeSpell;
void share_native_work(ThreadTable *threads, NativeSpell *spell, uint64_t now, uint64_t interval_ns);

#endif
