/* Every write to CPython's private state, and every call of a private function that changes it. A wrong read costs a
 * sample, but a wrong write costs the job. So each write here is one that nothing public can replace, and names its
 * check. If that failed, the write does nothing, and checks.c has turned off the feature that needed it.
 * docs/private-state.md lists the same writes, in the same order. */
#include "cpython/private.h"

#include "internal/pycore_ceval.h"
#if PY_VERSION_HEX >= 0x030D0000
#include "internal/pycore_parking_lot.h"
#endif

int pending_calls_in_progress;

/* CHECK_RUNTIME, and CHECK_GIL where the GIL's mutex protects the breaker. */
static bool breaker_is_known(void) { return check_passed(CHECK_RUNTIME) && (!BREAKER_IS_SHARED || found.gil); }

static bool is_main_thread(void) { return _PyRuntime.main_thread == PyThread_get_thread_ident(); }

/* ---- While our Python runs on a thread ---- */

static unsigned long deferring_thread;

/* CPython runs signal handlers in whatever Python code the main thread is in, and discards what a fork hook
 * raises. While no thread counts as the main one, they stay pending, as they would during a C call.
 * Check: breaker_is_known. If it returns true, call the next. */
bool writes_defer_signals(void) {
    if (!breaker_is_known() || !is_main_thread()) return false;
    deferring_thread = _PyRuntime.main_thread;
    STORE(_PyRuntime.main_thread, 0);
    writes_settle_breaker();
    return true;
}

/* The interpreter may have looked at what is pending, and put it aside. This makes it look again. */
static void look_again(void) {
#if BREAKER_CAN_SPIN
    writes_settle_breaker();
#elif BREAKER_IS_SHARED
    _Py_atomic_store(&found.interpreter->ceval.eval_breaker, 1);
#else
    _Py_set_eval_breaker_bit(PyThreadState_Get(), _PY_SIGNALS_PENDING_BIT | _PY_CALLS_TO_DO_BIT);
#endif
}

void writes_resume_signals(void) {
    STORE(_PyRuntime.main_thread, PyThread_get_thread_ident());
    look_again();
}

/* A signal that came while we made a fork wait would be handled in another library's fork hook, and lost. If one awaits
 * its handler, this stops the interpreter from looking for it. PyErr_CheckSignals() still does.
 * Check: breaker_is_known. The next undoes it. */
bool writes_hide_signals(void) {
    if (!breaker_is_known() || !is_main_thread()) return false;
#if BREAKER_IS_SHARED
    if (!_Py_atomic_load(&_PyRuntime.ceval.signals_pending)) return false;
    _Py_atomic_store(&_PyRuntime.ceval.signals_pending, 0);
#else
    if (!LOAD(_PyRuntime.signals.is_tripped)) return false;
    _Py_unset_eval_breaker_bit(PyThreadState_Get(), _PY_SIGNALS_PENDING_BIT);
#endif
    return true;
}

void writes_show_signals(void) {
#if BREAKER_IS_SHARED
    _Py_atomic_store(&_PyRuntime.ceval.signals_pending, 1);
#endif
    look_again();
}

#define GC_POSTPONEMENT 50000

/* A collection set off by our allocations would run the program's finalizers on our thread or in our fork hook.
 * Lowering the allocation count puts it off. Unlike gc.disable(), that leaves the program's own settings and
 * gc.collect() alone, and it wears off by itself if our thread never comes back. Check: CHECK_GC. */
int writes_hold_gc(void) {
    struct gc_generation *young = found.young_objects;
    if (!young) return 0;
    int threshold = LOAD(young->threshold), count = LOAD(young->count);
    if (threshold <= 0 || count < -INT_MAX / 2) return 0;
    int hold = Py_MIN(Py_MAX(count, 0), INT_MAX / 4) + GC_POSTPONEMENT;
    ADD(young->count, -hold);
#if PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030D0000
    /* Here any thread serves the program's request for a collection. Its next allocation asks again. */
    if (breaker_is_known()) _Py_atomic_store_relaxed(&found.interpreter->ceval.gc_scheduled, 0);
#elif PY_VERSION_HEX >= 0x030D0000
    /* Here the thread that asked does, even inside a pending call, and an older generation may be due too. */
    if (breaker_is_known()) _Py_unset_eval_breaker_bit(PyThreadState_Get(), _PY_GC_SCHEDULED_BIT);
#endif
    return hold;
}

