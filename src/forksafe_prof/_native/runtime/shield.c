/* Calls Python as if it were C: no signal handler, collection, tracer or frame compiler gets in between. */
#include "runtime/runtime.h"

#include <opcode.h>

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

void send_exception_again(PyObject **type) {
    if (!*type) return;
    PyThreadState_SetAsyncExc(PyThreadState_Get()->thread_id, *type);
    Py_CLEAR(*type);
}

static bool comes_from_raise(PyObject *error) {
    PyObject *first = PyException_GetTraceback(error);
    PyTracebackObject *last = (PyTracebackObject *)first;
    while (last && last->tb_next) last = last->tb_next;
    PyCodeObject *code = last && last->tb_lasti >= 0 ? PyFrame_GetCode(last->tb_frame) : NULL;
    PyObject *bytecode = code ? PyCode_GetCode(code) : NULL;
    bool is_raise = !bytecode || (uint8_t)PyBytes_AS_STRING(bytecode)[last->tb_lasti] == RAISE_VARARGS;
    PyErr_Clear();
    Py_XDECREF(bytecode), Py_XDECREF(code), Py_XDECREF(first);
    return is_raise;
}

/* For one that came in the middle of our code. Python makes it with no arguments, and no statement raises it. To send
 * the program a fault of ours would be worse than to lose its own, so one that C may have raised is left out. */
static bool keep_if_sent(PyObject *error) {
    PyObject *arguments = PyExceptionInstance_Check(error) ? ((PyBaseExceptionObject *)error)->args : NULL;
    if (!arguments || PyTuple_GET_SIZE(arguments) || !depth || door_is_inside()) return false;
    PyObject *raised_by_c[] = {PyExc_MemoryError, PyExc_StopIteration, PyExc_NotImplementedError};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(raised_by_c); i++) {
        if (PyErr_GivenExceptionMatches(error, raised_by_c[i])) return false;
    }
    if (comes_from_raise(error)) return false;
    Py_XSETREF(sent_exception, Py_NewRef(Py_TYPE(error)));
    return true;
}

static void discard_error(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (value && traceback && PyException_SetTraceback(value, traceback) == 0) keep_if_sent(value);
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
    if (!--depth) send_exception_again(&sent_exception);
    return result;
}

static PyObject *call_shielded(PyObject *function, PyObject *const *args, Py_ssize_t count) {
    return call(function, args, count, false);
}

/* The rest are for callbacks that report their own errors. This returns NULL for one, with nothing raised. */
PyObject *ask_quietly(PyObject *function, PyObject *const *args, Py_ssize_t count) {
    return call(function, args, count, true);
}

/* For where the program's own code does not come next. An exception that was sent is left in `sent`. */
void call_keeping_sent(PyObject *function, PyObject **sent) {
    depth++;
    call_quietly(function, NULL);
    if (--depth || !sent_exception) return;
    Py_XSETREF(*sent, sent_exception);
    sent_exception = NULL;
}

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

void shield_forget_interpreter(void) { swap_compiler = queued_call = sent_exception = NULL; }

int shield_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
