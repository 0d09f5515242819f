/* instant(), counter(), step() and links, and which asyncio task is running. */
#include "record/record.h"

static uint64_t steps_done, step_began_ns;
static bool steps_are_explicit;
static PyObject *step_observer;

static uint64_t look_up_task(void) {
    PyObject *get_loop = loaded_attribute("_asyncio", "_get_running_loop");
    if (!get_loop) return 0;
    PyObject *loop = PyObject_CallNoArgs(get_loop), *source = NULL, *task = NULL;
    if (loop && loop != Py_None) {
#if PY_VERSION_HEX >= 0x030C0000
        if ((source = loaded_attribute("_asyncio", "current_task"))) task = PyObject_CallOneArg(source, loop);
#else
        if ((source = loaded_attribute("asyncio.tasks", "_current_tasks"))) task = PyObject_GetItem(source, loop);
#endif
    }
    PyErr_Clear();
    uint64_t key = task == Py_None ? 0 : (uint64_t)(uintptr_t)task;
    Py_XDECREF(task);
    Py_XDECREF(source);
    Py_XDECREF(loop);
    Py_DECREF(get_loop);
    return key;
}

/* Every task switch changes the thread's context version, so the answer keeps until then. */
static __attribute__((noinline)) uint64_t task_in_context(PyThreadState *thread) {
    static __thread uint64_t state_id, context_version, task;
    if (thread->id != state_id || thread->context_ver != context_version) {
        task = look_up_task();
        state_id = thread->id;
        context_version = thread->context_ver;
    }
    return task;
}

/* 0 outside a task. */
uint64_t current_task(void) {
    PyThreadState *thread = PyThreadState_Get();
    return thread->context ? task_in_context(thread) : 0;
}

static bool wants_marks(void) {
    if (fork_skipped_hooks) fork_catch_up();
    if (!is_recording()) note_missed_mark();
    if (!is_recording() && !has_ring()) return false;
    recorder_name_own_thread();
    return true;
}

static PyObject *finish(uint8_t type, Payload *payload, int status) {
    if (status == 0) recorder_emit(type, payload);
    payload_free(payload);
    return status == 0 ? Py_NewRef(Py_None) : NULL;
}

static PyObject *instant(PyObject *module, PyObject *args, PyObject *keywords) {
    static char *names[] = {"name", NULL};
    PyObject *name;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O:instant", names, &name)) return NULL;
    if (!wants_marks()) Py_RETURN_NONE;
    Payload payload;
    payload_init(&payload);
    payload_put_u64(&payload, current_task());
    return finish(RECORD_INSTANT, &payload, payload_put_name(&payload, name, true));
}

/* NumPy scalars and one-element tensors plot as numbers. Anything else is kept as it is. */
static PyObject *as_number(PyObject *value) {
    if (PyLong_CheckExact(value) || PyFloat_Check(value) || PyUnicode_Check(value)) return Py_NewRef(value);
    double number = PyFloat_AsDouble(value);
    if (!PyErr_Occurred()) return PyFloat_FromDouble(number);
    return payload_discard_failure() < 0 ? NULL : Py_NewRef(value);
}

static PyObject *counter(PyObject *module, PyObject *args, PyObject *keywords) {
    static char *names[] = {"name", "value", NULL};
    PyObject *name, *value;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OO:counter", names, &name, &value)) return NULL;
    if (!wants_marks()) Py_RETURN_NONE;
    if (!(value = as_number(value))) return NULL;
    Payload payload;
    payload_init(&payload);
    int status = payload_put_name(&payload, name, true) < 0 ? -1 : payload_put_value(&payload, value, true);
    Py_DECREF(value);
    return finish(RECORD_COUNTER, &payload, status);
}

static bool append_step(Recorder *recorder, uint64_t number, uint32_t flags) {
    Payload payload;
    payload_init(&payload);
    payload_put_u64(&payload, number);
    payload_put_u32(&payload, flags);
    return recorder_append(recorder, RECORD_STEP, thread_id(), &payload);
}

/* The first boundary that is dropped must still end the step before it. */
static void record_boundary(Recorder *recorder, uint64_t number) {
    if (!recorder) return;
    if (append_step(recorder, number, 0)) recorder->is_dropping_steps = false;
    else if (!recorder->is_dropping_steps) recorder->is_dropping_steps = append_step(recorder, number, STEP_LEFT_OUT);
}

