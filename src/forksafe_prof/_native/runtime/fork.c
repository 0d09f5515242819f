/* The fork hooks. The protocol itself is Python, in _worker/fork/protocol.py; this file calls it where the program's
 * signal handlers, finalizers and tracers cannot see it, and calls the parts in module.c's table.
 *
 *   os.fork() calls          before              1 to 4 of the protocol
 *     fork() calls           prepare_fork        keeps our threads out of the interpreter; notes every stack
 *     ... in the parent      door_unbar
 *     ... in the child       reset_once_in_child every part forgets what it inherited
 *   os.fork() calls          after_in_parent     5 of the protocol
 *                        or  after_in_child      6 of the protocol
 *   os.fork() has returned   the protocol's `resume`, which restarts our threads
 *
 * A fork from C runs only the three indented rows. Its child records nothing until it first uses our API or forks
 * through Python, and `fork_catch_up` then does 6. */
#include "runtime/runtime.h"

#include <pthread.h>
#include <unistd.h>

#define RETURN_DEADLINE_NS (1000 * MS_NS)

static PyObject *protocol; /* a tuple of its four functions, once the hooks are installed */
static uint64_t known_key; /* differs from process_key() in a child that has not been reset yet */
static pid_t known_pid;
static __thread unsigned hooks_in_progress; /* 0 inside fork() means that it was called from C */
bool fork_main_thread_is_lost;
bool fork_skipped_hooks;

enum { BEFORE, AFTER_IN_PARENT, AFTER_IN_CHILD, RESUME };

/* One that another thread sent to the forker. Raised in another library's hook, it would be lost, and leave that
 * library's lock held. */
static __thread PyObject *sent_exception;

static void call_protocol(int hook) {
    if (protocol && Py_IsInitialized()) call_keeping_sent(PyTuple_GET_ITEM(protocol, hook), &sent_exception);
}

/* Our threads must not restart in the after-fork hooks. Some versions of Python count threads after those, and would
 * warn of a fork with threads; and a preexec_fn child never returns from its fork at all. So they restart from a
 * pending call, which puts itself off until the frame that forked runs again. That frame is only compared, never
 * followed. */
static struct {
    void *frame;
    int instruction;
    uint64_t deadline_ns;
    bool queued;
} forker;

static bool is_still_forking(void) {
    PyFrameObject *top = PyEval_GetFrame();
    if (!forker.frame || !top || top == forker.frame || now_ns() >= forker.deadline_ns) return false;
    int hold = writes_hold_gc();
    PyFrameObject *frame = PyFrame_GetBack(top);
    while (frame && frame != forker.frame) Py_SETREF(frame, PyFrame_GetBack(frame));
    writes_release_gc(hold);
    PyErr_Clear();
    bool forking = frame && PyFrame_GetLasti(frame) == forker.instruction;
    Py_XDECREF(frame);
    return forking;
}

static bool resume_once_returned(void) {
    if (is_still_forking() && pending_put_off(resume_once_returned)) return false;
    forker.queued = false;
    call_protocol(RESUME);
    send_exception_again(&sent_exception);
    return true;
}

static void note_forker(void) {
    int hold = writes_hold_gc();
    PyFrameObject *frame = PyEval_GetFrame();
    writes_release_gc(hold);
    forker.frame = frame;
    forker.instruction = frame ? PyFrame_GetLasti(frame) : 0;
    forker.deadline_ns = now_ns() + RETURN_DEADLINE_NS;
}

static bool handle_signals_once_returned(void) {
    return !(is_still_forking() && pending_put_off(handle_signals_once_returned));
}

/* Python runs no pending call inside another, and on 3.11 a child that was forked during one may be inside it for good.
 * Then nothing can be put off. That version gives no fork warning, so our threads need not be. */
static bool pending_calls_may_be_lost(void) { return PY_VERSION_HEX < 0x030C0000 && pending_calls_in_progress; }

/* A signal that came while we made the fork wait would be handled in the next hook that is written in Python,
 * such as logging's, and what its handler raised would be discarded. Keep it until fork() has returned. */
static void keep_signals_from_other_hooks(void) {
    if (pending_calls_may_be_lost() || !writes_hide_signals()) return;
    note_forker();
    if (!pending_add(handle_signals_once_returned)) writes_show_signals();
}

static void resume_later(void) {
    note_forker();
    if (!forker.queued) forker.queued = pending_add(resume_once_returned);
    if (!forker.queued) call_protocol(RESUME);
}

static bool program_has_other_threads(void) {
    PyThreadState *own = PyThreadState_Get();
    bool found = false;
#ifdef Py_GIL_DISABLED
    found = LOAD(own->next) || LOAD(own->prev); /* a closer look would stop the world */
#else
    writes_lock_thread_list();
    for (PyThreadState *thread = PyInterpreterState_ThreadHead(own->interp); thread && !found; thread = thread->next)
        found = thread != own && state_has_thread(thread) && !door_owns_state(thread);
    writes_unlock_thread_list();
#endif
    return found;
}

/* This runs inside fork(), so it only changes plain memory. It is called again from Python's child hook, and the first
 * call does the work: uvloop runs Python's hooks inside fork() too, before or after this one. */
static void reset_if_new(bool is_late) {
    if (process_key() == known_key) return;
    ForkFacts fork = {.parent = known_pid, .hooks_ran = hooks_in_progress, .is_late = is_late};
    known_key = process_key(), known_pid = getpid();
    CALL_PARTS(reset_in_child, fork);
    fork_skipped_hooks = protocol && !hooks_in_progress;
    if (fork_skipped_hooks) marker_remove();
}