void writes_release_gc(int hold) {
    /* A count that is not negative was reset by a collection, and stands. */
    if (hold && LOAD(found.young_objects->count) < 0) ADD(found.young_objects->count, hold);
}

/* A fork near the recursion limit must not stop our hooks halfway. The public setter would change the limit of every
 * thread. Check: CHECK_RUNTIME. */
void writes_lend_depth(PyThreadState *thread, int frames) {
    if (!check_passed(CHECK_RUNTIME)) return;
#if PY_VERSION_HEX >= 0x030C0000
    thread->py_recursion_remaining += frames;
#else
    thread->recursion_remaining += frames;
#endif
}

/* ---- Pending calls. Check for them all: breaker_is_known. ---- */

#if BREAKER_CAN_SPIN

static bool has_calls_to_offer(void) {
    const struct _pending_calls *pending = &found.interpreter->ceval.pending;
    return !LOAD(pending_calls_in_progress) && LOAD(pending->first) != LOAD(pending->last);
}

static bool has_work(bool is_main, bool has_calls) {
    struct _ceval_state *ceval = &found.interpreter->ceval;
    if (_Py_atomic_load(&ceval->gil_drop_request) || LOAD(ceval->pending.async_exc)) return true;
    return is_main && LOAD(_PyRuntime.main_thread) && (has_calls || _Py_atomic_load(&_PyRuntime.ceval.signals_pending));
}

/* Has the breaker up just if the GIL's holder has work that it can do. The monitor, the holder and a signal handler may
 * all be writing it. So this looks again after its write, and whoever writes last leaves it right. */
static void settle(bool holder_is_main, bool offers_calls) {
    struct _ceval_state *ceval = &found.interpreter->ceval;
    bool has_calls, is_up;
    do {
        has_calls = offers_calls && has_calls_to_offer();
        _Py_atomic_store(&ceval->pending.calls_to_do, has_calls);
        is_up = has_work(holder_is_main, has_calls);
        _Py_atomic_store(&ceval->eval_breaker, is_up);
    } while (has_calls != (offers_calls && has_calls_to_offer()) || is_up != has_work(holder_is_main, has_calls));
}

#define OFFER_NS (20 * MS_NS)

/* A traced main thread that holds the GIL and leaves a call alone may be spinning inside another library's pending
 * call, which we cannot see. So the monitor takes back an offer that has stood for a while, until its next alert. */
static bool may_offer(PyThreadState *main_state, bool holds_gil) {
    static uint64_t offered_ns;
    bool is_traced = LOAD(main_state->c_tracefunc) || LOAD(main_state->c_profilefunc);
    bool is_standing = offered_ns && _Py_atomic_load(&found.interpreter->ceval.pending.calls_to_do);
    if (!is_standing) offered_ns = now_ns();
    else if (holds_gil && is_traced && now_ns() >= offered_ns + OFFER_NS) offered_ns = 0;
    return offered_ns;
}

#endif

/* Keeps 3.11 from spinning. Call it with the GIL, whenever our code has changed what the thread can do. */
void writes_settle_breaker(void) {
#if BREAKER_CAN_SPIN
    if (breaker_is_known()) settle(is_main_thread(), true);
#endif
}

/* After another thread's fork from C, Python's main thread is still the one that was left behind. */
static bool stands_in_for_main_thread(void) {
    return (_PyRuntime.main_thread ? _PyRuntime.main_thread : deferring_thread) != PyThread_get_thread_ident() &&
           PyThread_get_thread_native_id() == (unsigned long)getpid();
}

