/* Describes every thread's stack as JSON: now, and as it was at the fork that made this process.
 *
 * The note of a fork is taken inside fork(), because a lock may be held for microseconds only. Other threads
 * are frozen there, in any state, so describing takes no lock, allocates nothing and keeps no object. */
#include "sample/sample.h"

#include <unistd.h>

#if PY_VERSION_HEX < 0x030D0000
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#endif

/* Together, well under the largest message. */
#define LIVE_BYTES (512u << 10)
#define NOTE_BYTES (128u << 10)
#define CLOSING_BYTES 64
#define MAX_FRAMES 128
#define MAX_CHARACTERS 400
#define REMEMBERED 32

typedef struct {
    char *data;
    size_t size, limit;
    bool is_full;
    unsigned frames;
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

static bool is_plain(Py_UCS4 c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; }

/* A longer one keeps its end, where a path has its file name. */
static void put_string(Text *text, const char *before, PyObject *string) {
    Py_ssize_t length = PyUnicode_GET_LENGTH(string), at = Py_MAX(length - MAX_CHARACTERS, 0), first = at;
    put_word(text, before);
    put_word(text, at ? "\"..." : "\"");
    if (PyUnicode_IS_ASCII(string)) {
        const char *data = PyUnicode_DATA(string);
        while (at < length && is_plain((Py_UCS4)data[at])) at++;
        put(text, data + first, (size_t)(at - first));
    }
    for (; at < length; at++) {
        Py_UCS4 c = PyUnicode_READ_CHAR(string, at);
        if (c > 0xFFFF) put_escape(text, Py_UNICODE_HIGH_SURROGATE(c));
        if (is_plain(c)) put(text, &(char){(char)c}, 1);
        else put_escape(text, c > 0xFFFF ? Py_UNICODE_LOW_SURROGATE(c) : c);
    }
    put_word(text, "\"");
}

static void put_frame(PyCodeObject *code, int line, void *context) {
    Text *text = context;
    if (++text->frames > MAX_FRAMES) return;
    put_string(text, text->frames > 1 ? ",[" : "[", code->co_qualname);
    put_string(text, ",", code->co_filename);
    put_number(text, ",", (uint64_t)Py_MAX(line, 0));
    put_word(text, "]");
}

/* A pool's idle threads have one stack between them, which is written once. */
typedef struct {
    struct {
        uint32_t start, size, thread;
    } stacks[REMEMBERED];
    unsigned count, threads, left_out;
} Seen;

static void put_stack(Text *text, Seen *seen, PyThreadState *thread) {
    size_t start = text->size;
    text->frames = 0;
    put_word(text, ",\"frames\":[");
    internals_walk_lines(thread, put_frame, text);
    put_number(text, "],\"depth\":", text->frames);
    if (text->is_full) return;
    size_t size = text->size - start;
    for (unsigned i = 0; i < Py_MIN(seen->count, REMEMBERED); i++) {
        if (seen->stacks[i].size != size || memcmp(text->data + seen->stacks[i].start, text->data + start, size))
            continue;
        text->size = start;
        return put_number(text, ",\"like\":", seen->stacks[i].thread);
    }
    unsigned slot = seen->count++ % REMEMBERED;
    seen->stacks[slot] = (__typeof__(seen->stacks[0])){(uint32_t)start, (uint32_t)size, seen->threads};
}

static void put_thread(Text *text, Seen *seen, PyThreadState *thread, uint64_t id) {
    size_t start = text->size;
    if (!text->is_full) {
        put_number(text, seen->threads ? ",{\"tid\":" : "{\"tid\":", id);
        put_number(text, ",\"key\":", thread->thread_id);
        put_stack(text, seen, thread);
        put_word(text, "}");
    }
    if (text->is_full) text->size = start, seen->left_out++;
    else seen->threads++;
}

static void put_names(Text *text, PyObject *names) {
    size_t whole = text->size;
    for (Py_ssize_t i = 0; names && i + 1 < PyList_GET_SIZE(names) && !text->is_full; i += 2) {
        put_number(text, i ? ",\"" : "\"", PyLong_AsUnsignedLongMask(PyList_GET_ITEM(names, i)));
        put_string(text, "\":", PyList_GET_ITEM(names, i + 1));
        if (!text->is_full) whole = text->size;
    }
    text->size = whole;
}

/* Returns how many threads there are. A forker comes first; then the oldest, so that the main one has room. */
static unsigned describe(Text *text, size_t capacity, PyObject *names, bool is_forker) {
    PyThreadState *own = PyThreadState_Get(), *oldest = NULL;
    Seen seen;
    seen.count = seen.threads = seen.left_out = 0;
    text->limit = capacity / 4;
    put_word(text, "{\"names\":{");
    put_names(text, names);
    text->limit = capacity - CLOSING_BYTES, text->is_full = false;
    put_word(text, "},\"threads\":[");
    if (is_forker) put_thread(text, &seen, own, thread_id());
    for (PyThreadState *thread = PyInterpreterState_ThreadHead(own->interp); thread; thread = thread->next)
        oldest = thread;
    for (PyThreadState *thread = oldest; thread; thread = thread->prev) {
        if (thread != own && internals_thread_is_ready(thread) && internals_has_ids(thread) && !door_owns_state(thread))
            put_thread(text, &seen, thread, thread->native_thread_id);
    }
    text->limit = capacity, text->is_full = false;
    put_number(text, "],\"left_out\":", seen.left_out);
    put_word(text, "}");
    return seen.threads + seen.left_out;
}

/* Each thread's key and then its name, in one list. NULL if there are none; it leaves no error. */
static PyObject *list_names(void) {
    int hold = internals_hold_gc();
    PyObject *active = loaded_attribute("threading", "_active");
    PyObject *threads = active && PyDict_Check(active) ? PyDict_Copy(active) : NULL;
    PyObject *names = threads ? PyList_New(0) : NULL, *key, *thread;
    for (Py_ssize_t position = 0; names && PyDict_Next(threads, &position, &key, &thread);) {
        PyObject *name = PyLong_CheckExact(key) ? PyObject_GetAttrString(thread, "_name") : NULL;
        if (name && PyUnicode_Check(name) && (PyList_Append(names, key) < 0 || PyList_Append(names, name) < 0))
            Py_CLEAR(names);
        Py_XDECREF(name);
        PyErr_Clear();
    }
    PyErr_Clear();
    Py_XDECREF(threads);
    Py_XDECREF(active);
    internals_release_gc(hold);
    return names;
}

static PyObject *describe_threads(PyObject *module, PyObject *unused) {
    Text text = {.data = PyMem_RawCalloc(1, LIVE_BYTES)};
    if (!text.data) return PyErr_NoMemory();
    PyObject *names = list_names();
    internals_lock_threads();
    describe(&text, LIVE_BYTES, names, false);
    internals_unlock_threads();
    PyObject *result = PyUnicode_DecodeASCII(text.data, (Py_ssize_t)text.size, NULL);
    Py_XDECREF(names);
    PyMem_RawFree(text.data);
    return result;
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
static __thread PyObject *names_for_fork, *table_for_fork; /* the second is threading._active */
static __thread bool fork_is_noted;

/* The note of a fork is written inside fork(), where no name can be looked up. So that is done beforehand. */
void stacks_keep_thread_names(bool has_others) {
    fork_is_noted = false;
    if (has_others || names_for_fork) Py_XSETREF(names_for_fork, has_others ? list_names() : NULL);
#ifdef Py_GIL_DISABLED
    Py_XSETREF(table_for_fork, has_others ? loaded_attribute("threading", "_active") : NULL);
#endif
}

void stacks_drop_thread_names(void) { stacks_keep_thread_names(false); }

/* Reading a name can lock the table or the Thread, and so strand that lock. threading's hook in the child needs
 * both, and usually runs before ours. No Thread is kept for this, or one that ends meanwhile is finalized twice. */
static void free_locks_of_threads(void) {
    if (!table_for_fork || !PyDict_Check(table_for_fork)) return;
    free_lock(table_for_fork);
    if (!fork_is_noted) return; /* the world was not stopped, so the table may be half changed */
    PyObject *thread;
    for (Py_ssize_t position = 0; PyDict_Next(table_for_fork, &position, NULL, &thread);) free_lock(thread);
}

static void write_note(void) {
    Text text = {.data = next.data};
    next.threads = describe(&text, NOTE_BYTES, names_for_fork, true);
    next.size = text.size;
    fork_is_noted = true;
}

void stacks_note_fork(bool hooks_ran) {
    fork_is_noted = false;
    PyThreadState *own = hooks_ran ? PyGILState_GetThisThreadState() : NULL;
    if (own && own == PyThreadState_GetUnchecked()) internals_while_fork_holds_threads(write_note);
}

static void swap(Note *one, Note *other) {
    Note kept = *one;
    *one = *other;
    *other = kept;
}

void stacks_reset_in_child(ForkFacts fork) {
    free_locks_of_threads();
    if (birth.size && birth.threads > 1) swap(&birth, &earlier);
    swap(&next, &birth);
    if (!fork_is_noted) birth.size = 0;
    birth.parent = fork.parent;
    birth.time_ns = now_ns();
    fork_is_noted = false;
}

static PyObject *describe_forks(PyObject *module, PyObject *unused) {
    size_t capacity = birth.size + earlier.size + 4 * CLOSING_BYTES;
    Text text = {.data = PyMem_RawCalloc(1, capacity), .limit = capacity};
    if (!text.data) return PyErr_NoMemory();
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
    PyObject *result = PyUnicode_DecodeASCII(text.data, (Py_ssize_t)text.size, NULL);
    PyMem_RawFree(text.data);
    return result;
}

static PyMethodDef functions[] = {
    {"describe_threads", describe_threads, METH_NOARGS, NULL},
    {"describe_forks", describe_forks, METH_NOARGS, NULL},
    {NULL},
};

int stacks_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
