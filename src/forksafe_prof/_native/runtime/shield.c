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

/* An exception that another thread has sent to this one, with PyThreadState_SetAsyncExc, is for the program's code. It
 * is kept here until ours has returned, and then sent again. */
static __thread PyObject *sent_exception;
static __thread unsigned depth;

static void take_sent_exception(PyThreadState *thread) {
    if (!LOAD(thread->async_exc)) return;
    Py_XSETREF(sent_exception, Py_XNewRef(thread->async_exc));
    PyThreadState_SetAsyncExc(thread->thread_id, NULL);
}

static void send_exception_again(PyThreadState *thread) {
    if (!sent_exception) return;
    PyThreadState_SetAsyncExc(thread->thread_id, sent_exception);
    Py_CLEAR(sent_exception);
}

/* For one that came in the middle of our code. Python makes it with no arguments, and ours always say what is wrong. */
static bool keep_if_sent(PyObject *error) {
    PyObject *arguments = PyExceptionInstance_Check(error) ? ((PyBaseExceptionObject *)error)->args : NULL;
    if (!arguments || PyTuple_GET_SIZE(arguments) || !depth || door_is_inside()) return false;
    if (Py_IS_TYPE(error, (PyTypeObject *)PyExc_MemoryError) || Py_IS_TYPE(error, (PyTypeObject *)PyExc_AssertionError))
        return false;
    Py_XSETREF(sent_exception, Py_NewRef(Py_TYPE(error)));
    return true;
}

static void discard_error(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (value) keep_if_sent(value);
    Py_XDECREF(type), Py_XDECREF(value), Py_XDECREF(traceback);
}

static PyObject *call(PyObject *function, PyObject *const *args, Py_ssize_t count, bool is_quiet) {
    PyThreadState *thread = PyThreadState_Get();
    take_sent_exception(thread);
    depth++;
    bool deferred = writes_defer_signals();
    int hold = writes_hold_gc();
    PyThreadState_EnterTracing(thread);
    writes_lend_depth(thread, SPARE_FRAMES);
    PyObject *compiler = swap_compiler && !door_is_inside() ? set_compiler(Py_None) : NULL;
    PyObject *result = PyObject_Vectorcall(function, args, (size_t)count, NULL);
    if (!result && is_quiet) discard_error();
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
    if (!--depth) send_exception_again(thread);
    return result;
}

PyObject *call_shielded(PyObject *function, PyObject *const *args, Py_ssize_t count) {
    return call(function, args, count, false);
}

/* These two are for callbacks that report their own errors. This returns NULL for one, with nothing raised. */
PyObject *ask_quietly(PyObject *function) { return call(function, NULL, 0, true); }

void call_quietly(PyObject *function, PyObject *argument) {
    Py_XDECREF(call(function, &argument, argument != NULL, true));
}

static PyObject *pass_on_if_sent(PyObject *module, PyObject *error) { return PyBool_FromLong(keep_if_sent(error)); }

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
    {"pass_on_if_sent", pass_on_if_sent, METH_O, NULL},
    {"shield_from_compiler", shield_from_compiler, METH_O, NULL},
    {"call_on_main_thread", call_on_main_thread, METH_O, NULL},
    {NULL},
};

int shield_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