/* Py_AddPendingCall, which alone does not reach the first thread of a child that another thread forked. */
bool writes_queue_call(QueuedCall call, void *argument) {
    if (!breaker_is_known()) return false;
#if PY_VERSION_HEX >= 0x030C0000
    int status = stands_in_for_main_thread()
                     ? _PyEval_AddPendingCall(found.interpreter, call, argument, 0) /* for any thread */
                     : Py_AddPendingCall(call, argument);
#else
    int status = stands_in_for_main_thread() ? -1 : Py_AddPendingCall(call, argument);
#endif
#if !BREAKER_IS_SHARED
    _Py_set_eval_breaker_bit(PyThreadState_Get(), _PY_CALLS_TO_DO_BIT); /* Python has alerted the lost one */
#endif
    writes_settle_breaker();
    return status == 0;
}

#if BREAKER_IS_SHARED

/* With the GIL's mutex, so that the holder stays the same. Whichever thread takes the GIL next works the breaker out
 * afresh, so only a main thread that has it now needs it raised. */
static void alert_holder(PyThreadState *main_state, bool offers_calls) {
    bool holds_gil = main_state && gil_holding_state() == main_state;
#if BREAKER_CAN_SPIN
    if (holds_gil) settle(true, offers_calls);
    else _Py_atomic_store(&found.interpreter->ceval.pending.calls_to_do, has_calls_to_offer());
#else
    if (holds_gil) _Py_atomic_store(&found.interpreter->ceval.eval_breaker, 1);
#endif
}

/* Python works the breaker out for the calling thread, which can handle neither calls nor signals. So a busy main
 * thread would miss the call, and also a signal that is waiting. With `may_refuse`, it leaves such a signal alone. */
bool writes_queue_call_without_gil(QueuedCall call, void *argument, PyThreadState *main_state, bool may_refuse) {
    if (!breaker_is_known()) return false;
    pthread_mutex_lock(&found.gil->mutex);
    bool is_added = !(may_refuse && _Py_atomic_load(&_PyRuntime.ceval.signals_pending));
#if PY_VERSION_HEX < 0x030C0000
    /* The public one follows the state of the GIL's holder, which may be freed meanwhile. */
    is_added = is_added && _PyEval_AddPendingCall(found.interpreter, call, argument) == 0;
#else
    is_added = is_added && Py_AddPendingCall(call, argument) == 0;
#endif
    alert_holder(is_main_thread() ? PyGILState_GetThisThreadState() : main_state, true);
    pthread_mutex_unlock(&found.gil->mutex);
    return is_added;
}

#else

bool writes_queue_call_without_gil(QueuedCall call, void *argument, PyThreadState *main_state, bool may_refuse) {
    return breaker_is_known() && Py_AddPendingCall(call, argument) == 0;
}

#endif

/* Python can drop an alert: another thread's write to a shared breaker can undo it, and from 3.13 it is handed to any
 * thread that is running pending calls. Queueing a second call would repeat it, but could fill the program's queue. */
void writes_alert(PyThreadState *main_state) {
    if (!breaker_is_known()) return;
#if BREAKER_IS_SHARED
    pthread_mutex_lock(&found.gil->mutex);
#if BREAKER_CAN_SPIN
    alert_holder(main_state, may_offer(main_state, gil_holding_state() == main_state));
#else
    alert_holder(main_state, true);
#endif
    pthread_mutex_unlock(&found.gil->mutex);
#else
    _Py_set_eval_breaker_bit(main_state, _PY_CALLS_TO_DO_BIT);
#endif
}

/* On 3.11, an exception sent to a blocked thread keeps the breaker up for all, and every thread that we trace would
 * spin. Its own thread raises the flag again when it takes the GIL. */
void writes_put_off_async_exception(void) {
#if BREAKER_CAN_SPIN
    if (!breaker_is_known() || !found.interpreter->ceval.pending.async_exc || PyThreadState_Get()->async_exc) return;
    STORE(found.interpreter->ceval.pending.async_exc, 0);
    writes_settle_breaker();
#endif
}

/* ---- The list of threads, which nothing public can keep still. Check for them all: CHECK_RUNTIME. ---- */

#if PY_VERSION_HEX < 0x030D0000

#define LIST_PATIENCE_US 10000
static bool holds_list;

