/* Finds a thread's event loop, lists its tasks, and chooses the chain of them that an idle loop is waiting on.
 *
 * The choice starts at the task that the loop is run for, and goes down through what each task awaits. Of several
 * children, those of the best rank take turns. If that ends in no wait for an event, the loop's other tasks are tried.
 */
#include "cpython/reader_tasks.h"

#define MAX_DEPTH 64 /* of tasks that await tasks */
#define FEW_SLOTS 128
#define DRAWS 32
#define MAX_ATTEMPTS 3
#define SAMPLE_COST_NS (30 * MS_NS)
#define LISTING_COST_NS (500 * MS_NS)

typedef struct {
    Reading reading;
    ReadStack *stack; /* the chain */
    uint64_t turn; /* a fraction of 2**64; each choice uses up its leading digits */
    uint64_t noise;
    bool only_leaves; /* of the candidates: one that awaits others is represented by those */
    bool has_others; /* some choice could have gone otherwise */
    uint64_t digest; /* as it was at that choice, beyond which it depends on the turn */
} Search;

static void begin(Reader *reader, uint64_t most_cost_ns) {
    begin_paged(reader, most_cost_ns);
    codes_begin(reader);
}

static uint64_t end(Reader *reader) {
    if (reader->tasks.is_stopped) reader->tasks.listed_state = 0; /* the list may be incomplete */
    copier_end(&reader->copier);
    return reader->tasks.pages.cost_ns;
}

bool reader_loop(Reader *reader, const ReadThread *thread, const ReadStack *stack, ReadLoop *loop) {
    if (reader->tasks.listed_state == thread->state) reader->tasks.listed_state = 0;
    if (!stack->count || !objects_are_known) return false;
    *loop = (ReadLoop){.thread = *thread};
    copier_begin(&reader->copier);
    bool is_found = greenlets_find_hub(reader, stack, loop) || asyncio_find_loop(reader, stack, loop) ||
                    greenlets_find_spawned(reader, loop);
    copier_end(&reader->copier);
    loop->is_in_greenlet = loop->is_gevent && !loop->main;
    return is_found;
}

/* The list holds until the thread's stack is read again, so a loop that stands still is listed once. */
static void list_tasks(Reader *reader, const ReadLoop *loop) {
    if (reader->tasks.listed_state == loop->thread.state) return;
    reader->tasks.listed_state = loop->thread.state;
    reader->tasks.count = 0;
    reader->tasks.main = loop->main;
    (loop->is_gevent ? greenlets_list : asyncio_list)(reader, loop);
    reader->tasks.is_list_cut = !may_go_on(reader);
}

uint32_t reader_count_tasks(Reader *reader, const ReadLoop *loop, uint64_t *cost_ns) {
    begin(reader, SAMPLE_COST_NS);
    list_tasks(reader, loop);
    bool is_known = !reader->tasks.is_list_cut || reader->tasks.count == MAX_TASKS;
    *cost_ns = end(reader);
    return is_known ? reader->tasks.count + loop->is_in_greenlet : 0;
}

static Waiting read_task(Reading *reading, uintptr_t task) {
    if (!task) return (Waiting){RANK_NONE};
    return (reading->loop->is_gevent ? greenlets_read : asyncio_read)(reading, task);
}

static void empty(ReadStack *stack) { memset(stack, 0, offsetof(ReadStack, frames)); }

bool reader_each_task(Reader *reader, const ReadLoop *loop, TaskVisitor visit, void *context) {
    ReadStack stack;
    Reading reading = {reader, loop, &stack};
    begin(reader, LISTING_COST_NS - Py_MIN(reader->tasks.visits_cost_ns, LISTING_COST_NS));
    list_tasks(reader, loop);
    for (size_t i = 0; i < reader->tasks.count && may_go_on(reader); i++) {
        uintptr_t task = reader->tasks.all[i];
        codes_begin(reader);
        empty(&stack);
        read_task(&reading, task);
        if (stack.count && codes_confirm(reader))
            visit(context, loop->is_gevent ? greenlets_name(reader, task) : asyncio_name(reader, task), &stack);
    }
    bool is_whole = may_go_on(reader) && reader->tasks.count < MAX_TASKS;
    reader->tasks.visits_cost_ns += end(reader);
    return is_whole;
}

