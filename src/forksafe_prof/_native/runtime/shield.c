/* Calls Python as if it were C: no signal handler, collection, tracer or frame compiler gets in between. */
#include "runtime/runtime.h"

#define SPARE_FRAMES 50

/* Dynamo's set_eval_frame, once torch is there. It would compile our callbacks, and recompile them at each training
 * step. */
static PyObject *swap_compiler;
static PyObject *queued_call;

static PyObject *set_compiler(PyObject *compiler) {
    PyObject *previous = PyObject_CallOneArg(swap_compiler, compiler);
    if (!previous) PyErr_Clear();
    return previous;
}

PyObject *call_shielded(PyObject *function, PyObject *const *args, Py_ssize_t count) {
    PyThreadState *thread = PyThreadState_Get();
    bool deferred = writes_defer_signals();
    int hold = writes_hold_gc();
    PyThreadState_EnterTracing(thread);
    writes_lend_depth(thread, SPARE_FRAMES);
    PyObject *compiler = swap_compiler && !door_is_inside() ? set_compiler(Py_None) : NULL;
    PyObject *result = PyObject_Vectorcall(function, args, (size_t)count, NULL);
    if (compiler && compiler != Py_None) {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        Py_XDECREF(set_compiler(compiler));
        PyErr_Restore(type, value, traceback);
    }
    Py_XDECREF(compiler);
    writes_lend_depth(thread, -SPARE_FRAMES);
    PyThreadState_LeaveTracing(thread);
    writes_release_gc(hold);
    if (deferred) writes_resume_signals();
    return result;
}

/* For callbacks that report their own errors. */
void call_quietly(PyObject *function, PyObject *argument) {
    PyObject *result = call_shielded(function, &argument, argument != NULL);
    if (result) Py_DECREF(result);
    else PyErr_Clear();
}

static PyObject *shielded(PyObject *module, PyObject *function) {
    static PyMethodDef definition = {"shielded", METHOD(call_shielded), METH_FASTCALL, NULL};
    return PyCFunction_New(&definition, function);
}

static PyObject *shielded_method(PyObject *module, PyObject *function) {
    PyObject *method = shielded(module, function);
    if (method) Py_SETREF(method, PyInstanceMethod_New(method));
    return method;
}

static PyObject *shield_from_compiler(PyObject *module, PyObject *swap) {
    if (!swap_compiler) swap_compiler = Py_NewRef(swap);
    Py_RETURN_NONE;
}

static bool run_queued_call(void) {
    PyObject *function = __atomic_exchange_n(&queued_call, NULL, __ATOMIC_SEQ_CST);
    if (function && !door_is_closed()) call_quietly(function, NULL);
    Py_XDECREF(function);
    return true;
}

static PyObject *call_on_main_thread(PyObject *module, PyObject *function) {
    Py_INCREF(function);
    if (!SWAP_IF(queued_call, NULL, function)) Py_DECREF(function);
    else if (!pending_add(run_queued_call)) Py_CLEAR(queued_call);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"shielded", shielded, METH_O, NULL},
    {"shielded_method", shielded_method, METH_O, NULL},
    {"shield_from_compiler", shield_from_compiler, METH_O, NULL},
    {"call_on_main_thread", call_on_main_thread, METH_O, NULL},
    {NULL},
};

int shield_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