/* In early 3.11 releases, sys._current_frames() runs finalizers with the list locked, and they may lose the GIL to us.
 * Their thread then keeps the list still on our behalf, and waiting for it would never end. */
void writes_lock_thread_list(void) {
    bool may_need_gil = PY_VERSION_HEX < 0x030C0000 && found.interpreter->gc.collecting;
    holds_list = check_passed(CHECK_RUNTIME) &&
                 PyThread_acquire_lock_timed(_PyRuntime.interpreters.mutex, may_need_gil ? LIST_PATIENCE_US : -1, 0);
}

void writes_unlock_thread_list(void) {
    if (holds_list) PyThread_release_lock(_PyRuntime.interpreters.mutex);
}

#else

/* Python waits for this lock with the GIL held, so its owner must never need the GIL. PyMutex_Lock would let go
 * of the GIL, and can be handed the lock before it has it back. The way that Python waits is not exported. */
void writes_lock_thread_list(void) {
    uint8_t *bits = &_PyRuntime.interpreters.mutex._bits;
    while (check_passed(CHECK_RUNTIME)) {
        uint8_t unlocked = LOAD(*bits) & (uint8_t)~_Py_LOCKED;
        if (SWAP_IF(*bits, unlocked, unlocked | _Py_LOCKED)) return;
        struct timespec pause = to_timespec(20000);
        nanosleep(&pause, NULL);
    }
}

void writes_unlock_thread_list(void) {
    if (check_passed(CHECK_RUNTIME)) PyMutex_Unlock(&_PyRuntime.interpreters.mutex);
}

#endif

/* Keeps the threads' frames still too, for the start and end of exact calls. Take no other lock until the next. */
void writes_stop_threads(void) {
#ifdef Py_GIL_DISABLED
    _PyEval_StopTheWorld(found.interpreter);
#endif
    writes_lock_thread_list();
}

void writes_start_threads(void) {
    writes_unlock_thread_list();
#ifdef Py_GIL_DISABLED
    _PyEval_StartTheWorld(found.interpreter);
#endif
}

/* Inside fork(), after Python's hooks, for a thread that is attached. Calls `read` if it can keep the other
 * threads and their list still without waiting. From 3.13, Python has done that already. */
void writes_while_fork_holds_threads(void (*read)(void)) {
    if (!check_passed(CHECK_RUNTIME)) return;
#ifdef Py_GIL_DISABLED
    if (found.world && found.world->world_stopped && found.world->requester == PyThreadState_Get()) read();
#elif PY_VERSION_HEX >= 0x030D0000
    if (LOAD(_PyRuntime.interpreters.mutex._bits) & _Py_LOCKED) read();
#else
    if (!PyThread_acquire_lock(_PyRuntime.interpreters.mutex, NOWAIT_LOCK)) return;
    read();
    PyThread_release_lock(_PyRuntime.interpreters.mutex);
#endif
}

/* For a state that no thread is running. It would get what is meant for the thread whose ids it has. */
void writes_clear_ids(PyThreadState *state) {
    if (!check_passed(CHECK_RUNTIME)) return;
    state->thread_id = no_thread_id;
    state->native_thread_id = 0;
}

/* ---- In a child ---- */

/* Inside fork(). */
void writes_reset_in_child(ForkFacts fork) {
    if (!Py_IsInitialized() || fork.is_late) return;
    /* The threads that held collections off did not come along. Check: CHECK_GC. */
    if (found.young_objects && found.young_objects->count < 0) found.young_objects->count = 0;
#ifdef Py_GIL_DISABLED
    /* Each fork locks these to copy them, and a program with no hooks of its own has neither. */
    if (check_passed(CHECK_HOOK_LISTS)) {
        writes_free_lock(found.interpreter->before_forkers);
        writes_free_lock(found.interpreter->after_forkers_parent);
    }
#endif
#if PY_VERSION_HEX >= 0x030D0000
    /* Python does these only in its own hooks. */
    if (fork.hooks_ran || !check_passed(CHECK_RUNTIME)) return;
    _PyParkingLot_AfterFork(); /* the table of lock waiters leads into the stacks of lost threads */
    _PyRuntime.interpreters.mutex = (PyMutex){0}; /* a thread that makes its state takes this without the GIL */
#endif
}

