/* Describes every thread's stack as JSON: now, and as it was at the fork that made this process. None of it needs the
 * GIL. _control/local/stacks.py reads the result.
 *
 * The note of a fork is taken inside fork(), because a lock may be held for microseconds only. Other threads
 * are frozen there, in any state, so describing takes no lock, calls no allocator and opens no descriptor. */
#include "sample/sample.h"

#include "cpython/reader.h"

#include <unistd.h>

#if PY_VERSION_HEX < 0x030D0000
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#endif

/* Together, well under the largest message. */
#define LIVE_BYTES (512u << 10)
#define NOTE_BYTES (128u << 10)
#define CLOSING_BYTES 256
#define REMEMBERED 32
#define MAX_TASK_STACKS 512 /* of one loop */
#define NAMED_TASKS 8 /* of each stack */
#define COUNT_BYTES 16

typedef struct {
    char *data;
    size_t size, limit;
    bool is_full;
} Text;

/* A page that is not written to is not copied after a fork, and one fork's note is mostly like the last. */
static void put(Text *text, const char *data, size_t size) {
    if (text->is_full || size > text->limit - text->size) {
        text->is_full = true;
        return;
    }
    if (memcmp(text->data + text->size, data, size)) memcpy(text->data + text->size, data, size);
    text->size += size;
}

static void put_word(Text *text, const char *word) { put(text, word, strlen(word)); }

static void put_number(Text *text, const char *before, uint64_t number) {
    char digits[20], *first = digits + sizeof digits;
    do *--first = (char)('0' + number % 10);
    while (number /= 10);
    put_word(text, before);
    put(text, first, (size_t)(digits + sizeof digits - first));
}

static void put_escape(Text *text, unsigned unit) {
    char escape[6] = {'\\', 'u'};
    for (int i = 0; i < 4; i++) escape[5 - i] = "0123456789abcdef"[unit >> 4 * i & 15];
    put(text, escape, sizeof escape);
}

static bool is_plain(unsigned c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; }

/* The answer is ASCII, so that no encoding on its way can spoil it. The reader's UTF-8 is always valid. */
static void put_string(Text *text, const char *before, ReadText string) {
    const uint8_t *at = (const uint8_t *)string.data, *end = at + string.size;
    put_word(text, before);
    put_word(text, "\"");
    while (at < end) {
        const uint8_t *first = at;
        while (at < end && is_plain(*at)) at++;
        put(text, (const char *)first, (size_t)(at - first));
        if (at == end) break;
        int more = (*at >= 0xC0) + (*at >= 0xE0) + (*at >= 0xF0);
        Py_UCS4 c = *at++ & (0x7Fu >> more);
        while (more--) c = c << 6 | (*at++ & 0x3Fu);
        if (c > 0xFFFF) put_escape(text, Py_UNICODE_HIGH_SURROGATE(c));
        put_escape(text, c > 0xFFFF ? Py_UNICODE_LOW_SURROGATE(c) : c);
    }
    put_word(text, "\"");
}

/* Innermost first. `cut_at` counts from the outermost. */
static void put_frames(Text *text, const ReadStack *stack) {
    put_word(text, ",\"frames\":[");
    for (uint32_t i = stack->count; i--;) {
        put_string(text, "[", stack->frames[i].function->name);
        put_string(text, ",", stack->frames[i].function->file);
        put_number(text, ",", stack->frames[i].line);
        put_word(text, i ? "]," : "]");
    }
    put_number(text, "],\"depth\":", stack->count + stack->cut);
    if (stack->cut) put_number(text, ",\"cut_at\":", stack->cut_at);
    if (stack->is_torn) put_word(text, ",\"torn\":true");
}

/* A pool's idle threads have one stack between them, which is written once. */
typedef struct {
    struct {
        uint64_t digest;
        unsigned thread;
    } stacks[REMEMBERED];
    unsigned count, threads, left_out;
} Seen;

static uint64_t digest_of(const ReadStack *stack) {
    uint64_t digest = (uint64_t)stack->cut << 1 | stack->is_torn;
    for (uint32_t i = 0; i < stack->count; i++)
        digest =
            ((digest ^ digest >> 32) + stack->frames[i].function->key + stack->frames[i].line) * 0x9E3779B97F4A7C15ULL;
    return digest;
}

static void put_stack(Text *text, Seen *seen, const ReadStack *stack) {
    uint64_t digest = digest_of(stack);
    for (unsigned i = 0; i < Py_MIN(seen->count, REMEMBERED); i++) {
        if (seen->stacks[i].digest == digest) return put_number(text, ",\"like\":", seen->stacks[i].thread);
    }
    put_frames(text, stack);
    seen->stacks[seen->count++ % REMEMBERED] = (__typeof__(seen->stacks[0])){digest, seen->threads};
}

