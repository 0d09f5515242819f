/* instant(), counter() and step(), and which asyncio task is running. */
#include "recorder.h"

static uint64_t steps_done;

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

/* 0 outside a task. Every task switch changes the thread's context version, so the answer keeps until then. */
uint64_t current_task(void) {
    static __thread uint64_t state_id, context_version, task;
    PyThreadState *thread = PyThreadState_Get();
    if (!thread->context) return 0;
    if (thread->id != state_id || thread->context_ver != context_version) {
        task = look_up_task();
        state_id = thread->id;
        context_version = thread->context_ver;
    }
    return task;
}

static bool wants_marks(void) {
    if (hooks_were_skipped) hooks_catch_up();
    if (!is_recording()) return false;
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
    bool deferred = internals_defer_signals();
    double number = PyFloat_AsDouble(value);
    if (deferred) internals_resume_signals();
    if (!PyErr_Occurred()) return PyFloat_FromDouble(number);
    if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) return NULL;
    PyErr_Clear();
    return Py_NewRef(value);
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

static void append_step(Recorder *recorder, uint32_t flags) {
    Payload payload;
    payload_init(&payload);
    payload_put_u64(&payload, steps_done);
    payload_put_u32(&payload, flags);
    recorder_append(recorder, RECORD_STEP, thread_id(), &payload);
}

static PyObject *step(PyObject *module, PyObject *unused) {
    bool wanted = wants_marks();
    LOCK_STATE();
    steps_done++;
    if (wanted) append_step(*active_recorder, 0);
    UNLOCK_STATE();
    Py_RETURN_NONE;
}

void marks_replay(Recorder *recorder) {
    if (steps_done) append_step(recorder, BEGAN_EARLIER);
}

void marks_reset_in_child(void) { steps_done = 0; }

static PyMethodDef functions[] = {
    {"instant", METHOD(instant), METH_VARARGS | METH_KEYWORDS, "instant(name)\n--\n\nMark this moment."},
    {"counter", METHOD(counter), METH_VARARGS | METH_KEYWORDS, "counter(name, value)\n--\n\nPlot a value over time."},
    {"step", step, METH_NOARGS, "step()\n--\n\nEnd one step of this process's main loop, and begin the next."},
    {NULL},
};

int marks_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
