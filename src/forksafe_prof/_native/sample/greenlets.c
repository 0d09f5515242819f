/* Keeps the list of greenlets that the reader needs and gevent lacks. It is in C so that a spawn runs no Python of
 * ours, which the program's profiler would see and a signal's handler could interrupt. */
#include "sample/sample.h"

#include "cpython/reader.h"

#define CLEANER "forksafe_prof.greenlets"

static void clear_set(PyObject *cleaner) { PySet_Clear(PyCapsule_GetPointer(cleaner, CLEANER)); }

/* A later thread is likely to get this one's ident. The thread's dict goes when it ends, or is lost at a fork. */
static bool clear_at_thread_end(PyObject *set) {
    PyObject *of_thread = PyThreadState_GetDict();
    if (!of_thread || PyDict_GetItemString(of_thread, CLEANER)) return true;
    PyObject *cleaner = PyCapsule_New(set, CLEANER, clear_set);
    bool is_set = cleaner && PyDict_SetItemString(of_thread, CLEANER, cleaner) == 0;
    Py_XDECREF(cleaner);
    return is_set;
}

/* No set ever leaves `by_thread`, so a borrowed reference to one stays valid. */
static bool add_to(PyObject *by_thread, PyObject *ident, PyObject *greenlet, bool is_own_thread) {
    PyObject *set = PyDict_GetItemWithError(by_thread, ident), *new_set = set ? NULL : PySet_New(NULL);
    if (new_set) set = PyDict_SetDefault(by_thread, ident, new_set);
    PyObject *discard = set ? PyObject_GetAttrString(set, "discard") : NULL;
    PyObject *reference = discard ? PyWeakref_NewRef(greenlet, discard) : NULL;
    bool is_added = reference && (!is_own_thread || clear_at_thread_end(set)) && PySet_Add(set, reference) == 0;
    Py_XDECREF(reference);
    Py_XDECREF(discard);
    Py_XDECREF(new_set);
    return is_added;
}

/* It never fails, since gevent would raise that in the program. A class's own __hash__ is the program's code. */
static PyObject *note_greenlet(PyObject *module, PyObject *args) {
    PyObject *greenlet, *by_thread = (PyObject *)reader_spawned_greenlets;
    unsigned long thread = PyThread_get_thread_ident();
    if (!PyArg_ParseTuple(args, "O|k", &greenlet, &thread)) return NULL;
    if (Py_TYPE(greenlet)->tp_hash != PyBaseObject_Type.tp_hash) Py_RETURN_NONE;
    PyObject *ident = PyLong_FromUnsignedLong(thread);
    if (!ident || !add_to(by_thread, ident, greenlet, thread == PyThread_get_thread_ident())) PyErr_Clear();
    Py_XDECREF(ident);
    Py_RETURN_NONE;
}

/* Until this is called, a look at a thread costs nothing for the sake of greenlets. */
static PyObject *begin_greenlets(PyObject *module, PyObject *unused) {
    static PyMethodDef note = {"note_greenlet", note_greenlet, METH_VARARGS, NULL};
    if (!reader_spawned_greenlets) STORE(reader_spawned_greenlets, (uintptr_t)PyDict_New());
    return reader_spawned_greenlets ? PyCFunction_New(&note, NULL) : NULL;
}

static PyMethodDef functions[] = {
    {"begin_greenlets", begin_greenlets, METH_NOARGS, NULL},
    {NULL},
};

int greenlets_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }

void greenlets_forget_interpreter(void) { STORE(reader_spawned_greenlets, 0); }