/* The tasks above one, so that a ring of tasks that await each other ends. */
typedef struct Path {
    uintptr_t task;
    const struct Path *above;
    int depth;
} Path;

static bool may_enter(const Path *path, uintptr_t task) {
    for (const Path *step = path; step; step = step->above) {
        if (step->task == task) return false;
    }
    return !path || path->depth < MAX_DEPTH;
}

/* The best of the waits that this task leads to. */
static Rank rank_of(Search *search, uintptr_t task, const Path *above) {
    Reader *reader = search->reading.reader;
    if (!may_enter(above, task)) return RANK_FOR_TASKS;
    Waiting waiting = read_task(&search->reading, task);
    if (search->only_leaves && waiting.children.count) return RANK_NONE;
    Path path = {task, above, above ? above->depth + 1 : 1};
    for (size_t i = 0; i < waiting.children.count && waiting.rank < RANK_FOR_EVENT && may_go_on(reader); i++) {
        Rank rank = rank_of(search, item_at(reader, &waiting.children, i), &path);
        waiting.rank = Py_MAX(waiting.rank, rank);
    }
    return waiting.rank;
}

/* The tasks to choose one from, and the chain that the choice has led to so far. */
typedef struct {
    const Items *items; /* NULL for the loop's list */
    size_t count;
    const Path *path;
    Rank least; /* none of a lower rank will do */
    uint32_t frames_above, cut_above;
    Waiting found; /* its rank is RANK_NONE until one is found */
} Choice;

static Waiting follow(Search *search, uintptr_t task, const Path *above);

static uintptr_t candidate(const Search *search, const Choice *choice, size_t index) {
    Reader *reader = search->reading.reader;
    return choice->items ? item_at(reader, choice->items, index) : reader->tasks.all[index];
}

/* Its chain replaces that of any candidate that was taken before. */
static void take(Search *search, Choice *choice, uintptr_t task) {
    ReadStack *stack = search->stack;
    if (stack->cut != choice->cut_above) stack->is_torn = true; /* the earlier chain pushed out frames from above */
    stack->count = choice->frames_above, stack->cut = choice->cut_above;
    choice->found = follow(search, task, choice->path);
}

static size_t below(uint64_t fraction, size_t count) { return (size_t)((fraction >> 32) * count >> 32); }

static size_t random_below(Search *search, size_t count) {
    search->noise = search->noise * 6364136223846793005ULL + 1442695040888963407ULL;
    return below(search->noise, count);
}

static void choose_by_turn(Search *search, Choice *choice) {
    uintptr_t best[FEW_SLOTS];
    size_t count = 0;
    for (size_t i = 0; i < choice->count && may_go_on(search->reading.reader); i++) {
        uintptr_t task = candidate(search, choice, i);
        Rank rank = rank_of(search, task, choice->path);
        if (rank > choice->least) choice->least = rank, count = 0;
        if (rank == choice->least) best[count++] = task;
    }
    if (!count) return;
    if (!search->has_others) search->digest = search->reading.digest;
    search->has_others |= count > 1;
    uintptr_t task = best[below(search->turn, count)];
    search->turn *= count;
    take(search, choice, task);
}

/* Where most of many candidates will do, a few draws find one. Otherwise all are read, and the loop may run on for
 * milliseconds meanwhile. So a chain is taken at once, and the nth of the best replaces it one time in n. */
