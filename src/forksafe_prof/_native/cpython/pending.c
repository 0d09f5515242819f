/* Our pending calls: work that the main thread does at the interpreter's next pause.
 *
 * Under a tracer or profiler, 3.11 enters no function until its eval breaker is clear. So there a call that puts
 * itself off, or one that is queued while another runs, would hang the program. */
#include "cpython/cpython.h"

static int run(void *call) {
    pending_calls_in_progress++;
    internals_settle_breaker();
    /* The interpreter has had its look at signals, and the program's next call may block. */
    int status = ((PendingCall)call)() ? PyErr_CheckSignals() : 0;
    pending_calls_in_progress--;
    internals_settle_breaker();
    return status;
}

bool pending_add(PendingCall call) {
    bool added = internals_add_pending_call(run, (void *)call) == 0;
    internals_settle_breaker();
    return added;
}

/* The main thread may be in a pending call, or may begin or end one meanwhile. */
bool pending_add_without_gil(PendingCall call) {
    bool added = Py_AddPendingCall(run, (void *)call) == 0;
    for (int seen = 0; seen != LOAD(pending_calls_in_progress); internals_settle_breaker())
        seen = LOAD(pending_calls_in_progress);
    return added;
}

bool pending_add_for_main_thread(PendingCall call) {
    bool added = internals_add_pending_call_from_outside(run, (void *)call) == 0;
    /* The main thread settles the breaker each time that it becomes receptive, so only the other change needs us. */
    if (internals_main_thread_is_receptive()) internals_alert(LOAD(main_thread_state));
    while (!internals_main_thread_is_receptive() && internals_settle_breaker() && internals_main_thread_is_receptive())
        internals_alert(LOAD(main_thread_state));
    return added;
}

#if PY_VERSION_HEX < 0x030C0000

static Py_tracefunc covered_hook;
static PendingCall waiting[2];

static int add_at_event(PyObject *object, PyFrameObject *frame, int what, PyObject *argument) {
    Py_tracefunc hook = PyThreadState_Get()->c_profilefunc = covered_hook;
    for (size_t i = 0; i < Py_ARRAY_LENGTH(waiting); i++) {
        if (waiting[i]) pending_add(waiting[i]);
        waiting[i] = NULL;
    }
    return hook ? hook(object, frame, what, argument) : 0;
}

Py_tracefunc *profile_hook_of(PyThreadState *thread) {
    return thread->c_profilefunc == add_at_event ? &covered_hook : &thread->c_profilefunc;
}

/* Waits for the thread's next call or return, by standing in front of its profile hook for that one event. */
bool pending_put_off(PendingCall call) {
    PyThreadState *thread = PyThreadState_Get();
    if (!thread->cframe->use_tracing) return pending_add(call);
    if (waiting[1] && waiting[0] != call && waiting[1] != call) return false;
    if (waiting[1] != call) waiting[waiting[0] && waiting[0] != call] = call;
    covered_hook = *profile_hook_of(thread);
    thread->c_profilefunc = add_at_event;
    return true;
}

#else

bool pending_put_off(PendingCall call) { return pending_add(call); }

#endif