static void reset_once_in_child(void) { reset_if_new(false); }

/* _Fork() and a bare clone call nothing in the child, so only its key tells. */
bool fork_is_unnoticed(void) {
    reset_if_new(true);
    return fork_skipped_hooks;
}

static __thread bool forker_is_first_thread;

static void prepare_fork(void) {
    reset_if_new(true);
    forker_is_first_thread = thread_id() == (uint32_t)known_pid;
    door_bar(!hooks_in_progress);
    CALL_PARTS(prepare_fork, hooks_in_progress);
}

static void rebuild_child(void) {
    reset_once_in_child();
    writes_empty_lost_threads();
    fork_skipped_hooks = false;
    hooks_in_progress = 0;
    if (!forker_is_first_thread) fork_main_thread_is_lost = true;
    if (fork_main_thread_is_lost) door_keep_a_state();
    CALL_PARTS(rebuild_in_child);
    call_protocol(AFTER_IN_CHILD);
}

void fork_catch_up(void) {
    rebuild_child();
    call_protocol(RESUME);
    send_exception_again(&sent_exception);
}

static PyObject *before(PyObject *module, PyObject *unused) {
    if (fork_is_unnoticed()) rebuild_child();
    hooks_in_progress++;
    call_protocol(BEFORE);
    keep_signals_from_other_hooks();
    Py_RETURN_NONE;
}

static PyObject *after_in_parent(PyObject *module, PyObject *unused) {
    if (hooks_in_progress) hooks_in_progress--;
    call_protocol(AFTER_IN_PARENT);
    /* A program with threads of its own gets Python's warning anyway, so ours can restart now. A pending call would
     * be unsafe there: if another thread forked while it ran, that child would never run a pending call again. */
    if (thread_id() != (uint32_t)known_pid || program_has_other_threads() || pending_calls_may_be_lost())
        call_protocol(RESUME);
    else resume_later();
    /* Only the main thread gets a pending call. Another loses it, as it would in any hook that is written in Python. */
    if (sent_exception && thread_id() == (uint32_t)known_pid && !pending_calls_may_be_lost()) resume_later();
    else Py_CLEAR(sent_exception);
    keep_signals_from_other_hooks();
    Py_RETURN_NONE;
}

static PyObject *after_in_child(PyObject *module, PyObject *unused) {
    rebuild_child();
    /* An inherited call may be queued behind one that this child never returns from. Only a new one alerts Python. */
    forker.queued = false;
    if (pending_calls_can_run_in_child()) resume_later();
    else call_protocol(RESUME);
    Py_CLEAR(sent_exception); /* it was for the parent */
    Py_RETURN_NONE;
}

/* One call, so that no thread sees the hooks half installed. */
static PyObject *install_hooks(PyObject *module, PyObject *args) {
    static PyMethodDef hooks[] = {
        {"before", before, METH_NOARGS, NULL},
        {"after_in_parent", after_in_parent, METH_NOARGS, NULL},
        {"after_in_child", after_in_child, METH_NOARGS, NULL},
    };
    if (PyTuple_GET_SIZE(args) != RESUME + 2)
        return PyErr_Format(PyExc_TypeError, "expected a registrar and four functions");
    PyObject *callbacks = PyTuple_GetSlice(args, 1, RESUME + 2);
    PyObject *keywords =
        Py_BuildValue("{sNsNsN}", hooks[0].ml_name, PyCFunction_New(&hooks[0], NULL), hooks[1].ml_name,
                      PyCFunction_New(&hooks[1], NULL), hooks[2].ml_name, PyCFunction_New(&hooks[2], NULL));
    bool first = callbacks && keywords && SWAP_IF(protocol, NULL, callbacks);
    if (first) Py_XDECREF(PyObject_VectorcallDict(PyTuple_GET_ITEM(args, 0), NULL, 0, keywords));
    else Py_XDECREF(callbacks);
    Py_XDECREF(keywords);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(first);
}

static PyObject *hooks_are_installed(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(LOAD(protocol) != NULL);
}

static PyObject *catch_up(PyObject *module, PyObject *unused) {
    if (fork_is_unnoticed()) fork_catch_up();
    else writes_empty_lost_threads(); /* the fork may have come before the hooks were installed */
    Py_RETURN_NONE;
}

static PyObject *free_locks(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) writes_free_lock(objects[i]);
    Py_RETURN_NONE;
}

static PyObject *is_main_thread(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(thread_id() == (uint32_t)known_pid);
}

static PyMethodDef functions[] = {
    {"free_locks", METHOD(free_locks), METH_FASTCALL, NULL},
    {"is_main_thread", is_main_thread, METH_NOARGS, NULL},
    {"install_hooks", install_hooks, METH_VARARGS, NULL},
    {"hooks_are_installed", hooks_are_installed, METH_NOARGS, NULL},
    {"catch_up", catch_up, METH_NOARGS, NULL},
    {NULL},
};

void fork_forget_interpreter(void) {
    protocol = sent_exception = NULL;
    forker.queued = fork_skipped_hooks = false;
}

int fork_setup(PyObject *module) {
    if (!known_key) {
        errno = pthread_atfork(prepare_fork, door_unbar, reset_once_in_child);
        if (errno) return PyErr_SetFromErrno(PyExc_OSError), -1;
        known_key = process_key(), known_pid = getpid();
    }
    return PyModule_AddFunctions(module, functions);
}
