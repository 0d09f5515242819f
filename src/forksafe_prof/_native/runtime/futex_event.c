/* Waiting, and naming the calling thread, for Python. gevent and eventlet replace its own ways to do both. */
#include "runtime/runtime.h"

typedef struct {
    PyObject_HEAD
    uint32_t count;
    uint32_t waiters; /* too high in a child, which only costs a needless wake-up */
} FutexEvent;

static PyObject *event_notify(FutexEvent *self, PyObject *unused) {
    ADD(self->count, 1);
    if (LOAD(self->waiters)) futex_wake(&self->count);
    Py_RETURN_NONE;
}

static PyObject *event_count(FutexEvent *self, PyObject *unused) { return PyLong_FromUnsignedLong(LOAD(self->count)); }

static PyObject *event_wait(FutexEvent *self, PyObject *args) {
    unsigned int seen;
    unsigned long long deadline_ns;
    if (!PyArg_ParseTuple(args, "IK", &seen, &deadline_ns)) return NULL;
    if (now_ns() >= deadline_ns) Py_RETURN_FALSE;
    Py_BEGIN_ALLOW_THREADS
    ADD(self->waiters, 1);
    while (LOAD(self->count) == seen && now_ns() < deadline_ns) futex_wait(&self->count, seen, deadline_ns);
    ADD(self->waiters, -1);
    Py_END_ALLOW_THREADS
    Py_RETURN_TRUE;
}

static PyMethodDef event_methods[] = {
    {"notify", METHOD(event_notify), METH_NOARGS, NULL},
    {"count", METHOD(event_count), METH_NOARGS, NULL},
    {"wait", METHOD(event_wait), METH_VARARGS, NULL},
    {NULL},
};

static PyTypeObject FutexEventType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "forksafe_prof._native.core.FutexEvent",
    .tp_basicsize = sizeof(FutexEvent),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_methods = event_methods,
};

static PyObject *py_now_ns(PyObject *module, PyObject *unused) { return PyLong_FromUnsignedLongLong(now_ns()); }

static PyObject *py_thread_key(PyObject *module, PyObject *unused) { return PyLong_FromUnsignedLong(thread_key()); }

static PyObject *thread_state_dict(PyObject *module, PyObject *unused) {
    PyObject *entries = PyThreadState_GetDict();
    return entries ? Py_NewRef(entries) : PyErr_NoMemory();
}

static PyMethodDef functions[] = {
    {"now_ns", py_now_ns, METH_NOARGS, NULL},
    {"thread_key", py_thread_key, METH_NOARGS, NULL},
    {"thread_state_dict", thread_state_dict, METH_NOARGS, NULL},
    {NULL},
};

int futex_event_setup(PyObject *module) {
    return type_add(module, &FutexEventType) < 0 ? -1 : PyModule_AddFunctions(module, functions);
}