static void tell_observer(PyObject *has_passed) {
    LOCK_STATE();
    PyObject *observer = Py_XNewRef(step_observer);
    UNLOCK_STATE();
    if (observer) call_quietly(observer, has_passed);
    Py_XDECREF(observer);
}

static PyObject *pass_boundary(void) {
    bool wanted = wants_marks();
    tell_observer(Py_False);
    LOCK_STATE();
    /* The count follows, so that a ring which turns here replays the step that is ending. */
    if (wanted) record_boundary(*active_recorder, steps_done + 1);
    if (wanted) append_step(*active_ring, steps_done + 1, 0);
    STORE(step_began_ns, now_ns());
    steps_done++;
    UNLOCK_STATE();
    tell_observer(Py_True);
    Py_RETURN_NONE;
}

static PyObject *step(PyObject *module, PyObject *unused) {
    if (fork_skipped_hooks) fork_catch_up();
    /* The first call takes over from the optimizer, which has counted this iteration already. */
    bool is_counted = !steps_are_explicit && steps_done;
    steps_are_explicit = true;
    return is_counted ? Py_NewRef(Py_None) : pass_boundary();
}

static PyObject *infer_step(PyObject *module, PyObject *unused) {
    return steps_are_explicit ? Py_NewRef(Py_None) : pass_boundary();
}

uint64_t marks_steps_done(void) { return LOAD(steps_done); }

uint64_t marks_step_began_ns(void) { return LOAD(step_began_ns); }

static PyObject *py_steps_done(PyObject *module, PyObject *unused) { return PyLong_FromUnsignedLongLong(steps_done); }

static PyObject *observe_steps(PyObject *module, PyObject *observer) {
    LOCK_STATE();
    PyObject *previous = step_observer;
    step_observer = observer == Py_None ? NULL : Py_NewRef(observer);
    UNLOCK_STATE();
    Py_XDECREF(previous);
    Py_RETURN_NONE;
}

static PyObject *link_span(PyObject *module, PyObject *args) {
    unsigned int side;
    PyObject *key;
    if (!PyArg_ParseTuple(args, "IU", &side, &key)) return NULL;
    if (!wants_marks()) Py_RETURN_NONE;
    Payload payload;
    payload_init(&payload);
    payload_put_u64(&payload, current_task());
    payload_put_u32(&payload, side);
    payload_put_text(&payload, key);
    return finish(RECORD_LINK, &payload, 0);
}

static PyObject *set_interruption_finder(PyObject *module, PyObject *finder) {
    payload_set_interruption_finder(finder);
    Py_RETURN_NONE;
}

static PyObject *py_is_recording(PyObject *module, PyObject *unused) { return PyBool_FromLong(is_recording()); }

static PyObject *py_marks_were_missed(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(LOAD(marks_were_missed));
}

void marks_replay(Recorder *recorder) {
    if (steps_done && !recorder->has_had_gap) append_step(recorder, steps_done, BEGAN_EARLIER);
}

void marks_reset_in_child(ForkFacts fork) {
    steps_done = step_began_ns = 0;
    steps_are_explicit = false;
}

void marks_forget_interpreter(void) {
    marks_reset_in_child((ForkFacts){0});
    step_observer = NULL;
}

static PyMethodDef functions[] = {
    {"instant", METHOD(instant), METH_VARARGS | METH_KEYWORDS, "instant(name)\n--\n\nMark this moment."},
    {"counter", METHOD(counter), METH_VARARGS | METH_KEYWORDS, "counter(name, value)\n--\n\nPlot a value over time."},
    {"step", step, METH_NOARGS, "step()\n--\n\nEnd one step of this process's main loop, and begin the next."},
    {"infer_step", infer_step, METH_NOARGS, NULL},
    {"steps_done", py_steps_done, METH_NOARGS, NULL},
    {"observe_steps", observe_steps, METH_O, NULL},
    {"link", link_span, METH_VARARGS, NULL},
    {"set_interruption_finder", set_interruption_finder, METH_O, NULL},
    {"marks_were_missed", py_marks_were_missed, METH_NOARGS, NULL},
    {"is_recording", py_is_recording, METH_NOARGS, NULL},
    {NULL},
};

int marks_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
