/* Has our threads leave for os.unshare and os.setns, as they do for a fork. The kernel refuses a user, mount or time
 * namespace to a process with several threads. It gives the others to the calling thread alone, so ours would keep the
 * old ones alive, and with CLONE_FILES the program's descriptors too.
 *
 * Only for the process's first thread. Ours come back sharing what the caller has, and would keep another thread's
 * private descriptors, root and namespaces after it has ended. A process with such a thread is not alone anyway. */
#include "runtime/runtime.h"

#include <signal.h>
#include <unistd.h>

/* Far longer than a fork's, since to go ahead of a thread fails the program's call. */
#define DEADLINE_NS (10000 * MS_NS)

typedef PyObject *Builtin(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords);

static PyCFunction plain_unshare, plain_setns;
static PyObject *restart_threads;

static PyObject *call_alone(PyCFunction plain, PyObject *module, PyObject *const *args, Py_ssize_t count,
                            PyObject *keywords) {
    Builtin *call = (Builtin *)(void (*)(void))plain;
    fork_is_unnoticed(); /* or a child of a fork from C would wait for its parent's threads */
    if (thread_id() != (uint32_t)getpid()) return call(module, args, count, keywords);
    Py_BEGIN_ALLOW_THREADS
    threads_halt(now_ns() + DEADLINE_NS);
    Py_END_ALLOW_THREADS
    /* The kernel drops an ended thread's id and then its place among ours, under a lock that this call takes too. */
    sigpending(&(sigset_t){0});
    PyObject *result = call(module, args, count, keywords);
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    clock_follow_namespace();
    threads_reopen();
    bool can_report = !door_is_closed() && PyInterpreterState_Get() == PyInterpreterState_Main();
    if (can_report && restart_threads) call_quietly(restart_threads, NULL);
    else threads_resume();
    PyErr_Restore(type, value, traceback);
    return result;
}

static PyObject *unshare_alone(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    return call_alone(plain_unshare, module, args, count, keywords);
}

static PyObject *setns_alone(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    return call_alone(plain_setns, module, args, count, keywords);
}

/* Python 3.11 has neither function. */
static PyObject *leave_for_namespace_calls(PyObject *module, PyObject *restart) {
    if (!restart_threads) restart_threads = Py_NewRef(restart);
    builtin_replace("posix", "unshare", METH_FASTCALL | METH_KEYWORDS, METHOD(unshare_alone), &plain_unshare);
    builtin_replace("posix", "setns", METH_FASTCALL | METH_KEYWORDS, METHOD(setns_alone), &plain_setns);
    Py_RETURN_NONE;
}

void namespaces_forget_interpreter(void) { restart_threads = NULL; }

static PyMethodDef functions[] = {
    {"leave_for_namespace_calls", leave_for_namespace_calls, METH_O, NULL},
    {NULL},
};

int namespaces_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
