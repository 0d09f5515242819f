/* What the reader's files for event loops share. A *task* is an asyncio task or a greenlet. */
#ifndef FSPROF_READER_TASKS_H
#define FSPROF_READER_TASKS_H

#include "cpython/reader_parts.h"

/* reader_kinds.c */
typedef enum {
    KIND_OTHER,
    KIND_FUTURE,
    KIND_TASK,
    KIND_GREENLET,
    KIND_CYTHON_FUNCTION,
    KIND_PIPE_TRANSPORT,
    KIND_SERVER_SCOPE, /* the variables of a compiled serve_forever(), such as uvloop's */
} Kind;
Kind kind_of(Reader *reader, uintptr_t object);

/* The slots of a list, a tuple or a set, some of which may be empty; or else `only` one object. */
typedef struct {
    uintptr_t first, only;
    size_t count, slot_bytes;
} Items;
Items items_of(Reader *reader, uintptr_t container); /* none if it is something else */
uintptr_t item_at(Reader *reader, const Items *items, size_t index);
/* In reader_objects.c. The values of a dict or an OrderedDict, as they were inserted; a deleted one is empty. */
Items dict_values(Reader *reader, uintptr_t dict);
uintptr_t dict_key_address(const Items *values, size_t index); /* the value follows it */
uintptr_t referent_of(Reader *reader, uintptr_t weak_reference);
bool is_cython_function(Reader *reader, uintptr_t object, const char *part_of_name);
uintptr_t local_of(Reader *reader, uintptr_t frame, size_t index);

/* How well a task's wait explains that its loop is idle. */
typedef enum {
    RANK_NONE, /* it has ended, or is about to run */
    RANK_FOR_TASKS, /* only another task can end its wait */
    RANK_SERVING, /* it keeps the loop running for the sake of other tasks */
    RANK_FOR_EVENT, /* it waits for something outside the loop */
} Rank;

/* reader_rules.c. What it means that a task is suspended in a certain function. */
typedef struct {
    const char *file, *name; /* how each ends */
    Rank rank;
    AwaitCause cause;
    const char *attribute; /* of its first argument; "" for the argument itself. It holds what the task waits for. */
    bool covers_callee; /* the rule also holds if the innermost function is one that this one called */
} Rule;
const Rule *rule_for(Code *innermost, Code *caller); /* NULL if there is none */

typedef struct {
    Rank rank; /* if it has children, for when none of them explains more */
    AwaitCause cause;
    uint32_t pid;
    Items children;
} Waiting;

/* One reading of a loop's tasks. */
typedef struct {
    Reader *reader;
    const ReadLoop *loop;
    ReadStack *stack; /* gets the frames of each task that is read, unless it is NULL */
    uintptr_t main;
    uint64_t digest; /* of all the frames that were read, in any order */
} Reading;

/* reader_suspended.c */
typedef struct {
    uintptr_t address, previous;
    Code *code;
    uint32_t line;
} Suspended;
bool suspended_frame(Reading *reading, uintptr_t address, Suspended *frame);
void add_frame(Reading *reading, const Suspended *frame); /* the next one inwards */
void add_task(Reader *reader, uintptr_t task);
void begin_paged(Reader *reader, uint64_t most_cost_ns); /* a call that keeps pages, until `copier_end` */
bool may_go_on(Reader *reader); /* false once this call has done as much as one may */

/* reader_asyncio.c and reader_greenlets.c. Each `list` adds the loop's unfinished tasks. */
bool asyncio_find_loop(Reader *reader, const ReadStack *stack, ReadLoop *loop);
void asyncio_list(Reader *reader, const ReadLoop *loop);
Waiting asyncio_read(Reading *reading, uintptr_t future);
ReadText asyncio_name(Reader *reader, uintptr_t task);
bool greenlets_find_hub(Reader *reader, const ReadStack *stack, ReadLoop *loop);
bool greenlets_find_spawned(Reader *reader, ReadLoop *loop);
void greenlets_list(Reader *reader, const ReadLoop *loop);
Waiting greenlets_read(Reading *reading, uintptr_t greenlet);
ReadText greenlets_name(Reader *reader, uintptr_t greenlet);

#endif
