/* Lists the threads of every interpreter, without the lock that guards those lists. */
#define Py_BUILD_CORE_MODULE 1
#include "cpython/reader_parts.h"

#include "internal/pycore_interp.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_INTERPRETERS 1024
#define MAX_ATTEMPTS 8

/* Which pthread_t a process's first thread has. A fork that runs no handlers leaves it out of date, hence the pid. */
static struct {
    pid_t pid;
    uintptr_t pthread;
} first_thread;

void threads_note_first(void) {
    pid_t pid = getpid();
    if (syscall(SYS_gettid) == pid) first_thread.pthread = (uintptr_t)pthread_self(), STORE(first_thread.pid, pid);
}

typedef struct {
    Reader *reader;
    const KnownState *last; /* as the last call found them */
    KnownState *known;
    size_t last_count, known_count, found_count;
    bool has_shared;
    size_t cursor; /* in `last` */
    size_t batch_first, batch_count;
    Piece batch[STATE_BATCH];
} Listing;

static const KnownState *find_last(Listing *listing, uintptr_t state) {
    for (size_t i = listing->cursor; i < listing->last_count; i++) {
        if (listing->last[i].state == state) return &listing->last[listing->cursor = i];
    }
    return NULL;
}

/* The list is mostly as it was, so a known state is copied together with those that came after it. */
static const char *copy_state(Listing *listing, uintptr_t state, const KnownState *last) {
    Copier *copier = &listing->reader->copier;
    char (*copies)[MAX_STATE_BYTES] = listing->reader->threads.copies;
    if (!last || copier->way == DIRECTLY) {
        listing->batch_count = 0;
        return copy_bytes(copier, copies[0], state, layout.state.size) ? copies[0] : NULL;
    }
    if (listing->cursor - listing->batch_first >= listing->batch_count) {
        listing->batch_first = listing->cursor;
        listing->batch_count = Py_MIN(listing->last_count - listing->cursor, STATE_BATCH);
        for (size_t i = 0; i < listing->batch_count; i++)
            listing->batch[i] = (Piece){copies[i], last[i].state, layout.state.size};
        copy_pieces(copier, listing->batch, listing->batch_count);
    }
    const Piece *piece = &listing->batch[listing->cursor - listing->batch_first];
    return piece->is_copied ? piece->to : NULL;
}

static bool is_first_thread(Copier *copier, uintptr_t pthread) {
    if (copier->pid == LOAD(first_thread.pid)) return pthread == first_thread.pthread;
    pid_t thread; /* the C library keeps it up to date. A lost thread's record may be unmapped. */
    return copier->way != DIRECTLY && layout.pthread_thread &&
           copy_bytes(copier, &thread, pthread + layout.pthread_thread, sizeof thread) && thread == copier->pid;
}

/* After a fork from C, every state still has an id of the parent's. The forker's belongs to this process's first
 * thread, and the others to no thread. */
static uint32_t true_thread(Copier *copier, uint32_t noted, uintptr_t pthread) {
    if (!noted) return 0; /* it has yet to start */
    if (noted == (uint32_t)copier->pid || syscall(SYS_tgkill, copier->pid, noted, 0) == 0 || errno != ESRCH)
        return noted;
    return is_first_thread(copier, pthread) ? (uint32_t)copier->pid : 0;
}

/* Whether to go by what the last call found. A thread can end and leave its state behind, whose frames a direct copy
 * must not follow. And from outside, a new child's forker looks lost until it has first run. */
static bool still_holds(const Copier *copier, const KnownState *last) {
    return last->thread ? copier->way != DIRECTLY : copier->is_own;
}

/* On 3.11, a state has its starter's ids until its own thread runs. It has no data stack until then either. */
static void drop_unstarted(Listing *listing, size_t first, const bool *has_run) {
    ReadThread *found = listing->reader->threads.found;
    size_t kept = first;
    for (size_t i = first; i < listing->found_count; i++) {
        bool is_borrowed = false;
        for (size_t older = i + 1; !has_run[i] && older < listing->found_count && !is_borrowed; older++)
            is_borrowed = found[older].thread == found[i].thread;
        if (!is_borrowed) found[kept++] = found[i];
    }
    listing->found_count = kept;
}

/* Adds one interpreter's threads, newest first. False if a state was freed under us. Ids fall along the list, which
 * tells a state from garbage and rules out a cycle. */
static bool list_states(Listing *listing, ReadThread common, uintptr_t state, uintptr_t holder) {
    Copier *copier = &listing->reader->copier;
    bool *has_run = listing->reader->threads.has_run, has_forker = false;
    size_t first = listing->found_count;
    uint64_t newer_id = UINT64_MAX;
    while (state && listing->known_count < MAX_THREADS) {
        const KnownState *last = find_last(listing, state);
        const char *copy = copy_state(listing, state, last);
        if (!copy || POINTER(copy, layout.state.interpreter) != common.interpreter_state) break;
        KnownState now = {state, FIELD(uint64_t, copy, layout.state.id), (uint32_t)POINTER(copy, layout.state.thread)};
        if (now.id >= newer_id) break;
        newer_id = now.id;
        now.pthread = POINTER(copy, layout.state.pthread);
        now.cframe = HAS_CFRAMES ? POINTER(copy, layout.state.frame) : 0;
        if (now.cframe - state < sizeof(PyThreadState)) now.cframe = 0; /* the state's own, so no Python is running */
        now.is_shared = SHARES_FIRST_STATE && common.interpreter && !POINTER(copy, layout.state.next);
        listing->has_shared |= now.is_shared;
        bool is_same = last && last->id == now.id && last->noted_thread == now.noted_thread;
        now.thread =
            is_same && still_holds(copier, last) ? last->thread : true_thread(copier, now.noted_thread, now.pthread);
        /* A pthread_t is reused, so a thread that an earlier fork lost can have had the forker's. */
        if (now.thread && now.thread != now.noted_thread && has_forker) now.thread = 0;
        has_run[listing->found_count] = POINTER(copy, layout.state.chunk) != 0;
        has_forker |= now.thread == (uint32_t)copier->pid && has_run[listing->found_count];
        listing->known[listing->known_count++] = now;
        common.state = state, common.id = now.id, common.thread = now.thread, common.holds_gil = state == holder;
        if (now.is_shared ? now.cframe : now.thread) listing->reader->threads.found[listing->found_count++] = common;
        state = POINTER(copy, layout.state.next);
    }
    drop_unstarted(listing, first, has_run);
    return !state || listing->known_count == MAX_THREADS;
}