static void put_thread(Text *text, Seen *seen, Reader *reader, const ReadThread *thread) {
    size_t start = text->size;
    ReadStack stack;
    if (!reader_stack(reader, thread, &stack)) return;
    if (thread->interpreter && !stack.count) return; /* an idle interpreter can keep a state */
    if (!text->is_full) {
        put_number(text, seen->threads ? ",{\"tid\":" : "{\"tid\":", thread->thread);
        put_stack(text, seen, &stack);
        put_string(text, ",\"name\":", reader_thread_name(reader, thread));
        if (thread->interpreter) put_number(text, ",\"interpreter\":", (uint64_t)thread->interpreter);
        put_word(text, thread->holds_gil ? ",\"gil\":true}" : "}");
    }
    if (text->is_full) text->size = start, seen->left_out++;
    else seen->threads++;
}

/* A state of ours is in Python's list a moment before the door knows of it, and a moment after. The id covers those. */
static bool is_ours(const ReadThread *thread) {
    for (const Thread *ours = threads; ours != threads + THREAD_COUNT; ours++) {
        if (LOAD(ours->id) == thread->thread) return true;
    }
    return door_owns_state((PyThreadState *)thread->state);
}

/* One loop's tasks. Those with the same stack are counted together, and only the first few are named. */
typedef struct {
    Text *text;
    struct {
        uint64_t digest;
        unsigned count;
    } stacks[MAX_TASK_STACKS];
    unsigned count, left_out;
} SeenTasks;

static void put_task(void *context, ReadText name, const ReadStack *stack) {
    SeenTasks *seen = context;
    Text *text = seen->text;
    uint64_t digest = digest_of(stack);
    size_t start = text->size;
    unsigned index = 0;
    while (index < seen->count && seen->stacks[index].digest != digest) index++;
    bool is_new = index == seen->count;
    if (is_new ? index < MAX_TASK_STACKS : seen->stacks[index].count < NAMED_TASKS) {
        put_string(text, seen->count ? ",{\"name\":" : "{\"name\":", name);
        if (is_new) put_frames(text, stack);
        else put_number(text, ",\"like\":", index);
        put_word(text, "}");
        if (text->is_full) text->size = start;
    }
    if (is_new && text->size == start) seen->left_out++;
    else if (is_new) seen->stacks[seen->count++] = (__typeof__(seen->stacks[0])){digest, 1};
    else seen->stacks[index].count++;
}

/* False if it has no loop, or there is no room. */
static bool put_loop(Text *text, const char *before, Reader *reader, const ReadThread *thread) {
    ReadStack stack;
    ReadLoop loop;
    if (!reader_stack(reader, thread, &stack) || !reader_loop(reader, thread, &stack, &loop)) return false;
    size_t start = text->size, limit = text->limit, closing_bytes = CLOSING_BYTES + MAX_TASK_STACKS * COUNT_BYTES;
    if (limit - start < CLOSING_BYTES + closing_bytes) return false;
    text->limit -= closing_bytes;
    put_word(text, before);
    put_number(text, "{\"tid\":", thread->thread);
    put_number(text, ",\"interpreter\":", (uint64_t)thread->interpreter);
    put_word(text, loop.is_gevent ? ",\"kind\":\"greenlet\",\"tasks\":[" : ",\"kind\":\"task\",\"tasks\":[");
    SeenTasks seen = {text};
    bool is_whole = reader_each_task(reader, &loop, put_task, &seen);
    text->limit = limit, text->is_full = false;
    put_word(text, "],\"counts\":[");
    for (unsigned i = 0; i < seen.count; i++) put_number(text, i ? "," : "", seen.stacks[i].count);
    put_number(text, "],\"left_out\":", seen.left_out);
    put_word(text, is_whole ? "}" : ",\"unread\":true}");
    return true;
}

/* They come after all the threads, and get the room that those have left. */
static void put_loops(Text *text, Reader *reader, const ReadThread *threads, size_t count) {
    bool has_any = false;
    put_word(text, ",\"loops\":[");
    text->limit -= CLOSING_BYTES;
    for (size_t i = 0; i < count && text->size < text->limit; i++)
        has_any |= !is_ours(&threads[i]) && put_loop(text, has_any ? "," : "", reader, &threads[i]);
    text->limit += CLOSING_BYTES;
    put_word(text, "]");
}

