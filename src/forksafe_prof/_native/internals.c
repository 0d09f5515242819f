/* Everything that depends on CPython's private layout. Each part is checked against a public value at
 * import, and does nothing if the running interpreter is laid out otherwise than the headers said. */
#define Py_BUILD_CORE_MODULE 1
#include "native.h"

#include "internal/pycore_interp.h"
#include "internal/pycore_pystate.h"
#include "internal/pycore_runtime.h"
#if PY_VERSION_HEX >= 0x030D0000
#include "internal/pycore_ceval.h"
#endif
#include "internal/pycore_frame.h"
#if PY_VERSION_HEX >= 0x030E0000
#include "internal/pycore_interpframe.h"
#endif

static PyInterpreterState *interpreter;
static struct _gil_runtime_state *gil;
static struct gc_generation *young_objects;
static bool thread_list_is_known, frames_are_known;

/* A thread that only waits gets the GIL when the holder next lets go of it, so a sampler would see nothing
 * but GIL-releasing calls. This raises the request that a waiter raises after the switch interval. The
 * holder then waits for a taker: the caller must go on to take the GIL. */
void internals_request_gil(void) {
    if (!internals_gil_is_in_use()) return;
    pthread_mutex_lock(&gil->mutex);
#if PY_VERSION_HEX >= 0x030D0000
    if (gil->locked == 1 && gil->last_holder) _Py_set_eval_breaker_bit(gil->last_holder, _PY_GIL_DROP_REQUEST_BIT);
#else
    if (_Py_atomic_load_relaxed(&gil->locked) == 1) {
        _Py_atomic_store_relaxed(&interpreter->ceval.gil_drop_request, 1);
        _Py_atomic_store_relaxed(&interpreter->ceval.eval_breaker, 1);
    }
#endif
    pthread_mutex_unlock(&gil->mutex);
}

bool internals_gil_is_in_use(void) {
#ifdef Py_GIL_DISABLED
    return gil && LOAD(gil->enabled);
#else
    return gil != NULL;
#endif
}

/* In a child. A waiter that did not come along would be waited for at the next release. */
void internals_forget_gil_waiters(void) {
    if (!gil) return;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_mutex_init(&gil->mutex, NULL);
    pthread_mutex_init(&gil->switch_mutex, NULL);
    pthread_cond_init(&gil->cond, &monotonic);
    pthread_cond_init(&gil->switch_cond, &monotonic);
#if PY_VERSION_HEX >= 0x030D0000
    if (gil->locked == 1 && gil->last_holder) _Py_unset_eval_breaker_bit(gil->last_holder, _PY_GIL_DROP_REQUEST_BIT);
#else
    _Py_atomic_store_relaxed(&interpreter->ceval.gil_drop_request, 0);
    internals_settle_breaker();
#endif
}

/* Makes `state` the one that PyGILState_Ensure finds on this thread; from 3.12, taking the GIL does that. */
void internals_adopt_state(PyThreadState *state) {
#if PY_VERSION_HEX < 0x030C0000
    _PyThreadState_SetCurrent(state);
#endif
    internals_disown_state(state);
}

void internals_disown_state(PyThreadState *state) {
#if PY_VERSION_HEX >= 0x030C0000
    state->_status.bound_gilstate = 0;
#endif
}

/* A fork near the recursion limit must not stop our hooks halfway. */
void internals_lend_depth(PyThreadState *thread, int frames) {
#if PY_VERSION_HEX >= 0x030C0000
    thread->py_recursion_remaining += frames;
#else
    thread->recursion_remaining += frames;
#endif
}

/* A collection set off by our allocations would run the host's finalizers on our thread or in our fork hook.
 * Lowering the allocation count puts it off. Unlike gc.disable(), that leaves the host's own settings and
 * gc.collect() alone, and it wears off by itself if our thread never comes back. */
#define GC_POSTPONEMENT 50000

