/* span(): a named stretch of time. Open spans are listed even outside a capture, so that a capture which
 * begins inside one still shows it. */
#include "record/record.h"

typedef struct Span Span;

/* One entry into a span. The same span object may be open several times, in several threads. */
typedef struct Opening {
    struct Opening *older, *newer; /* all that are open in this process; under LOCK_STATE */
    struct Opening *outer; /* this span's others */
    Span *span;
    uint64_t id, task, epoch; /* the epoch of the recorder that has its beginning */
    uint32_t thread, generation;
} Opening;

struct Span {
    PyObject_VAR_HEAD
    Opening *innermost;
    Span *next_to_free;
    Opening first; /* free while its `span` is NULL */
    PyObject *name, *keys;
    PyObject *values[1];
};

static Opening openings = {.older = &openings, .newer = &openings};
static uint64_t last_id;
static uint32_t generation; /* what was open at a fork belongs to the parent */
static PyObject *decorate;
static PyTypeObject SpanType;

/* The memory of one span with no arguments, kept for the next. The GIL protects it. */
#ifdef Py_GIL_DISABLED
#define HAS_GIL false
#else
#define HAS_GIL true
#endif
static Span *spare;

void spans_reset_in_child(ForkFacts fork) {
    openings.older = openings.newer = &openings;
    generation++;
}

void spans_forget_interpreter(void) {
    spans_reset_in_child((ForkFacts){0});
    decorate = NULL, spare = NULL;
}

static inline __attribute__((always_inline)) int build_beginning(Payload *payload, Span *span, uint64_t task,
                                                                 uint32_t flags) {
    /* Replay runs on another thread, where the program's __repr__ methods must not. */
    bool may_run_python = !(flags & BEGAN_EARLIER);
    payload_put_u64(payload, 0);
    payload_put_u64(payload, task);
    payload_put_u32(payload, flags);
    payload_put_u32(payload, (uint32_t)Py_SIZE(span));
    if (payload_put_name(payload, span->name, may_run_python) < 0) return -1;
    for (Py_ssize_t i = 0; i < Py_SIZE(span); i++) {
        payload_put_text(payload, PyTuple_GET_ITEM(span->keys, i));
        if (payload_put_value(payload, span->values[i], may_run_python) < 0) return -1;
    }
    return 0;
}

static inline bool append_beginning(Recorder *recorder, Opening *opening, Payload *payload) {
    memcpy(payload->data, &opening->id, sizeof opening->id);
    bool written = recorder && recorder_append(recorder, RECORD_SPAN_BEGIN, opening->thread, payload);
    if (written && recorder->epoch) opening->epoch = recorder->epoch;
    return written;
}

static bool replay(Recorder *recorder, Opening *opening) {
    Payload payload;
    payload_init(&payload);
    build_beginning(&payload, opening->span, opening->task, BEGAN_EARLIER);
    bool written = append_beginning(recorder, opening, &payload);
    payload_free(&payload);
    return written;
}

bool spans_are_open(void) { return LOAD(openings.newer) != &openings; }

void spans_replay(Recorder *recorder) {
    for (Opening *opening = openings.newer; opening != &openings; opening = opening->newer) {
        if (recorder->epoch && opening->epoch == recorder->epoch) continue; /* it began before a gap */
        if (!replay(recorder, opening) && recorder == *active_ring) break; /* it has no room for more */
    }
}