/* Returns how many threads there are. A forker comes first; then the oldest, so that the main one has room. */
static unsigned describe(Text *text, size_t capacity, Reader *reader, PyThreadState *forker) {
    size_t count;
    const ReadThread *threads = reader_threads(reader, &count);
    Seen seen;
    seen.count = seen.threads = seen.left_out = 0;
    text->limit = capacity - CLOSING_BYTES;
    put_word(text, "{\"threads\":[");
    for (size_t i = 0; i < count; i++) {
        if (threads[i].state == (uintptr_t)forker) put_thread(text, &seen, reader, &threads[i]);
    }
    for (size_t i = 0; i < count; i++) {
        if (threads[i].state != (uintptr_t)forker && !is_ours(&threads[i]))
            put_thread(text, &seen, reader, &threads[i]);
    }
    text->limit = capacity, text->is_full = false;
    put_number(text, "],\"left_out\":", seen.left_out);
    if (!forker) put_loops(text, reader, threads, count);
    const char *fault = reader_fault(reader);
    if (fault) put_string(text, ",\"fault\":", (ReadText){fault, (uint32_t)strlen(fault)});
    put_word(text, "}");
    return seen.threads + seen.left_out;
}

static bool monitor_must_leave(void) { return thread_must_leave(&threads[MONITOR_THREAD]); }

char *stacks_describe_threads(size_t *size) {
    if (reader_is_filtered()) pause_main_thread();
    Reader *reader = reader_new(getpid());
    if (reader) reader_stop_when(reader, monitor_must_leave);
    Text text = {.data = reader ? calloc(1, LIVE_BYTES) : NULL};
    if (text.data) describe(&text, LIVE_BYTES, reader, NULL);
    reader_free(reader);
    *size = text.size;
    return text.data;
}

typedef struct {
    char *data;
    size_t size; /* 0 if there is no note */
    unsigned threads;
    pid_t parent;
    uint64_t time_ns;
} Note;

/* `next` is written only while no other thread of Python can run; the others change only in a new child.
 * A lock that a grandparent's thread held is still held here, which is why `earlier` is kept. */
static char buffers[3][NOTE_BYTES];
static Note next = {buffers[0]}, birth = {buffers[1]}, earlier = {buffers[2]};
static __thread bool fork_is_noted;
/* Made at this process's first fork. No child shares its pages, so writing to them never costs a copy. */
static Reader *fork_reader;

static void write_note(void) {
    if (!fork_reader && !(fork_reader = reader_new(getpid()))) return;
    reader_enter_fork(fork_reader);
    Text text = {.data = next.data};
    unsigned threads = describe(&text, NOTE_BYTES, fork_reader, PyGILState_GetThisThreadState());
    if (next.threads != threads || next.size != text.size) next.threads = threads, next.size = text.size;
    fork_is_noted = true;
}

void stacks_note_fork(bool hooks_ran) {
    fork_is_noted = false;
    PyThreadState *own = hooks_ran ? PyGILState_GetThisThreadState() : NULL;
    if (own && own == PyThreadState_GetUnchecked()) writes_while_fork_holds_threads(write_note);
}

static void swap(Note *one, Note *other) {
    Note kept = *one;
    *one = *other;
    *other = kept;
}

void stacks_reset_in_child(ForkFacts fork) {
    fork_reader = NULL; /* its mapping was not inherited */
    if (birth.size && birth.threads > 1) swap(&birth, &earlier);
    swap(&next, &birth);
    if (!fork_is_noted) birth.size = 0;
    birth.parent = fork.parent;
    birth.time_ns = now_ns();
    fork_is_noted = false;
}

char *stacks_describe_forks(size_t *size) {
    size_t capacity = birth.size + earlier.size + 4 * CLOSING_BYTES;
    Text text = {.data = calloc(1, capacity), .limit = capacity};
    if (!text.data) return NULL;
    const Note *notes[] = {&birth, &earlier};
    put_word(&text, "[");
    for (size_t i = 0; i < Py_ARRAY_LENGTH(notes) && notes[i]->parent; i++) {
        put_number(&text, i ? ",{\"parent\":" : "{\"parent\":", (uint64_t)notes[i]->parent);
        put_number(&text, ",\"age_ns\":", now_ns() - notes[i]->time_ns);
        put_word(&text, notes[i]->size ? ",\"note\":" : "");
        put(&text, notes[i]->data, notes[i]->size);
        put_word(&text, "}");
    }
    put_word(&text, "]");
    *size = text.size;
    return text.data;
}
