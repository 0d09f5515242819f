/* Starts and stops the call tracer. One runs at a time, and the runtime's lock keeps these calls apart. */
#include "calls/calls.h"

typedef struct {
    unsigned long key;
    uint32_t thread;
} HookedThread;

static void report_displacement(void) {
    LOCK_STATE();
    PyObject *callback = Py_XNewRef(tracing.on_displaced);
    UNLOCK_STATE();
    if (callback) call_quietly(callback, NULL);
    Py_XDECREF(callback);
}

/* With every other thread at rest. Returns whether any thread is, or was, out of our hands. */
static bool hook_each_thread(Payload *hooked, bool is_start) {
    bool displaced = false;
    for (CallLane *lane = tracing.lanes; lane; lane = lane->next) lane->is_hooked = false;
    PyThreadState *head = PyInterpreterState_ThreadHead(PyInterpreterState_Main());
    for (PyThreadState *thread = head; thread; thread = thread->next) {
        if (!state_is_ready(thread) || door_owns_state(thread)) continue;
        Hooking hooking = hook_thread(thread);
        displaced |= hooking == TAKEN;
        void *frame = frame_top(thread);
        CallLane *lane = frame && hooking != TAKEN ? tracing_lane_for(state_thread_id(thread)) : NULL;
        if (!lane) continue;
        lane->is_hooked = true;
        if (hooking == ALREADY_OURS && !is_start) continue;
        displaced |= lane->depth > 0;
        lane_cut_off(lane);
        lane_follow(lane, frame, false);
        payload_put(hooked, &(HookedThread){thread->thread_id, lane->thread}, sizeof(HookedThread));
    }
    for (CallLane *lane = tracing.lanes; lane; lane = lane->next) {
        if (lane->is_hooked) continue;
        displaced |= lane->depth > 0;
        lane_cut_off(lane);
        STORE(lane->thread, 0);
    }
    tracing.epoch++;
    return displaced;
}

/* Hooks each thread that has no hook yet, and opens the calls that it is in. */
static void hook_threads(Tracing *starting) {
    writes_put_off_async_exception();
    Payload hooked;
    payload_init(&hooked);
    LOCK_STATE();
    writes_stop_threads();
    if (starting) {
        starting->epoch = tracing.epoch;
        tracing = *starting;
    }
    bool displaced = tracing_is_on() && now_ns() < LOAD(*tracing.end_ns) && hook_each_thread(&hooked, starting);
    writes_start_threads();
    UNLOCK_STATE();
    for (HookedThread *one = (HookedThread *)hooked.data; (char *)one < hooked.data + hooked.size; one++)
        recorder_name_thread(NULL, one->key, one->thread);
    payload_free(&hooked);
    if (displaced) report_displacement();
}

/* With `cut_off`, open calls end now. Otherwise they stay in their tables, and end with the recording. */
static void stop(bool cut_off) {
    unhook_all();
    LOCK_STATE();
    Tracing stopped = tracing;
    bool is_ours = stopped.recorder && !recorder_is_inherited(stopped.recorder);
    if (is_ours) writes_stop_threads();
    tracing = (Tracing){.epoch = stopped.epoch + 1};
    if (is_ours) writes_start_threads();
    UNLOCK_STATE();
    /* A child has no such mappings, and would copy many pages merely to let go of its parent's names. */
    for (CallLane *lane = is_ours ? stopped.lanes : NULL, *next; lane; lane = next) {
        next = lane->next;
        if (cut_off && clock_read(&lane->clock) < LOAD(*stopped.end_ns)) lane_cut_off(lane);
        lane_free(lane);
    }
    Py_XDECREF(stopped.recorder);
    Py_XDECREF(stopped.own_folder);
    Py_XDECREF(stopped.on_displaced);
}

static void give_way(void) {
    report_displacement();
    stop(true);
}

static void hook_new_threads(void) { hook_threads(NULL); }

static const HookCallbacks hook_callbacks = {.on_claim = give_way, .on_new_thread = hook_new_threads};

static PyObject *start_calls(PyObject *module, PyObject *args) {
    PyObject *recorder, *own_folder, *on_displaced;
    unsigned long long min_call_ns;
    int uses_counter;
    if (!PyArg_ParseTuple(args, "OKpUO", &recorder, &min_call_ns, &uses_counter, &own_folder, &on_displaced))
        return NULL;
    const char *fault = feature_fault(FEATURE_CALLS);
    if (!fault && !setprofile_find()) fault = "the program has replaced sys.setprofile; use --python sample";
    if (fault) return PyErr_Format(PyExc_NotImplementedError, "%s", fault);
    stop(false);
    if ((Recorder *)recorder != LOAD(*active_recorder)) Py_RETURN_TRUE; /* the recording has ended already */
    int hooked = hook_interpreter(&hook_callbacks);
    if (hooked <= 0) return hooked ? NULL : Py_NewRef(Py_False);
    hook_threads(&(Tracing){
        .recorder = (Recorder *)Py_NewRef(recorder),
        .end_ns = &((Recorder *)recorder)->writer.control->header->end_ns,
        .min_call_ns = min_call_ns,
        .uses_counter = uses_counter && read_counter(),
        .own_folder = Py_NewRef(own_folder),
        .on_displaced = Py_NewRef(on_displaced),
    });
    Py_RETURN_TRUE;
}

static PyObject *check_call_hooks(PyObject *module, PyObject *unused) {
    if (HOOKS_ARE_PER_THREAD) hook_new_threads();
    else if (hook_is_lost()) give_way();
    Py_RETURN_NONE;
}

static PyObject *call_hook_is_lost(PyObject *module, PyObject *unused) { return PyBool_FromLong(hook_is_lost()); }

static PyObject *stop_calls(PyObject *module, PyObject *unused) {
    stop(false);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"start_calls", start_calls, METH_VARARGS, NULL},
    {"check_call_hooks", check_call_hooks, METH_NOARGS, NULL},
    {"call_hook_is_lost", call_hook_is_lost, METH_NOARGS, NULL},
    {"stop_calls", stop_calls, METH_NOARGS, NULL},
    {NULL},
};

void call_tracer_forget_interpreter(void) {
    tracing = (Tracing){.epoch = tracing.epoch + 1};
    setprofile = NULL;
    hook_forget_interpreter();
}

int call_tracer_setup(PyObject *module) {
    setprofile_find(); /* before the program can replace it */
    return PyModule_AddFunctions(module, functions);
}
