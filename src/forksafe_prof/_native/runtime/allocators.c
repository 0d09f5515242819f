/* Keeps our threads out of the interpreter while tracemalloc swaps its allocators. The swap is not atomic, so a thread
 * that allocates without a GIL can call the new function with the old context (CPython issue 126315). */
#include "runtime/runtime.h"

static PyCFunction plain_start, plain_stop;

static void bar(void) {
    if (door_bar_if_empty()) return;
    Py_BEGIN_ALLOW_THREADS
    door_bar(true);
    Py_END_ALLOW_THREADS
}

static PyObject *barred_start(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    uint64_t key = process_key();
    bar();
    PyObject *result =
        ((PyObject * (*)(PyObject *, PyObject *const *, Py_ssize_t))(void (*)(void))plain_start)(module, args, count);
    if (key == process_key()) door_unbar(); /* the argument's __index__ can fork, and a child starts with no bars */
    return result;
}

static PyObject *barred_stop(PyObject *module, PyObject *unused) {
    bar();
    PyObject *result = plain_stop(module, unused);
    door_unbar();
    return result;
}

int allocators_setup(PyObject *core) {
    PyObject *module = PyImport_ImportModule("_tracemalloc");
    if (!module) {
        /* Then the program cannot use it either. 3.11 raises the second once it has been finalised and restarted. */
        if (!PyErr_ExceptionMatches(PyExc_ImportError) && !PyErr_ExceptionMatches(PyExc_RuntimeError)) return -1;
        PyErr_Clear();
        return 0;
    }
    if (!builtin_replace("_tracemalloc", "start", METH_FASTCALL, METHOD(barred_start), &plain_start) ||
        !builtin_replace("_tracemalloc", "stop", METH_NOARGS, barred_stop, &plain_stop))
        check_fail(CHECK_TRACEMALLOC);
    Py_DECREF(module);
    return 0;
}
