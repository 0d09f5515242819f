/* Writes a sampler's records, and remembers what they have defined. */
#ifndef FSPROF_SAMPLE_LOG_H
#define FSPROF_SAMPLE_LOG_H

#include "cpython/reader.h"
#include "record/format.h"
#include "sample/sampler.h"
#include "sample/sightings.h"

#define LOG_MAX_NODES 65536
#define LOG_MAX_FUNCTIONS 16384

typedef struct {
    uint64_t function_key;
    uint32_t line, first_child, next_sibling;
    bool is_cut;
    Sightings sightings; /* of the stack that ends here */
} StackNode;

typedef struct {
    uint64_t key;
    uint32_t next; /* in its bucket */
} KnownFunction;

/* Both are filled from the front, so a small program touches a page of each. Entry 0 of the first is the root. */
typedef struct {
    StackNode nodes[LOG_MAX_NODES];
    KnownFunction functions[LOG_MAX_FUNCTIONS];
} LogTables;

typedef struct {
    SampleSink sink;
    LogTables *tables;
    uint32_t node_count, function_count;
    uint16_t buckets[256];
    TickBody *tick; /* the stored tick, while it is the last record */
    uint64_t written_bytes;
    uint64_t defined_bytes, first_defined_bytes; /* since it began anew: in all, and by the first tick */
    /* A record could not be stored, or the tables are full. Nothing is written until `log_begin_anew`. */
    bool has_failed;
    bool is_full; /* it was the tables */
} SampleLog;

void log_begin_anew(SampleLog *log);
bool log_has_defined_too_much(const SampleLog *log); /* then it should begin anew */
/* The node of this stack, as called from the node `parent`. */
uint32_t log_stack(SampleLog *log, uint32_t parent, const ReadStack *stack);
uint32_t log_frame(SampleLog *log, uint32_t parent, const ReadFunction *function); /* one with no line */
void log_name(SampleLog *log, uint32_t tid, ReadText name, bool is_kernels);
void log_state(SampleLog *log, uint32_t tid, const StateBody *state);
void log_sampling(SampleLog *log, const SamplingBody *sampling, const char *fault);
void log_tick(SampleLog *log, uint64_t at_ns, uint64_t due_ns);

#endif
