/* CPython's private layout of the GIL, collections and signals. Each part is checked against a public value at
 * import, and does nothing if the running interpreter is laid out otherwise than the headers said. */
#define Py_BUILD_CORE_MODULE 1
#include "cpython/cpython.h"

#include "internal/pycore_interp.h"
#include "internal/pycore_pystate.h"
#include "internal/pycore_runtime.h"
#include "internal/pycore_ceval.h"

int pending_calls_in_progress;

static PyInterpreterState *interpreter;
static struct _gil_runtime_state *gil;
static struct gc_generation *young_objects;
static bool thread_list_is_known;
#ifdef Py_GIL_DISABLED
static bool size_is_known;
#endif

bool internals_gil_is_in_use(void) {
#ifdef Py_GIL_DISABLED
    return gil && LOAD(gil->enabled);
#else
    return gil != NULL;
#endif
}

/* To compare, not to follow: it may be freed at any moment. NULL if nobody holds it. */
PyThreadState *internals_gil_holder(void) {
    if (!internals_gil_is_in_use()) return NULL;
#if PY_VERSION_HEX >= 0x030D0000
    return LOAD(gil->locked) == 1 ? LOAD(gil->last_holder) : NULL;
#else
    return _Py_atomic_load(&gil->locked) == 1 ? (PyThreadState *)_Py_atomic_load(&gil->last_holder) : NULL;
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

/* A fork near the recursion limit must not stop our hooks halfway. */
void internals_lend_depth(PyThreadState *thread, int frames) {
#if PY_VERSION_HEX >= 0x030C0000
    thread->py_recursion_remaining += frames;
#else
    thread->recursion_remaining += frames;
#endif
}

/* A collection set off by our allocations would run the program's finalizers on our thread or in our fork hook.
 * Lowering the allocation count puts it off. Unlike gc.disable(), that leaves the program's own settings and
 * gc.collect() alone, and it wears off by itself if our thread never comes back. */
#define GC_POSTPONEMENT 50000

int internals_hold_gc(void) {
    if (!young_objects) return 0;
    int threshold = LOAD(young_objects->threshold), count = LOAD(young_objects->count);
    if (threshold <= 0 || count < -INT_MAX / 2) return 0;
    int hold = Py_MIN(Py_MAX(count, 0), INT_MAX / 4) + GC_POSTPONEMENT;
    ADD(young_objects->count, -hold);
#if PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030D0000
    /* Here any thread serves the program's request for a collection. Its next allocation asks again. */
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

static unsigned long deferring_thread;

/* CPython runs signal handlers in whatever Python code the main thread is in, and discards what a fork hook
 * raises. While no thread counts as the main one, they stay pending, as they would during a C call. */
bool internals_defer_signals(void) {
    if (!thread_list_is_known || _PyRuntime.main_thread != PyThread_get_thread_ident()) return false;
    deferring_thread = _PyRuntime.main_thread;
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

/* After another thread's fork from C, Python's main thread is still the one that was left behind. */
static bool stands_in_for_main_thread(void) {
    if (!thread_list_is_known || PyThread_get_thread_native_id() != (unsigned long)getpid()) return false;
    return (_PyRuntime.main_thread ? _PyRuntime.main_thread : deferring_thread) != PyThread_get_thread_ident();
}

int internals_add_pending_call(int (*call)(void *), void *argument) {
#if PY_VERSION_HEX >= 0x030C0000
    int status = stands_in_for_main_thread()
                     ? _PyEval_AddPendingCall(interpreter, call, argument, 0) /* for any thread */
                     : Py_AddPendingCall(call, argument);
#else
    int status = stands_in_for_main_thread() ? -1 : Py_AddPendingCall(call, argument);
#endif
#if PY_VERSION_HEX >= 0x030D0000
    /* In a child forked by another thread, Python alerts the main thread that was left behind, and this one would not
     * look until it had blocked, or ever. */
    if (thread_list_is_known) _Py_set_eval_breaker_bit(PyThreadState_Get(), _PY_CALLS_TO_DO_BIT);
#endif
    return status;
}

/* From a thread with no state. Up to 3.12, Python decides whether to raise the eval breaker by asking whether the
 * calling thread can run the call, so it stays down. */
int internals_add_pending_call_from_outside(int (*call)(void *), void *argument) {
#if PY_VERSION_HEX < 0x030C0000
    return _PyEval_AddPendingCall(interpreter, call, argument); /* the public one follows the GIL's holder */
#else
    return Py_AddPendingCall(call, argument);
#endif
}

/* Whether the main thread would now run a pending call. */
bool internals_main_thread_is_receptive(void) {
    return !LOAD(pending_calls_in_progress) && LOAD(_PyRuntime.main_thread);
}

/* Raises the eval breaker if `state` holds the GIL. Whichever thread takes the GIL next works it out afresh. */
void internals_alert(PyThreadState *state) {
#if PY_VERSION_HEX < 0x030D0000
    if (!gil) return;
    pthread_mutex_lock(&gil->mutex);
    if (internals_gil_holder() == state) _Py_atomic_store(&interpreter->ceval.eval_breaker, 1);
    pthread_mutex_unlock(&gil->mutex);
#endif
}

/* Whether it is the interpreter's first state, and Python's main thread is still the one that made it. That may not be
 * so after a fork that came before our import. With the list of threads locked. */
bool internals_is_main_state(PyThreadState *state) {
    PyThreadState *own = PyThreadState_Get();
    bool main_is_first = thread_list_is_known && state->id == 1 && state->thread_id == _PyRuntime.main_thread;
    return main_is_first && (state == own) == (PyThread_get_thread_native_id() == (unsigned long)getpid());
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

void internals_reset_in_child(ForkFacts fork) {
    /* The threads that held collections off did not come along. */
    if (young_objects && young_objects->count < 0) young_objects->count = 0;
    /* Python does this only in its own hooks. Samples and calls go by this id. */
    PyThreadState *own = Py_IsInitialized() ? PyGILState_GetThisThreadState() : NULL;
    if (own) own->native_thread_id = PyThread_get_thread_native_id();
#ifdef Py_GIL_DISABLED
    /* Each fork locks these to copy them, and a program with no hooks of its own has neither. */
    if (own && size_is_known) free_lock(interpreter->before_forkers), free_lock(interpreter->after_forkers_parent);
#endif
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

int internals_setup(PyObject *module) {
    interpreter = PyInterpreterState_Main();
    thread_list_is_known = internals_check_threads();
#ifdef Py_GIL_DISABLED
    /* The first thread's state is the interpreter's last field, so no field before it has grown. */
    size_is_known = (void *)&interpreter->_initial_thread == interpreter->threads.main;
#endif
    gil = find_gil();
    young_objects = find_young_objects();
    return 0;
}