int internals_hold_gc(void) {
    if (!young_objects) return 0;
    int threshold = LOAD(young_objects->threshold), count = LOAD(young_objects->count);
    if (threshold <= 0 || count < -INT_MAX / 2) return 0;
    int hold = Py_MIN(Py_MAX(count, 0), INT_MAX / 4) + GC_POSTPONEMENT;
    ADD(young_objects->count, -hold);
#if PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030D0000
    /* Here any thread serves the host's request for a collection. Its next allocation asks again. */
    _Py_atomic_store_relaxed(&interpreter->ceval.gc_scheduled, 0);
#endif
    return hold;
}

void internals_release_gc(int hold) {
    /* A count that is not negative was reset by a collection, and stands. */
    if (hold && LOAD(young_objects->count) < 0) ADD(young_objects->count, hold);
}

/* 3.11 leaves its eval breaker up while it has work that it cannot do now, and under a tracer it then spins for
 * ever. This raises it just when there is work that can be done. False on other versions. */
bool internals_settle_breaker(void) {
#if PY_VERSION_HEX < 0x030C0000
    if (!gil) return false;
    struct _ceval_state *ceval = &interpreter->ceval;
    _Py_atomic_store(&ceval->eval_breaker, 0); /* first, so that what arrives meanwhile is not lost */
    _Py_atomic_store(&ceval->pending.calls_to_do, 0);
    bool has_calls = !pending_calls_in_progress && LOAD(ceval->pending.first) != LOAD(ceval->pending.last);
    if (has_calls) _Py_atomic_store(&ceval->pending.calls_to_do, 1);
    if (_Py_atomic_load(&ceval->gil_drop_request) || ceval->pending.async_exc ||
        (_Py_IsMainThread() && (has_calls || _Py_atomic_load(&_PyRuntime.ceval.signals_pending))))
        _Py_atomic_store(&ceval->eval_breaker, 1);
#endif
    return PY_VERSION_HEX < 0x030C0000;
}

/* On 3.11, an exception sent to a blocked thread keeps the breaker up for all, and every traced thread spins.
 * Its own thread raises the flag again when it takes the GIL. */
void internals_put_off_async_exception(void) {
#if PY_VERSION_HEX < 0x030C0000
    if (!gil || !interpreter->ceval.pending.async_exc || PyThreadState_Get()->async_exc) return;
    interpreter->ceval.pending.async_exc = 0;
    internals_settle_breaker();
#endif
}

/* CPython runs signal handlers in whatever Python code the main thread is in, and discards what a fork hook
 * raises. While no thread counts as the main one, they stay pending, as they would during a C call. */
bool internals_defer_signals(void) {
    if (!thread_list_is_known || _PyRuntime.main_thread != PyThread_get_thread_ident()) return false;
    _PyRuntime.main_thread = 0;
    internals_settle_breaker();
    return true;
}

#if PY_VERSION_HEX < 0x030D0000
static bool reminder_is_queued;

static int reminded(void *unused) {
    reminder_is_queued = false;
    return 0;
}
#endif

void internals_resume_signals(void) {
    _PyRuntime.main_thread = PyThread_get_thread_ident();
    /* The interpreter may have looked at what is pending, and put it aside. Make it look again. */
#if PY_VERSION_HEX >= 0x030D0000
    _Py_set_eval_breaker_bit(PyThreadState_Get(), _PY_SIGNALS_PENDING_BIT | _PY_CALLS_TO_DO_BIT);
#else
    if (internals_settle_breaker()) return;
    if (!reminder_is_queued) reminder_is_queued = Py_AddPendingCall(reminded, NULL) == 0;
    else _Py_atomic_store_relaxed(&interpreter->ceval.eval_breaker, 1);
#endif
}

/* From 3.13, in a child forked by another thread, Python alerts the main thread that
 * was left behind, and this one would not look until it had blocked, or ever. */
