/* Keeps our threads out of the interpreter while tracemalloc swaps its allocators. The swap is not atomic, so a thread
 * that allocates without a GIL can call the new function with the old context (CPython issue 126315). */
#include "runtime/runtime.h"

#include <unistd.h>

typedef struct {
    PyMethodDef barred;
    PyCFunction original;
} Swapper;

static Swapper start, stop;

static void bar(void) {
    if (door_bar_if_empty()) return;
    Py_BEGIN_ALLOW_THREADS
    door_bar(true);
    Py_END_ALLOW_THREADS
}

static PyObject *barred_start(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    pid_t pid = getpid();
    bar();
    PyObject *result = ((PyObject * (*)(PyObject *, PyObject *const *, Py_ssize_t))(void (*)(void))start.original)(
        module, args, count);
    if (pid == getpid()) door_unbar(); /* the argument's __index__ can fork, and a child starts with no bars */
    return result;
}

static PyObject *barred_stop(PyObject *module, PyObject *unused) {
    bar();
    PyObject *result = stop.original(module, unused);
    door_unbar();
    return result;
}

static void redirect(PyObject *module, const char *name, int flags, Swapper *swapper, PyCFunction barred) {
    if (swapper->original) return; /* done at an earlier import */
    PyObject *found = PyObject_GetAttrString(module, name);
    if (found && PyCFunction_CheckExact(found) && PyCFunction_GET_FLAGS(found) == flags) {
        const PyMethodDef *plain = ((PyCFunctionObject *)found)->m_ml;
        *swapper = (Swapper){*plain, plain->ml_meth};
        swapper->barred.ml_meth = barred;
        writes_redirect_builtin(found, &swapper->barred);
    } else {
        check_fail(CHECK_TRACEMALLOC);
    }
    Py_XDECREF(found);
    PyErr_Clear();
}

int allocators_setup(PyObject *core) {
    PyObject *module = PyImport_ImportModule("_tracemalloc");
    if (!module) {
        if (!PyErr_ExceptionMatches(PyExc_ImportError)) return -1;
        PyErr_Clear();
        return 0;
    }
    redirect(module, "start", METH_FASTCALL, &start, METHOD(barred_start));
    redirect(module, "stop", METH_NOARGS, &stop, barred_stop);
    Py_DECREF(module);
    return 0;
}
