/* Repeats the parent's side of the last fork in C. Each page that Python touches after a fork faults, so the
 * protocol's Python costs more than the fork itself.
 *
 * It holds while none of our Python code has run since a fork whose child could nap. Nobody is in the guard then,
 * the jobs are the same, and all that is left of the protocol is to stop and restart their threads. */
#include "recorder.h"

enum { JOBS, WITNESSES, NAP_PLAN };

static PyObject *shortcut;
static unsigned long long patience_ns; /* the fork deadline */
static bool is_inherited, owes_a_turn;
static bool child_is_unbuilt; /* it came by the shortcut, and its hook has yet to run */

/* The fork that is taking the shortcut. The Python side knows nothing of it. */
static uint32_t forker;
static uint64_t began_ns;

static PyObject *allow_shortcut(PyObject *module, PyObject *args) {
    PyObject *jobs, *witnesses, *plan = nap_plan();
    if (!PyArg_ParseTuple(args, "O!O!K", &PyTuple_Type, &jobs, &PyTuple_Type, &witnesses, &patience_ns)) return NULL;
#ifdef Py_GIL_DISABLED
    plan = NULL; /* only the GIL keeps out a C library's thread, which can call us at any moment */
#endif
    if (!plan) Py_RETURN_NONE;
    PyObject *allowed = PyTuple_Pack(3, jobs, witnesses, plan);
    if (!allowed) return NULL;
    is_inherited = false;
    STORE(owes_a_turn, false);
    Py_XDECREF(__atomic_exchange_n(&shortcut, allowed, __ATOMIC_SEQ_CST));
    Py_RETURN_NONE;
}

/* Each is a dict, a key, and the value that it had, or None for none. This only reads. */
static bool witnesses_agree(void) {
    PyObject *witnesses = PyTuple_GET_ITEM(shortcut, WITNESSES);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(witnesses); i++) {
        PyObject **witness = ((PyTupleObject *)PyTuple_GET_ITEM(witnesses, i))->ob_item;
        PyObject *found = PyDict_GetItem(witness[0], witness[1]);
        if ((found ? found : Py_None) != witness[2]) return false;
    }
    return true;
}

/* If it returns true, no step can run, and so nobody can spoil the shortcut, until door_unbar. */
static bool claim(void) {
    if (!LOAD(shortcut) || is_inherited || hooks_host_has_other_threads() || !door_bar_if_empty()) return false;
    if (LOAD(shortcut)) return true;
    door_unbar();
    return false;
}

/* Steps 1 to 3. It keeps the GIL, which threads outside the door do not need in order to leave.
 * False if the fork has to go the long way, and nothing has been done. */
bool shortcut_before(void) {
    if (LOAD(owes_a_turn) || !claim()) return false;
    if (!witnesses_agree()) return door_unbar(), false;
    PyObject *jobs = PyTuple_GET_ITEM(shortcut, JOBS);
    began_ns = now_ns();
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(jobs); i++) job_ask_to_leave(PyTuple_GET_ITEM(jobs, i));
    bool all_gone = true;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(jobs); i++)
        all_gone &= job_await_leaving(PyTuple_GET_ITEM(jobs, i), began_ns + patience_ns);
    if (all_gone) {
        nap_plan_again(PyTuple_GET_ITEM(shortcut, NAP_PLAN), began_ns);
        STORE(forker, thread_id());
    }
    door_unbar();
    if (!all_gone) hooks_hand_over(began_ns); /* to report the overrun */
    return true;
}

/* False if this fork is the Python side's. */
bool shortcut_after_in_parent(void) {
    if (!SWAP_IF(forker, thread_id(), 0)) return false;
    if (!LOAD(shortcut)) futex_wake(&forker);
    nap_cancel();
    if (is_recording()) {
        Payload payload;
        payload_init(&payload);
        payload_put_u64(&payload, began_ns);
        payload_put_u32(&payload, false); /* it did not overrun */
        recorder_emit(RECORD_FORK, &payload);
    }
    return true;
}

/* False if it is left to the Python side, which can also say why a thread did not start. */
bool shortcut_resume(void) {
    if (!claim()) return false;
    PyObject *jobs = PyTuple_GET_ITEM(shortcut, JOBS);
    bool is_done = true;
    for (Py_ssize_t i = 0; is_done && i < PyTuple_GET_SIZE(jobs); i++) is_done = job_restart(PyTuple_GET_ITEM(jobs, i));
    door_unbar();
    return is_done;
}

/* Our Python code is about to run. Only someone else's fork hook can make that happen in the middle of a fork.
 * On the forking thread, the Python side takes the fork over. Any other thread waits, as it would for the guard. */
void shortcut_spoil(void) {
    if (LOAD(shortcut)) Py_XDECREF(__atomic_exchange_n(&shortcut, NULL, __ATOMIC_SEQ_CST));
    uint32_t thread = LOAD(forker);
    if (!thread) return;
    if (SWAP_IF(forker, thread_id(), 0)) {
        futex_wake(&forker);
        hooks_hand_over(began_ns);
        return shortcut_spoil();
    }
    uint64_t deadline_ns = began_ns + patience_ns;
    Py_BEGIN_ALLOW_THREADS
    while (LOAD(forker) == thread && now_ns() < deadline_ns) futex_wait(&forker, thread, deadline_ns);
    Py_END_ALLOW_THREADS
}

/* While it is, no thread may start: the Python side's gate is open. */
bool shortcut_is_under_way(void) { return LOAD(forker) || child_is_unbuilt; }

/* A job was due, and was turned away. The next fork goes the long way, which lets it do its step. */
void shortcut_owe_a_turn(void) { STORE(owes_a_turn, true); }

/* Inside fork(). The child's first spoil lets go of the objects. */
void shortcut_reset_in_child(void) {
    is_inherited = true;
    child_is_unbuilt |= forker != 0;
    forker = 0;
}

void shortcut_end_in_child(void) { child_is_unbuilt = false; }

static PyMethodDef functions[] = {
    {"allow_shortcut", allow_shortcut, METH_VARARGS, NULL},
    {NULL},
};

int shortcut_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