static void choose_at_random(Search *search, Choice *choice) {
    if (!search->has_others) search->digest = search->reading.digest;
    search->has_others = true;
    for (int i = 0; i < DRAWS; i++) {
        uintptr_t task = candidate(search, choice, random_below(search, choice->count));
        if (rank_of(search, task, choice->path) == RANK_FOR_EVENT) return take(search, choice, task);
    }
    size_t first = random_below(search, choice->count), count = 0; /* there may not be time for them all */
    for (size_t i = 0; i < choice->count && may_go_on(search->reading.reader); i++) {
        uintptr_t task = candidate(search, choice, (first + i) % choice->count);
        Rank rank = rank_of(search, task, choice->path);
        if (rank > choice->least) choice->least = rank, count = 0;
        if (rank == choice->least && !random_below(search, ++count)) take(search, choice, task);
    }
}

static void choose(Search *search, Choice *choice) {
    (choice->count <= FEW_SLOTS ? choose_by_turn : choose_at_random)(search, choice);
}

/* Adds the frames of this task and of one chain below it. Returns the wait at the end. */
static Waiting follow(Search *search, uintptr_t task, const Path *above) {
    if (!may_enter(above, task)) return (Waiting){RANK_FOR_TASKS, AWAITS_TASKS};
    ReadStack *stack = search->reading.stack = search->stack;
    Waiting waiting = read_task(&search->reading, task);
    search->reading.stack = NULL;
    if (!waiting.children.count) return waiting;
    Path path = {task, above, above ? above->depth + 1 : 1};
    Choice choice = {&waiting.children, waiting.children.count, &path, RANK_FOR_TASKS, stack->count, stack->cut};
    choose(search, &choice);
    if (!choice.found.rank) stack->count = choice.frames_above;
    return choice.found.rank ? choice.found : waiting;
}

/* For when the main task's chain, which ends in `waiting`, explains too little. */
static Waiting follow_others(Search *search, Waiting waiting) {
    Reader *reader = search->reading.reader;
    ReadStack *stack = search->stack, other;
    empty(search->stack = &other);
    reader->tasks.most_cost_ns = reader->tasks.pages.cost_ns + SAMPLE_COST_NS;
    list_tasks(reader, search->reading.loop);
    search->only_leaves = true;
    Choice choice = {NULL, reader->tasks.count, NULL, waiting.rank + 1};
    choose(search, &choice);
    if (choice.found.rank < RANK_FOR_EVENT && reader->tasks.is_list_cut) return (Waiting){RANK_NONE};
    if (choice.found.rank <= waiting.rank) return waiting;
    *stack = other;
    return choice.found;
}

static bool find_awaited(Reader *reader, const ReadLoop *loop, uint64_t turn, ReadStack *stack, ReadAwait *found) {
    Search search = {{reader, loop}, stack, turn, turn ^ turn >> 29};
    empty(stack);
    if (!loop->main) list_tasks(reader, loop);
    uintptr_t main = search.reading.main = loop->main ? loop->main : reader->tasks.main;
    Waiting waiting = follow(&search, main, NULL);
    /* If the main task is about to run, the loop is not waiting for anything. */
    if (waiting.rank < RANK_FOR_EVENT && (waiting.rank || !main)) waiting = follow_others(&search, waiting);
    uint64_t digest = search.has_others ? search.digest : search.reading.digest;
    *found = (ReadAwait){waiting.cause, waiting.pid, search.has_others, digest};
    /* A task that there was no time to read may have had a better rank. */
    bool is_sure = waiting.rank == RANK_FOR_EVENT || (waiting.rank && may_go_on(reader));
    return is_sure && stack->count && !stack->is_torn;
}

bool reader_awaited(Reader *reader, const ReadLoop *loop, uint64_t turn, ReadStack *stack, ReadAwait *found) {
    turn *= 0x9E3779B97F4A7C15ULL; /* multiples of the golden ratio spread evenly, so a few turns are already fair */
    bool is_found = false, is_confirmed = false;
    begin(reader, SAMPLE_COST_NS);
    /* A later attempt is without the code objects that the cache had wrong. */
    for (int attempt = 0; attempt < MAX_ATTEMPTS && !is_confirmed; attempt++) {
        is_found = find_awaited(reader, loop, turn, stack, found);
        is_confirmed = codes_confirm(reader);
    }
    found->cost_ns = end(reader);
    return is_found && is_confirmed;
}
