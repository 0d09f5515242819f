/* What Python sees of our threads. core.pyi describes it. */
#include "runtime/runtime.h"

#define RESTART_CHECK_NS (5 * MS_NS)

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
    for (Thread *thread = threads; thread < threads + THREAD_COUNT && !is_restarted(); thread++) {
        if (thread == &threads[CONFIG_THREAD]) thread_dismiss(thread);
        have_gone &= join_unless_restarted(thread, deadline_ns);
    }
    return have_gone;
}

static PyObject *join_threads(PyObject *module, PyObject *deadline) {
    return wait_without_gil(join_dismissed, deadline);
}

static PyMethodDef functions[] = {
    {"halt_threads", halt_threads, METH_O, NULL},
    {"reopen_threads", reopen_threads, METH_NOARGS, NULL},
    {"resume_threads", resume_threads, METH_NOARGS, NULL},
    {"join_threads", join_threads, METH_O, NULL},
    {NULL},
};

int thread_bindings_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
