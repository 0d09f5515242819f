/* Finds what each thread is doing at one instant. */
#ifndef FSPROF_OBSERVE_H
#define FSPROF_OBSERVE_H

#include "sample/sample_log.h"
#include "sample/thread_table.h"

typedef struct {
    Reader *reader;
    SampleLog log;
    ThreadTable threads;
    NativeSpell native_spell;
    const ReadThread *states; /* the reader's latest list */
    size_t state_count;
    size_t first_for_awaits; /* the thread whose loop is read first */
    uint64_t listed_ns;
    uint32_t forker, fork_node; /* the thread whose fork has kept us away, or 0; and its stack then */
    SightingTotals sightings;
    bool is_first_look;
    ReadStack stack;
} Observer;

/* Brings each thread's `state` up to date, but for its `since_ns`. Names, and what the stacks need, go to the log. */
void observe_threads(Observer *observer, uint64_t now, uint64_t interval_ns);
void observe_forker(Observer *observer, uint32_t tid, uint64_t now);
/* For a log that has begun anew: gives it every stack and name again. */
void observe_stacks_again(Observer *observer, uint64_t now);

#endif