/* Inside fork(). A waiter that did not come along would be waited for at the next release. Check: CHECK_GIL. */
void writes_forget_gil_waiters(void) {
    struct _gil_runtime_state *gil = found.gil;
    if (!gil || !breaker_is_known()) return;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_mutex_init(&gil->mutex, NULL);
    pthread_mutex_init(&gil->switch_mutex, NULL);
    pthread_cond_init(&gil->cond, &monotonic);
    pthread_cond_init(&gil->switch_cond, &monotonic);
#if BREAKER_IS_SHARED
    _Py_atomic_store_relaxed(&found.interpreter->ceval.gil_drop_request, 0);
    writes_settle_breaker();
#else
    if (gil->locked == 1 && gil->last_holder) _Py_unset_eval_breaker_bit(gil->last_holder, _PY_GIL_DROP_REQUEST_BIT);
#endif
}

/* Python runs no pending call inside another, and a child may never return from the one that was under way
 * at the fork. False if this version keeps that flag out of reach. Check: breaker_is_known. */
bool writes_forget_pending_call(void) {
    if (!breaker_is_known()) return false;
#if PY_VERSION_HEX >= 0x030D0000
    found.interpreter->ceval.pending.handling_thread = NULL;
#elif PY_VERSION_HEX >= 0x030C0000
    found.interpreter->ceval.pending.busy = 0;
#endif
    return PY_VERSION_HEX >= 0x030C0000;
}

/* Free-threaded Python can hand an object's lock to a waiting thread while a fork has that thread stopped. The thread
 * does not exist in the child, so the lock would stay held for ever. No check: the object's header is in the ABI. */
void writes_free_lock(PyObject *object) {
#ifdef Py_GIL_DISABLED
    if (object) object->ob_mutex = (PyMutex){0};
#endif
}

static void empty_thread(PyThreadState *state) {
    writes_clear_ids(state);
#ifdef Py_GIL_DISABLED
    state->state = _Py_THREAD_DETACHED; /* or a stop of the world would wait for it */
    *stack_references_of(state) = NULL; /* a collection follows these */
#endif
#if PY_VERSION_HEX >= 0x030F0000
    state->current_frame = state->base_frame;
#elif PY_VERSION_HEX >= 0x030D0000
    state->current_frame = NULL;
#else
    state->cframe = &state->root_cframe;
#endif
}

/* A fork from C leaves the other threads in Python's list. Their frames lead through C stacks that the child reuses or
 * unmaps, so whoever follows them crashes: we, or sys.monitoring on our behalf. Check: CHECK_FRAMES. */
void writes_empty_lost_threads(void) {
    if (!LOAD(newest_lost_state) || !check_passed(CHECK_FRAMES)) return;
    PyThreadState *own = PyThreadState_Get();
    writes_lock_thread_list(); /* only that: to stop the world would be to wait for them */
    for (PyThreadState *state = PyInterpreterState_ThreadHead(found.interpreter); state; state = state->next) {
        if (state != own && state_is_lost(state)) empty_thread(state);
    }
    STORE(newest_lost_state, 0);
    writes_unlock_thread_list();
}

/* ---- Hooks ---- */

/* The public setter raises an audit event, replaces the program's hook object, and on 3.11 reaches only the calling
 * thread. Check: CHECK_RUNTIME, which each caller's feature needs. */
void writes_set_profile_hook(PyThreadState *thread, Py_tracefunc hook) { thread->c_profilefunc = hook; }

/* In the function object itself, so that references taken earlier are covered and it stays the same built-in.
 * Check: the caller's, that it is a built-in function with the same flags as `definition`. */
void writes_redirect_builtin(PyObject *function, PyMethodDef *definition) {
    STORE(((PyCFunctionObject *)function)->m_ml, definition);
}

/* In a module's table of definitions, which all its copies share. Check: the caller's, that `code` fits its flags. */
void writes_replace_builtin(PyMethodDef *definition, PyCFunction code) { STORE(definition->ml_meth, code); }