/* The state that holds this GIL, or 0. */
static uintptr_t find_holder(Reader *reader, uintptr_t address) {
    /* On 3.11 a thread changes interpreters without letting go, so the GIL's own record can be of its other state. */
    if (reader->addresses.gil_holder) return copy_pointer(&reader->copier, reader->addresses.gil_holder);
    struct _gil_runtime_state gil;
    if (!copy_bytes(&reader->copier, &gil, address, offsetof(struct _gil_runtime_state, cond))) return 0;
#ifdef Py_GIL_DISABLED
    if (!gil.enabled) return 0;
#endif
    return FIELD(int, &gil.locked, 0) == 1 ? POINTER(&gil.last_holder, 0) : 0;
}

static bool list_interpreters(Listing *listing) {
    Reader *reader = listing->reader;
    uintptr_t address = copy_pointer(&reader->copier, reader->addresses.interpreters), next, newest;
    bool is_whole = true;
    for (int count = 0; address && count < MAX_INTERPRETERS; count++, address = next) {
        ReadThread common = {.interpreter_state = address, .gil = reader->addresses.gil};
        Piece pieces[] = {
            {&next, address + layout.interpreter.next, sizeof next},
            {&newest, address + layout.interpreter.threads, sizeof newest},
            {&common.interpreter, address + layout.interpreter.id, sizeof common.interpreter},
            {&common.gil, address + layout.interpreter.gil, common.gil ? 0 : sizeof common.gil},
        };
        copy_pieces(&reader->copier, pieces, Py_ARRAY_LENGTH(pieces));
        for (size_t i = 0; i < Py_ARRAY_LENGTH(pieces); i++) {
            if (!pieces[i].is_copied) return false;
        }
        if (reader->copier.way == DIRECTLY && common.interpreter)
            continue; /* it may have its own GIL, and be running */
        common.gil_end = common.gil + sizeof(struct _gil_runtime_state);
        is_whole &= list_states(listing, common, newest, find_holder(reader, common.gil));
    }
    return is_whole;
}

/* C stacks grow down and do not overlap. A thread's pthread_t is at the top of its stack, but for the first thread's,
 * and the _PyCFrame from which it entered the subinterpreter is above the subinterpreter's. So of all these addresses,
 * the nearest above is the runner's. */
static uint32_t find_runner(const Listing *listing, const KnownState *shared) {
    uintptr_t nearest = UINTPTR_MAX;
    uint32_t runner = shared->thread;
    for (const KnownState *known = listing->known; known != listing->known + listing->known_count; known++) {
        uintptr_t addresses[] = {known->pthread, known->is_shared ? 0 : known->cframe};
        for (size_t i = 0; i < Py_ARRAY_LENGTH(addresses) && known->thread; i++) {
            if (addresses[i] > shared->cframe && addresses[i] < nearest) nearest = addresses[i], runner = known->thread;
        }
    }
    return runner;
}

static void assign_shared_states(Listing *listing) {
    ReadThread *found = listing->reader->threads.found;
    const KnownState *known = listing->known;
    size_t kept = 0;
    for (size_t i = 0; i < listing->found_count; i++) {
        while (known->state != found[i].state) known++; /* they are in the same order */
        if (known->is_shared) found[i].thread = find_runner(listing, known);
        if (found[i].thread) found[kept++] = found[i];
    }
    listing->found_count = kept;
}

const ReadThread *reader_threads(Reader *reader, size_t *count) {
    Threads *threads = &reader->threads;
    Listing listing;
    listing.reader = reader;
    listing.last = threads->known[threads->turn], listing.last_count = threads->known_count;
    listing.known = threads->known[threads->turn ^= 1];
    copier_begin(&reader->copier);
    for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
        listing.known_count = listing.found_count = listing.cursor = listing.batch_first = listing.batch_count = 0;
        listing.has_shared = false;
        if (layout_fault || list_interpreters(&listing)) break;
    }
    copier_end(&reader->copier);
    if (listing.has_shared) assign_shared_states(&listing);
    threads->known_count = listing.known_count, threads->has_shared = listing.has_shared;
    *count = listing.found_count;
    for (ReadThread *first = threads->found, *end = first + *count; first < --end; first++) {
        ReadThread kept = *first;
        *first = *end, *end = kept;
    }
    return threads->found;
}

bool reader_states_can_move(const Reader *reader) { return reader->threads.has_shared; }

void reader_update_gil_holders(Reader *reader, size_t count) {
    uintptr_t gil = 0, holder = 0;
    copier_begin(&reader->copier);
    for (ReadThread *thread = reader->threads.found; count--; thread++) {
        if (thread->gil != gil) holder = find_holder(reader, gil = thread->gil);
        thread->holds_gil = thread->state == holder;
    }
    copier_end(&reader->copier);
}
