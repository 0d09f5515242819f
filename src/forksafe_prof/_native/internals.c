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

static PyInterpreterState *interpreter;
static struct _gil_runtime_state *gil;
static struct gc_generation *young_objects;
static bool thread_list_is_known;

/* A thread that only waits gets the GIL when the holder next lets go of it, so a sampler would see nothing
 * but GIL-releasing calls. This raises the request that a waiter raises after the switch interval. The
 * holder then waits for a taker: the caller must go on to take the GIL. */
void internals_request_gil(void) {
    if (!gil) return;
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

/* A collection set off by our allocations would run the host's finalizers on our thread or in our fork hook.
 * Lowering the allocation count puts it off. Unlike gc.disable(), that leaves the host's own settings and
 * gc.collect() alone, and it wears off by itself if our thread never comes back. */
#define GC_POSTPONEMENT 50000
static int gc_holds;
static int gc_saved_count;

void internals_hold_gc(void) {
    if (!young_objects) return;
    LOCK_STATE();
    gc_holds++;
    int count = LOAD(young_objects->count);
    if (count >= 0) gc_saved_count = count;
    STORE(young_objects->count, -GC_POSTPONEMENT);
    UNLOCK_STATE();
}

void internals_release_gc(void) {
    if (!young_objects) return;
    LOCK_STATE();
    if (gc_holds > 0) gc_holds--;
    /* A count that is not negative was reset by a collection, and stands. */
    if (gc_holds == 0 && LOAD(young_objects->count) < 0) STORE(young_objects->count, gc_saved_count);
    UNLOCK_STATE();
}

/* CPython runs signal handlers in whatever Python code the main thread is in, and discards what a fork hook
 * raises. While no thread counts as the main one, they stay pending, as they would during a C call. */
bool internals_defer_signals(void) {
    if (!thread_list_is_known || _PyRuntime.main_thread != PyThread_get_thread_ident()) return false;
    _PyRuntime.main_thread = 0;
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
    if (!reminder_is_queued) reminder_is_queued = Py_AddPendingCall(reminded, NULL) == 0;
    else _Py_atomic_store_relaxed(&interpreter->ceval.eval_breaker, 1);
#endif
}

/* Keeps the list of threads, and their frames, still. Take no other lock until the unlock. */
void internals_lock_threads(void) {
#ifdef Py_GIL_DISABLED
    _PyEval_StopTheWorld(interpreter);
#endif
    if (!thread_list_is_known) return;
#if PY_VERSION_HEX >= 0x030D0000
    PyMutex_Lock(&_PyRuntime.interpreters.mutex);
#else
    PyThread_acquire_lock(_PyRuntime.interpreters.mutex, WAIT_LOCK);
#endif
}

void internals_unlock_threads(void) {
    if (thread_list_is_known) {
#if PY_VERSION_HEX >= 0x030D0000
        PyMutex_Unlock(&_PyRuntime.interpreters.mutex);
#else
        PyThread_release_lock(_PyRuntime.interpreters.mutex);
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

void internals_reset_in_child(void) {
    /* The threads that held collections off did not come along. */
    gc_holds = 0;
    if (young_objects && young_objects->count < 0) young_objects->count = gc_saved_count;
}

static struct _gil_runtime_state *find_gil(void) {
#ifdef Py_GIL_DISABLED
    return NULL;
#else
#if PY_VERSION_HEX >= 0x030C0000
    struct _gil_runtime_state *found = &interpreter->_gil;
    if (interpreter->ceval.gil != found) return NULL;
#else
    struct _gil_runtime_state *found = &_PyRuntime.ceval.gil;
#endif
    if (interpreter->ceval.recursion_limit != Py_GetRecursionLimit()) return NULL;
#if PY_VERSION_HEX >= 0x030D0000
    bool held_by_us = found->locked == 1 && found->last_holder == PyThreadState_Get();
#else
    bool held_by_us = _Py_atomic_load_relaxed(&found->locked) == 1 &&
                      _Py_atomic_load_relaxed(&found->last_holder) == (uintptr_t)PyThreadState_Get();
#endif
    return held_by_us ? found : NULL;
#endif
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
    thread_list_is_known = _PyRuntime.interpreters.main == interpreter;
    gil = find_gil();
    young_objects = find_young_objects();
#ifdef Py_GIL_DISABLED
    bool unbiased = true;
#else
    bool unbiased = gil != NULL;
#endif
    return PyModule_AddObjectRef(module, "SAMPLES_ARE_UNBIASED", unbiased ? Py_True : Py_False);
}