int internals_add_pending_call(int (*call)(void *), void *argument) {
    int status = Py_AddPendingCall(call, argument);
#if PY_VERSION_HEX >= 0x030D0000
    if (thread_list_is_known) _Py_set_eval_breaker_bit(PyThreadState_Get(), _PY_CALLS_TO_DO_BIT);
#endif
    return status;
}

/* If a signal awaits its handler, stops the interpreter from looking for it. PyErr_CheckSignals() still does. */
bool internals_hide_signals(void) {
    if (!thread_list_is_known || _PyRuntime.main_thread != PyThread_get_thread_ident()) return false;
#if PY_VERSION_HEX >= 0x030D0000
    if (!LOAD(_PyRuntime.signals.is_tripped)) return false;
    _Py_unset_eval_breaker_bit(PyThreadState_Get(), _PY_SIGNALS_PENDING_BIT);
#else
    if (!_Py_atomic_load(&_PyRuntime.ceval.signals_pending)) return false;
    _Py_atomic_store(&_PyRuntime.ceval.signals_pending, 0);
#endif
    return true;
}

#if PY_VERSION_HEX < 0x030D0000
#define LIST_PATIENCE_US 10000
static bool holds_list;

/* In early 3.11 releases, sys._current_frames() runs finalizers with the list locked, and they may lose the GIL to us.
 * Their thread then keeps the list still on our behalf, and waiting for it would never end. */
static void lock_list(void) {
    bool may_need_gil = PY_VERSION_HEX < 0x030C0000 && young_objects && interpreter->gc.collecting;
    holds_list = PyThread_acquire_lock_timed(_PyRuntime.interpreters.mutex, may_need_gil ? LIST_PATIENCE_US : -1, 0);
}
#endif

/* Keeps the list of threads, and their frames, still. Take no other lock until the unlock. */
void internals_lock_threads(void) {
#ifdef Py_GIL_DISABLED
    _PyEval_StopTheWorld(interpreter);
#endif
    if (!thread_list_is_known) return;
#if PY_VERSION_HEX >= 0x030D0000
    PyMutex_Lock(&_PyRuntime.interpreters.mutex);
#else
    lock_list();
#endif
}

void internals_unlock_threads(void) {
    if (thread_list_is_known) {
#if PY_VERSION_HEX >= 0x030D0000
        PyMutex_Unlock(&_PyRuntime.interpreters.mutex);
#else
        if (holds_list) PyThread_release_lock(_PyRuntime.interpreters.mutex);
#endif
    }
#ifdef Py_GIL_DISABLED
    _PyEval_StartTheWorld(interpreter);
#endif
}

bool internals_thread_is_ready(PyThreadState *thread) {
#if PY_VERSION_HEX >= 0x030C0000
    return thread->_status.initialized;
#else
    return thread->_initialized;
#endif
}

/* Innermost first. Between internals_lock_threads and its unlock. */
void internals_walk_stack(PyThreadState *thread, void (*visit)(PyCodeObject *, void *), void *context) {
#ifdef Py_GIL_DISABLED
    /* A frame object made here would belong to this thread, which delays the release of the frame's locals. */
    for (_PyInterpreterFrame *frame = thread->current_frame; (frame = _PyFrame_GetFirstComplete(frame));
         frame = frame->previous)
        visit(_PyFrame_GetCode(frame), context);
#else
    for (PyFrameObject *frame = PyThreadState_GetFrame(thread); frame;) {
        PyCodeObject *code = PyFrame_GetCode(frame);
        visit(code, context);
        Py_DECREF(code);
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    PyErr_Clear();
#endif
}

/* Innermost first, while the thread cannot move. It writes nothing, takes no lock and allocates nothing. */
void internals_walk_lines(PyThreadState *thread, void (*visit)(PyCodeObject *, int, void *), void *context) {
    if (!frames_are_known) return;
    for (_PyInterpreterFrame *frame = internals_top_frame(thread); frame; frame = internals_caller(frame)) {
        PyCodeObject *code = internals_code(frame);
        int line = 0, unused, offset = _PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT);
        PyCode_Addr2Location(code, offset, &line, &unused, &unused, &unused);
        visit(code, line > 0 ? line : code->co_firstlineno, context);
    }
}

