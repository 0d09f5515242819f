/* Samples this process's threads into a capture or a ring. Nothing here needs the GIL, and only the sampler thread
 * calls it, except where a comment says otherwise. */
#ifndef FSPROF_SAMPLER_H
#define FSPROF_SAMPLER_H

#include "native.h"

typedef struct {
    /* Returns the stored body, which may be changed in place until the next append; NULL if it was not stored. */
    void *(*append)(void *context, uint8_t type, uint32_t thread, const void *body, size_t size);
    /* For a ring, when an append has failed: begins a chunk, in which nothing is defined yet. NULL for a capture. */
    void (*begin_chunk)(void *context);
    void *context;
    /* For a capture: by how many times to lengthen the period, for lack of room. NULL for a ring. */
    uint32_t (*slowdown)(void *context);
    /* Likewise: how many bytes of frames and nodes may be in force. */
    uint64_t (*most_defined_bytes)(void *context);
} SampleSink;

typedef struct Sampler Sampler;

/* The first sample stands for the time from `since_ns`. With `keep_ns`, the sink is a ring that should hold that much
 * of the past. Its memory is mappings that a child does not inherit. NULL if there is no memory. */
Sampler *sampler_new(SampleSink sink, uint64_t period_ns, uint64_t since_ns, uint64_t keep_ns);
/* Samples if one is due, or a thread has woken from idleness. Returns when to call again. */
uint64_t sampler_run(Sampler *sampler);
/* Before the thread leaves for a fork. If a look falls due meanwhile, it finds `forker` where that is now. */
void sampler_note_fork(Sampler *sampler, uint32_t forker);
/* Writes that the last sample holds until now, or until `end_ns` if that is earlier, and frees the sampler. */
void sampler_end(Sampler *sampler, uint64_t end_ns);

/* The OS thread is replaced at each fork. These are its first call and its last; its samplers carry over. */
void sampler_thread_begin(void);
void sampler_thread_end(void);
/* Waits until the deadline, or until `word` differs from `seen` and `sampler_wake` is called. May return early. */
void sampler_wait(uint32_t *word, uint32_t seen, uint64_t deadline_ns);
void sampler_wake(uint32_t *word); /* from any thread, at any time */
void sampler_reset_in_child(ForkFacts fork);

#endif
