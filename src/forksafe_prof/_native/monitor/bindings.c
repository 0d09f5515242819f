/* What Python sees of the monitor. core.pyi describes it. */
#include "monitor/monitor.h"

static uint64_t lock_wait_ns = 2000 * MS_NS;

static bool lock_within(uint64_t wait_ns) {
    for (uint64_t deadline_ns = now_ns() + wait_ns; !monitor_lock(0);) {
        if (now_ns() >= deadline_ns) return false;
        Py_BEGIN_ALLOW_THREADS
        /* Do not keep it while waiting for the GIL, or C code that holds the GIL would hold up the monitor. */
        if (monitor_lock(deadline_ns)) monitor_unlock();
        Py_END_ALLOW_THREADS
    }
    return true;
}

static bool lock(void) {
    if (lock_within(lock_wait_ns)) return true;
    PyErr_SetString(PyExc_TimeoutError, "the monitor thread is stuck");
    return false;
}

static PyObject *unlock(void) {
    monitor_unlock();
    Py_RETURN_NONE;
}

/* The old paths are not freed: a fork from C may have caught another thread in the middle of this. */
static void keep_path(char **kept, const char *path) {
    if (!*kept || strcmp(*kept, path) != 0) *kept = *path ? strdup(path) : NULL;
}

static PyObject *prepare_monitor(PyObject *module, PyObject *args) {
    const char *home, *config_path;
    unsigned short version;
    unsigned long long wait_ns;
    if (!PyArg_ParseTuple(args, "yyHK", &home, &config_path, &version, &wait_ns) || !lock()) return NULL;
    lock_wait_ns = wait_ns;
    worker_forget(true);
    keep_path(&worker.home, home);
    keep_path(&worker.config_path, config_path);
    worker.message_version = version;
    bool has_memory = worker.home;
    watch_config_has_changed();
    monitor_unlock();
    return has_memory ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *describe_worker(PyObject *module, PyObject *args) {
    const char *identity, *problems;
    Py_ssize_t identity_size, problems_size;
    if (!PyArg_ParseTuple(args, "y#y#", &identity, &identity_size, &problems, &problems_size) || !lock()) return NULL;
    worker_describe((Bytes){identity, (size_t)identity_size}, (Bytes){problems, (size_t)problems_size});
    if (worker.identity_is_new && zmtp_descriptor() >= 0) thread_wake(&threads[MONITOR_THREAD]);
    captures_continue_in_child();
    return unlock();
}

static PyObject *look_for_captures(PyObject *module, PyObject *is_forced) {
    if (!lock()) return NULL;
    captures_look(is_forced == Py_True);
    if (current_capture && !current_capture->is_sampled) thread_wake(&threads[MONITOR_THREAD]);
    return unlock();
}

static PyObject *follow_capture(PyObject *module, PyObject *unused) {
    if (!lock()) return NULL;
    char id[NAME_MAX + 1];
    Control *control = NULL;
    if (current_capture) {
        current_capture->is_followed = true;
        strcpy(id, current_capture->id);
        control = control_keep(current_capture->control);
    }
    monitor_unlock();
    return control ? Py_BuildValue("NN", PyUnicode_DecodeFSDefault(id), control_wrap(control)) : Py_NewRef(Py_None);
}

static PyObject *leave_capture(PyObject *module, PyObject *args) {
    const char *id, *failure;
    if (!PyArg_ParseTuple(args, "yy", &id, &failure) || !lock()) return NULL;
    Capture *capture = current_capture;
    if (capture && strcmp(capture->id, id) == 0) {
        if (*failure) capture->outcome = "failed";
        snprintf(capture->reason, sizeof capture->reason, "%s", failure);
        capture->is_followed = false; /* so the caller is not asked to do what it is doing */
        captures_leave();
    }
    return unlock();
}

static PyObject *start_monitor(PyObject *module, PyObject *argument) {
    uint64_t first_tick_ns = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred() || !lock()) return NULL;
    monitor_set_tick(first_tick_ns);
    monitor_unlock();
    if (door_is_closed()) return PyErr_Format(PyExc_OSError, "the interpreter's exit handlers have run");
    int code = monitor_start();
    if (door_is_closed()) thread_dismiss(&threads[MONITOR_THREAD]); /* the exit came between, and may have missed it */
    return none_or_os_error(code);
}

/* If the monitor is stuck, it is still dismissed, and so are the others. */
static PyObject *stop_monitor(PyObject *module, PyObject *argument) {
    uint64_t deadline_ns = PyLong_AsUnsignedLongLong(argument), now = now_ns();
    if (PyErr_Occurred()) return NULL;
    if (fork_is_unnoticed()) Py_RETURN_NONE; /* at its exit; what we have is the parent's, and not all mapped here */
    thread_dismiss(&threads[MONITOR_THREAD]);
    bool is_locked = lock_within(deadline_ns > now ? deadline_ns - now : 0);
    if (is_locked) monitor_forget();
    sampling_end_capture();
    sampling_end_flight();
    return is_locked ? unlock() : Py_NewRef(Py_None);
}

static PyObject *monitor_is_connected(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(LOAD(client_is_registered));
}

static PyObject *monitor_problems(PyObject *module, PyObject *unused) {
    Payload fields;
    fields_begin(&fields);
    /* With no wait at all while it has none, so that status() answers even when the monitor is stuck. */
    bool has_any = false;
    for (int problem = 0; problem < PROBLEM_COUNT; problem++) has_any |= LOAD(worker.problems[problem]) != NULL;
    if (has_any && lock_within(lock_wait_ns)) {
        for (int problem = 0; problem < PROBLEM_COUNT; problem++) {
            if (worker.problems[problem]) fields_add_text(&fields, problem_names[problem], worker.problems[problem]);
        }
        monitor_unlock();
    }
    PyObject *result =
        fields.failed ? PyErr_NoMemory() : PyBytes_FromStringAndSize(fields.data, (Py_ssize_t)fields.size);
    payload_free(&fields);
    return result;
}

static PyObject *is_selected(PyObject *module, PyObject *args) {
    const char *selection, *report;
    Py_ssize_t selection_size, report_size;
    if (!PyArg_ParseTuple(args, "y#y#", &selection, &selection_size, &report, &report_size)) return NULL;
    return PyBool_FromLong(
        selection_includes((Bytes){selection, (size_t)selection_size}, (Bytes){report, (size_t)report_size}));
}

static PyObject *is_alive(PyObject *module, PyObject *args) {
    int pid;
    long long seen_ns;
    if (!PyArg_ParseTuple(args, "iL", &pid, &seen_ns)) return NULL;
    return PyBool_FromLong(process_is_alive(pid, (uint64_t)Py_MAX(seen_ns, 0)));
}

static PyMethodDef functions[] = {
    {"prepare_monitor", prepare_monitor, METH_VARARGS, NULL},
    {"describe_worker", describe_worker, METH_VARARGS, NULL},
    {"look_for_captures", look_for_captures, METH_O, NULL},
    {"follow_capture", follow_capture, METH_NOARGS, NULL},
    {"leave_capture", leave_capture, METH_VARARGS, NULL},
    {"start_monitor", start_monitor, METH_O, NULL},
    {"stop_monitor", stop_monitor, METH_O, NULL},
    {"monitor_is_connected", monitor_is_connected, METH_NOARGS, NULL},
    {"monitor_problems", monitor_problems, METH_NOARGS, NULL},
    {"is_selected", is_selected, METH_VARARGS, NULL},
    {"is_alive", is_alive, METH_VARARGS, NULL},
    {NULL},
};

int monitor_bindings_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