static PyObject *span_enter(Span *self, PyObject *unused) {
    if (fork_skipped_hooks) fork_catch_up();
    uint64_t task = current_task();
    Payload payload;
    payload_init(&payload);
    bool is_wanted = is_recording() || has_ring();
    uint32_t began_in = generation, thread = is_wanted ? recorder_name_own_thread() : 0;
    if (is_wanted) {
        if (build_beginning(&payload, self, task, 0) < 0) {
            payload_free(&payload);
            return NULL;
        }
    }
    if (!is_wanted || generation != began_in) thread = thread_id(); /* an argument's __repr__ may have forked */
    LOCK_STATE();
    Opening *opening = self->first.span ? malloc(sizeof *opening) : &self->first;
    if (opening) {
        *opening = (Opening){.older = openings.older,
                             .newer = &openings,
                             .outer = self->innermost,
                             .span = self,
                             .id = ++last_id,
                             .task = task,
                             .thread = thread,
                             .generation = generation};
        /* Before it is listed, or a ring that turns or a gap that ends here would replay it first. */
        if (payload.size) append_beginning(*active_ring, opening, &payload);
        else if (has_ring()) replay(*active_ring, opening);
        if (payload.size) append_beginning(*active_recorder, opening, &payload);
        else if (is_recording()) replay(*active_recorder, opening); /* it began a moment ago, on another thread */
        openings.older = opening->older->newer = self->innermost = opening;
    }
    UNLOCK_STATE();
    payload_free(&payload);
    return Py_NewRef(self);
}

static void forget(Span *self, Opening **link) {
    Opening *opening = *link;
    *link = opening->outer;
    if (opening->generation == generation) {
        opening->older->newer = opening->newer;
        opening->newer->older = opening->older;
    }
    if (opening == &self->first) opening->span = NULL;
    else free(opening);
}

/* The caller's own latest entry; else the latest of all, as when a generator moved between threads. */
static Opening **find_opening(Span *self, uint64_t task) {
    if (!self->innermost->outer) return &self->innermost;
    for (Opening **link = &self->innermost; *link; link = &(*link)->outer) {
        if ((*link)->thread == thread_id() && (*link)->task == task) return link;
    }
    return &self->innermost;
}

static PyObject *span_exit(Span *self, PyObject *const *args, Py_ssize_t count) {
    uint64_t task = HAS_GIL && self->innermost && !self->innermost->outer ? 0 : current_task();
    LOCK_STATE();
    if (self->innermost) {
        Opening **link = find_opening(self, task);
        Recorder *recorder = *active_recorder;
        if (!recorder) note_missed_mark();
        bool has_beginning = recorder && (*link)->epoch == recorder->epoch;
        if (has_beginning || has_ring()) {
            Payload payload;
            payload_init(&payload);
            payload_put_u64(&payload, (*link)->id);
            if (has_beginning) recorder_append(recorder, RECORD_SPAN_END, (*link)->thread, &payload);
            if (has_ring()) ring_append(*active_ring, RECORD_SPAN_END, (*link)->thread, &payload);
        }
        forget(self, link);
    }
    UNLOCK_STATE();
    Py_RETURN_NONE;
}

static PyObject *make_span(PyObject *name, PyObject *keys, PyObject *const *values) {
    Py_ssize_t count = keys ? PyTuple_GET_SIZE(keys) : 0;
    Span *self = count ? NULL : spare;
    if (self) spare = NULL, PyObject_InitVar((PyVarObject *)self, &SpanType, 0);
    else self = PyObject_GC_NewVar(Span, &SpanType, count);
    if (!self) return NULL;
    self->innermost = NULL;
    self->first.span = NULL;
    self->name = Py_NewRef(name);
    self->keys = Py_XNewRef(keys);
    for (Py_ssize_t i = 0; i < count; i++) self->values[i] = Py_NewRef(values[i]);
    if (count || !PyUnicode_CheckExact(name)) PyObject_GC_Track(self);
    return (PyObject *)self;
}

static PyObject *span_call(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"function", NULL};
    PyObject *function;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O:span", names, &function)) return NULL;
    return PyObject_CallFunctionObjArgs(decorate, self, function, NULL);
}

static PyObject *span_construct(PyObject *type, PyObject *const *args, size_t flags, PyObject *keys) {
    if (PyVectorcall_NARGS(flags) != 1)
        return PyErr_Format(PyExc_TypeError, "span() takes one positional argument, the name (%zd given)",
                            PyVectorcall_NARGS(flags));
    if (!PyFunction_Check(args[0]) || keys) return make_span(args[0], keys, args + 1);
    /* A bare @span. */
    PyObject *span = make_span(((PyFunctionObject *)args[0])->func_qualname, NULL, NULL);
    if (span) Py_SETREF(span, PyObject_CallOneArg(span, args[0]));
    return span;
}

