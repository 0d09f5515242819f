/* What Python sees of our threads. core.pyi describes it. */
#include "runtime/runtime.h"

#define RETRY_NS (MS_NS / 2)
#define RESTART_CHECK_NS (5 * MS_NS)

static Thread *const importer = &threads[IMPORT_THREAD];
static PyObject *import_function;

static PyObject *wait_without_gil(bool (*wait)(uint64_t), PyObject *argument) {
    uint64_t deadline_ns = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    bool result;
    Py_BEGIN_ALLOW_THREADS
    result = wait(deadline_ns);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(result);
}

PyObject *none_or_os_error(int code) {
    errno = code;
    return code ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *halt_threads(PyObject *module, PyObject *deadline) { return wait_without_gil(threads_halt, deadline); }

static PyObject *reopen_threads(PyObject *module, PyObject *unused) {
    threads_reopen();
    Py_RETURN_NONE;
}

static PyObject *resume_threads(PyObject *module, PyObject *unused) { return none_or_os_error(threads_resume()); }

static bool is_restarted(void) { return LOAD(threads[MONITOR_THREAD].is_wanted); }

/* Another thread of the program may call start() meanwhile, and then the place is not going to empty. */
static bool join_unless_restarted(Thread *thread, uint64_t deadline_ns) {
    do {
        uint64_t check_ns = now_ns() + RESTART_CHECK_NS;
        if (thread_join(thread, Py_MIN(check_ns, deadline_ns))) return true;
        if (check_ns >= deadline_ns || now_ns() < check_ns) return false; /* the second: it is the caller */
    } while (!is_restarted());
    return true;
}

/* The monitor first, since it starts the others. */
static bool join_dismissed(uint64_t deadline_ns) {
    bool have_gone = true;
    for (Thread *thread = threads; thread != importer && !is_restarted(); thread++) {
        if (thread == &threads[CONFIG_THREAD]) thread_dismiss(thread);
        have_gone &= join_unless_restarted(thread, deadline_ns);
    }
    return have_gone;
}

static PyObject *join_threads(PyObject *module, PyObject *deadline) {
    return wait_without_gil(join_dismissed, deadline);
}

static void run_import_thread(void) {
    STORE(importer->is_wanted, false);
    PyThreadState *state;
    while (!(state = door_enter()) && !door_is_closed()) futex_wait(&importer->wakeups, 0, now_ns() + RETRY_NS);
    if (!state) return;
    PyObject *function = __atomic_exchange_n(&import_function, NULL, __ATOMIC_SEQ_CST);
    if (function) call_quietly(function, NULL);
    Py_XDECREF(function);
    door_leave(state);
}

static PyObject *start_import_thread(PyObject *module, PyObject *function) {
    if (door_is_closed()) return PyErr_Format(PyExc_OSError, "the interpreter's exit handlers have run");
    if (feature_fault(FEATURE_ENTERING)) return PyErr_Format(PyExc_OSError, "%s", feature_fault(FEATURE_ENTERING));
    Py_XDECREF(__atomic_exchange_n(&import_function, Py_NewRef(function), __ATOMIC_SEQ_CST));
    return none_or_os_error(thread_want(importer));
}

static bool join_importer(uint64_t deadline_ns) { return thread_join(importer, deadline_ns); }

static PyObject *join_import_thread(PyObject *module, PyObject *deadline) {
    return wait_without_gil(join_importer, deadline);
}

static PyMethodDef functions[] = {
    {"halt_threads", halt_threads, METH_O, NULL},
    {"reopen_threads", reopen_threads, METH_NOARGS, NULL},
    {"resume_threads", resume_threads, METH_NOARGS, NULL},
    {"join_threads", join_threads, METH_O, NULL},
    {"start_import_thread", start_import_thread, METH_O, NULL},
    {"join_import_thread", join_import_thread, METH_O, NULL},
    {NULL},
};

int thread_bindings_setup(PyObject *module) {
    importer->name = "fsprof-import";
    importer->run = run_import_thread;
    return PyModule_AddFunctions(module, functions);
}