/* Inside fork(), after Python's hooks, for a thread that is attached. Calls `read` if it can keep the other
 * threads and their list still without waiting. From 3.13, Python has done that already. */
void internals_while_fork_holds_threads(void (*read)(void)) {
    if (!thread_list_is_known) return;
#ifdef Py_GIL_DISABLED
    if (_PyRuntime.stoptheworld.world_stopped && _PyRuntime.stoptheworld.requester == PyThreadState_Get()) read();
#elif PY_VERSION_HEX >= 0x030D0000
    if (LOAD(_PyRuntime.interpreters.mutex._bits) & _Py_LOCKED) read();
#else
    if (!PyThread_acquire_lock(_PyRuntime.interpreters.mutex, NOWAIT_LOCK)) return;
    read();
    PyThread_release_lock(_PyRuntime.interpreters.mutex);
#endif
}

/* The interpreter's own frames. Unlike frame objects, they cost nothing to look at. */
static _PyInterpreterFrame *frame_of(PyThreadState *thread) {
#if PY_VERSION_HEX >= 0x030D0000
    return thread->current_frame;
#else
    return thread->cframe->current_frame;
#endif
}

void *internals_own_frame(void) { return frame_of(PyThreadState_Get()); }

/* This thread's frame, if it is the one that an event is about: by its frame object on 3.11, and then by its code.
 * Cython sends events for compiled functions, which have none. */
Running internals_running(PyThreadState *thread, const void *subject) {
    _PyInterpreterFrame *frame = frame_of(thread);
    if (!frame) return (Running){NULL};
    PyCodeObject *code = internals_code(frame);
    const void *own = PY_VERSION_HEX < 0x030C0000 ? (void *)frame->frame_obj : (void *)code;
    return (Running){own == subject ? frame : NULL, code};
}

void *internals_first_complete(void *start) {
    _PyInterpreterFrame *frame = start;
    while (frame && _PyFrame_IsIncomplete(frame)) frame = frame->previous;
    return frame;
}

void *internals_top_frame(PyThreadState *thread) { return internals_first_complete(frame_of(thread)); }

void *internals_caller(void *frame) { return internals_first_complete(((_PyInterpreterFrame *)frame)->previous); }

PyCodeObject *internals_code(void *frame) {
#if PY_VERSION_HEX >= 0x030D0000
    return _PyFrame_GetCode(frame);
#else
    return ((_PyInterpreterFrame *)frame)->f_code;
#endif
}

bool internals_frames_are_known(void) { return frames_are_known && thread_list_is_known; }

/* Changes whenever a thread state is made. */
uint64_t internals_newest_thread(void) { return __atomic_load_n(&interpreter->threads.next_unique_id, __ATOMIC_RELAXED); }

/* A fork from C leaves the other threads in Python's list. Their frames lead through C stacks that the child
 * reuses or unmaps, so whoever follows them crashes: we, or sys.monitoring on our behalf. */
static uint64_t newest_at_fork, forker_id;

void internals_note_lost_threads(void) {
    PyThreadState *own = PyGILState_GetThisThreadState();
    forker_id = own ? own->id : 0;
    newest_at_fork = internals_newest_thread();
}

static void empty_thread(PyThreadState *thread) {
    thread->thread_id = thread->native_thread_id = 0;
#if PY_VERSION_HEX >= 0x030F0000
    thread->current_frame = thread->base_frame;
#elif PY_VERSION_HEX >= 0x030D0000
    thread->current_frame = NULL;
#else
    thread->cframe = &thread->root_cframe;
#endif
}

