/* On 3.11: hears of calls through each thread's profile hook. A thread has one, so the program's always wins.
 * Ours has no object, and sys.getprofile() goes on returning None. */
#include "calls/calls.h"

#if HOOKS_ARE_PER_THREAD

static const HookCallbacks *tracer;
static uint64_t newest_thread;

static int profile_hook(PyObject *object, PyFrameObject *frame, int what, PyObject *argument) {
    PyMethodDef *definition;
    if (what == PyTrace_CALL) {
        on_function_entry(frame);
    } else if (what == PyTrace_RETURN) {
        on_function_exit(frame);
    } else if (what == PyTrace_C_CALL) {
        if ((definition = definition_of(argument))) on_builtin_entry(definition, argument);
    } else {
        if ((definition = definition_of(argument))) on_builtin_exit(definition, argument);
        /* A thread that this call started is still waiting for the GIL, so it is hooked before its first line. */
        uint64_t newest = states_newest();
        if (!LIKELY(newest == newest_thread)) {
            newest_thread = newest;
            tracer->on_new_thread();
        }
    }
    return 0;
}

int hook_interpreter(const HookCallbacks *callbacks) {
    tracer = callbacks;
    return 1;
}

void hook_forget_interpreter(void) { newest_thread = 0; }

static void set_hook(PyThreadState *thread, Py_tracefunc hook) {
    profile_hook_set(thread, hook);
    PyThreadState_EnterTracing(thread); /* this pair makes the thread look at its hooks again */
    PyThreadState_LeaveTracing(thread);
}

Hooking hook_thread(PyThreadState *thread) {
    if (profile_hook_of(thread)) return profile_hook_of(thread) == profile_hook ? ALREADY_OURS : TAKEN;
    set_hook(thread, profile_hook);
    return NEWLY_OURS;
}

bool hook_is_lost(void) {
    bool is_lost = false;
    writes_stop_threads();
    PyThreadState *head = PyInterpreterState_ThreadHead(PyInterpreterState_Main());
    for (PyThreadState *thread = head; thread; thread = thread->next) {
        if (profile_hook_of(thread) == profile_hook) continue;
        for (CallLane *lane = tracing.lanes; lane; lane = lane->next)
            is_lost |= lane->depth && lane->thread == state_thread_id(thread);
    }
    writes_start_threads();
    return is_lost;
}

void unhook_all(void) {
    writes_stop_threads();
    PyThreadState *head = PyInterpreterState_ThreadHead(PyInterpreterState_Main());
    for (PyThreadState *thread = head; thread; thread = thread->next) {
        if (profile_hook_of(thread) == profile_hook) set_hook(thread, NULL);
    }
    writes_start_threads();
}

#endif