static PyObject *span_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    return PyVectorcall_Call((PyObject *)type, args, keywords);
}

static PyObject *span_copy(Span *self, PyObject *unused) { return make_span(self->name, self->keys, self->values); }

static int span_traverse(Span *self, visitproc visit, void *arg) {
    Py_VISIT(self->name);
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++) Py_VISIT(self->values[i]);
    return 0;
}

static inline void free_span(Span *self) {
    Py_DECREF(self->name);
    Py_XDECREF(self->keys);
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++) Py_DECREF(self->values[i]);
    if (HAS_GIL && !spare && !Py_SIZE(self)) spare = self;
    else PyObject_GC_Del(self);
}

#define MAX_NESTED_FREES 8

/* To free a span frees its arguments, which may hold further spans. Past a small depth those wait in a list until the
 * stack has unwound. Python's trashcan does the same, but on 3.13 only at a depth that a small stack cannot reach. */
static void free_span_without_deep_recursion(Span *self) {
    static __thread unsigned depth;
    static __thread Span *waiting;
    self->next_to_free = waiting;
    waiting = self;
    if (depth >= MAX_NESTED_FREES) return;
    depth++;
    while ((self = waiting)) {
        waiting = self->next_to_free;
        free_span(self);
    }
    depth--;
}

static void span_dealloc(Span *self) {
    PyObject_GC_UnTrack(self);
    if (self->innermost) {
        LOCK_STATE();
        while (self->innermost) forget(self, &self->innermost);
        UNLOCK_STATE();
    }
    if (Py_SIZE(self) || !PyUnicode_CheckExact(self->name)) free_span_without_deep_recursion(self);
    else free_span(self);
}

static PyMethodDef span_methods[] = {
    {"__enter__", METHOD(span_enter), METH_NOARGS, NULL},
    {"__exit__", METHOD(span_exit), METH_FASTCALL, NULL},
    {"__copy__", METHOD(span_copy), METH_NOARGS, NULL},
    {NULL},
};

static PyGetSetDef span_class_attributes[] = {
    {"__class__", class_for_old_dynamo},
    {NULL},
};

/* The callable that Dynamo meets is the class itself, and only a metaclass can answer for that. */
static PyTypeObject SpanMetaclass = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "forksafe_prof._native.core.span_type",
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_base = &PyType_Type,
    .tp_getset = span_class_attributes,
};

static PyTypeObject SpanType = {
    PyVarObject_HEAD_INIT(&SpanMetaclass, 0)
    .tp_name = "forksafe_prof.span",
    .tp_doc = "span(name, /, **args)\n--\n\nName a stretch of time. A context manager, and a decorator.",
    .tp_basicsize = offsetof(Span, values),
    .tp_itemsize = sizeof(PyObject *),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = span_new,
    .tp_vectorcall = span_construct,
    .tp_call = span_call,
    .tp_traverse = (traverseproc)span_traverse,
    .tp_dealloc = (destructor)span_dealloc,
    .tp_methods = span_methods,
};

static PyObject *complete_span(PyObject *module, PyObject *args) {
    PyObject *function, *attributes;
    if (!PyArg_ParseTuple(args, "OO!", &function, &PyDict_Type, &attributes)) return NULL;
    Py_XSETREF(decorate, Py_NewRef(function));
    if (PyDict_Update(SpanType.tp_dict, attributes) < 0) return NULL;
    PyType_Modified(&SpanType);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"complete_span", complete_span, METH_VARARGS, NULL},
    {NULL},
};

int span_setup(PyObject *module) {
    if (type_ready(&SpanMetaclass) < 0 || type_add(module, &SpanType) < 0) return -1;
    if (bind_cheaply(&SpanType, "__enter__") < 0 || bind_cheaply(&SpanType, "__exit__") < 0) return -1;
    return PyModule_AddFunctions(module, functions);
}