void internals_empty_lost_threads(void) {
    if (!LOAD(newest_at_fork) || !internals_frames_are_known()) return;
    PyThreadState *own = PyThreadState_Get();
#ifdef Py_GIL_DISABLED
    PyMutex_Lock(&_PyRuntime.interpreters.mutex); /* to stop the world would be to wait for them */
#else
    internals_lock_threads();
#endif
    for (PyThreadState *thread = PyInterpreterState_ThreadHead(interpreter); thread; thread = thread->next) {
        if (thread != own && thread->id <= newest_at_fork && thread->id != forker_id) empty_thread(thread);
    }
    STORE(newest_at_fork, 0);
#ifdef Py_GIL_DISABLED
    PyMutex_Unlock(&_PyRuntime.interpreters.mutex);
#else
    internals_unlock_threads();
#endif
}

void internals_reset_in_child(void) {
    /* The threads that held collections off did not come along. */
    if (young_objects && young_objects->count < 0) young_objects->count = 0;
    /* Python does this only in its own hooks. Samples and calls go by this id. */
    PyThreadState *own = Py_IsInitialized() ? PyGILState_GetThisThreadState() : NULL;
    if (own) own->native_thread_id = thread_id();
}

/* Python runs no pending call inside another, and a child may never return from the one that was under way
 * at the fork. False if this version keeps that flag out of reach. */
bool internals_forget_pending_call(void) {
    if (!gil) return false;
#if PY_VERSION_HEX >= 0x030D0000
    interpreter->ceval.pending.handling_thread = NULL;
#elif PY_VERSION_HEX >= 0x030C0000
    interpreter->ceval.pending.busy = 0;
#endif
    return PY_VERSION_HEX >= 0x030C0000;
}

static struct _gil_runtime_state *find_gil(void) {
#if PY_VERSION_HEX >= 0x030C0000
    struct _gil_runtime_state *found = &interpreter->_gil;
    if (interpreter->ceval.gil != found) return NULL;
#else
    struct _gil_runtime_state *found = &_PyRuntime.ceval.gil;
#endif
    if (interpreter->ceval.recursion_limit != Py_GetRecursionLimit()) return NULL;
#ifdef Py_GIL_DISABLED
    if (!found->enabled) return found; /* an import may turn it on later */
#endif
#if PY_VERSION_HEX >= 0x030D0000
    bool held_by_us = found->locked == 1 && found->last_holder == PyThreadState_Get();
#else
    bool held_by_us = _Py_atomic_load_relaxed(&found->locked) == 1 &&
                      _Py_atomic_load_relaxed(&found->last_holder) == (uintptr_t)PyThreadState_Get();
#endif
    return held_by_us ? found : NULL;
}

static struct gc_generation *find_young_objects(void) {
    /* The field's name changes between patch releases; its place, after `debug`, does not. */
    struct gc_generation *found = _Py_ALIGN_UP(&interpreter->gc.debug + 1, _Alignof(struct gc_generation));
    PyObject *gc = PyImport_ImportModule("gc");
    PyObject *thresholds = gc ? PyObject_CallMethod(gc, "get_threshold", NULL) : NULL;
    int first = 0, second, third;
    if (!thresholds || !PyArg_ParseTuple(thresholds, "iii", &first, &second, &third)) PyErr_Clear();
    Py_XDECREF(thresholds);
    Py_XDECREF(gc);
    return first > 0 && found->threshold == first && interpreter->gc.enabled == PyGC_IsEnabled() ? found : NULL;
}

static bool check_frames(void) {
    PyFrameObject *top = PyEval_GetFrame();
    return top && top->f_frame->frame_obj == top && top->f_frame->owner == FRAME_OWNED_BY_THREAD;
}

int internals_setup(PyObject *module) {
    frames_are_known = check_frames();
    interpreter = PyInterpreterState_Main();
    thread_list_is_known = _PyRuntime.interpreters.main == interpreter;
    gil = find_gil();
    young_objects = find_young_objects();
    return PyModule_AddObjectRef(module, "SAMPLES_ARE_UNBIASED", gil ? Py_True : Py_False);
}
