/* Our pending calls: work that the main thread does at the interpreter's next pause.
 *
 * Under a tracer or profiler, 3.11 enters no function until its eval breaker is clear. So there a call that puts
 * itself off, or one that is queued while another runs, would hang the program. */
#include "cpython/cpython.h"

/* The interpreter has had its look at signals, and the program's next call may block. */
static int run_signal_handlers(void) {
    STORE(main_thread_in_handlers_ns, now_ns());
    int status = PyErr_CheckSignals();
    STORE(main_thread_in_handlers_ns, 0);
    return status;
}

static int run(void *call) {
    ADD(pending_calls_in_progress, 1);
    writes_settle_breaker();
    int status = ((PendingCall)call)() ? run_signal_handlers() : 0;
    ADD(pending_calls_in_progress, -1);
    writes_settle_breaker();
    return status;
}

bool pending_add(PendingCall call) { return writes_queue_call(run, (void *)call); }

bool pending_add_without_gil(PendingCall call) {
    return writes_queue_call_without_gil(run, (void *)call, LOAD(main_thread_state), false);
}

bool pending_add_for_main_thread(PendingCall call) {
    return writes_queue_call_without_gil(run, (void *)call, LOAD(main_thread_state), true);
}

void pending_remind_main_thread(void) { writes_alert(LOAD(main_thread_state)); }

/* The fork may have come in the middle of one of ours. */
bool pending_calls_can_run_in_child(void) {
    if (!writes_forget_pending_call()) return !pending_calls_in_progress;
    STORE(main_thread_in_handlers_ns, 0);
    return true;
}

#if PY_VERSION_HEX < 0x030C0000

static Py_tracefunc covered_hook;
static PendingCall waiting[2];

static int add_at_event(PyObject *object, PyFrameObject *frame, int what, PyObject *argument) {
    Py_tracefunc hook = covered_hook;
    writes_set_profile_hook(PyThreadState_Get(), hook);
    for (size_t i = 0; i < Py_ARRAY_LENGTH(waiting); i++) {
        if (waiting[i]) pending_add(waiting[i]);
        waiting[i] = NULL;
    }
    return hook ? hook(object, frame, what, argument) : 0;
}

Py_tracefunc profile_hook_of(PyThreadState *thread) {
    return thread->c_profilefunc == add_at_event ? covered_hook : thread->c_profilefunc;
}

void profile_hook_set(PyThreadState *thread, Py_tracefunc hook) {
    if (thread->c_profilefunc == add_at_event) covered_hook = hook;
    else writes_set_profile_hook(thread, hook);
}

/* Waits for the thread's next call or return, by standing in front of its profile hook for that one event. */
bool pending_put_off(PendingCall call) {
    PyThreadState *thread = PyThreadState_Get();
    if (!thread->cframe->use_tracing) return pending_add(call);
    if (waiting[1] && waiting[0] != call && waiting[1] != call) return false;
    if (waiting[1] != call) waiting[waiting[0] && waiting[0] != call] = call;
    covered_hook = profile_hook_of(thread);
    writes_set_profile_hook(thread, add_at_event);
    return true;
}

#else

bool pending_put_off(PendingCall call) { return pending_add(call); }

#endif
