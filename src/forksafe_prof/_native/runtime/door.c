/* How a runtime thread enters the interpreter to run its callback, and when it may not. */
#include "runtime/runtime.h"

#include <pthread.h>

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#endif

/* Up to 3.13, making a thread state without the GIL crashes if tracemalloc stops meanwhile, and aborts if the
 * last other one has gone. So there a BackgroundThread has one for life, made with the GIL, which each of its
 * OS threads adopts. From 3.14 a state is tied to its thread's stack and heap, and each callback makes its own. */
#define STATES_ARE_KEPT (PY_VERSION_HEX < 0x030E0000)

#ifdef Py_GIL_DISABLED
#define BAR_WAITS 400 /* no GIL tells a thread that has stalled in the interpreter from one that is stuck outside */
#else
#define BAR_WAITS 20
#endif
#define BAR_WAIT_NS (5 * MS_NS)
#define BAR_DEADLINE_NS (10000 * MS_NS)
#define SLOTS 32

/* `inside` counts threads that hold or want the GIL; none enters while a fork or tracemalloc bars the door. */
static uint32_t inside, bars;
static uint32_t entries, entries_when_stuck;
static bool is_closed;
static PyThreadState *own_states[SLOTS];
static __thread bool is_inside;

static void swap_own_state(PyThreadState *old, PyThreadState *new) {
    for (int slot = 0; slot < SLOTS && !SWAP_IF(own_states[slot], old, new);) slot++;
}

bool door_owns_state(PyThreadState *state) {
    for (int slot = 0; slot < SLOTS; slot++) {
        if (LOAD(own_states[slot]) == state) return true;
    }
    return false;
}

bool door_is_closed(void) { return LOAD(is_closed) || Py_IsFinalizing(); }

bool door_is_inside(void) { return is_inside; }

static PyThreadState *new_state(void) {
    PyThreadState *state = PyThreadState_New(PyInterpreterState_Main());
    if (state) swap_own_state(NULL, state);
    return state;
}

bool door_keep_state(PyThreadState **kept) {
    *kept = STATES_ARE_KEPT ? new_state() : NULL;
    /* It was made with our ids, and would get what is meant for this thread. */
    if (*kept) internals_clear_ids(*kept);
    return *kept || !STATES_ARE_KEPT;
}

void door_free_state(PyThreadState *kept) {
    if (!kept || Py_IsFinalizing()) return; /* the interpreter has freed it */
    swap_own_state(kept, NULL);
    internals_disown_state(kept);
    PyThreadState_Clear(kept);
    PyThreadState_Delete(kept);
}

static void count_out(void) {
    ADD(inside, -1);
    if (LOAD(bars)) futex_wake(&inside);
}

PyThreadState *door_enter(PyThreadState *kept) {
    ADD(inside, 1);
    PyThreadState *state = LOAD(bars) || door_is_closed() ? NULL : STATES_ARE_KEPT ? kept : new_state();
    if (!state) {
        count_out();
        return NULL;
    }
    if (STATES_ARE_KEPT && PyGILState_GetThisThreadState() != state) internals_adopt_state(state);
    ADD(entries, 1);
    is_inside = true;
    internals_request_gil();
    PyEval_RestoreThread(state);
    state->thread_id = (unsigned long)pthread_self();
    state->native_thread_id = thread_id();
    return state;
}

void door_leave(PyThreadState *state) {
    if (STATES_ARE_KEPT) {
        internals_clear_ids(state); /* a thread of the program may get the same ids */
        PyEval_SaveThread();
    } else {
        PyThreadState_Clear(state);
        swap_own_state(state, NULL); /* last, since a fork waits longer for a state that is known to be ours */
        PyThreadState_DeleteCurrent();
    }
    is_inside = false;
    count_out();
}

/* Waits for our threads to leave the interpreter. If none holds the GIL, it gives up after `waits` waits of 5 ms. It
 * counts them, so that SIGSTOP cannot use up the allowance. A thread that does hold the GIL is holding up the program
 * anyway, and gets until the deadline. */
static void await_empty(int waits) {
    uint64_t deadline_ns = now_ns() + BAR_DEADLINE_NS, wait_end_ns = 0;
    for (uint32_t seen; (seen = LOAD(inside)) && now_ns() < deadline_ns;) {
        PyThreadState *holder = internals_gil_holder();
        bool is_new_wait = now_ns() >= wait_end_ns; /* a thread that is turned away wakes us in the middle of one */
        if (holder && door_owns_state(holder)) waits = BAR_WAITS;
        else if (is_new_wait && waits-- <= 0) return;
        if (is_new_wait) wait_end_ns = now_ns() + BAR_WAIT_NS;
        futex_wait(&inside, seen, wait_end_ns);
    }
}

/* A fork that skips Python's hooks must not catch our thread holding the GIL, or its child waits for ever.
 * A forker that holds the GIL itself keeps it, since other libraries' prepare handlers hold their locks by
 * now; its child forgets the waiters instead. */
void door_bar(bool wait) {
    ADD(bars, 1);
    if (!wait || is_inside || !LOAD(inside)) return;
    PyThreadState *own = PyGILState_GetThisThreadState();
    bool attached = own && own == PyThreadState_GetUnchecked();
    if (attached && internals_gil_is_in_use()) return;
    if (attached) PyEval_SaveThread();
    await_empty(LOAD(entries) == LOAD(entries_when_stuck) ? 0 : BAR_WAITS);
    if (LOAD(inside)) STORE(entries_when_stuck, LOAD(entries));
    if (attached) PyEval_RestoreThread(own);
}

bool door_bar_if_empty(void) {
    ADD(bars, 1);
    if (!LOAD(inside)) return true;
    door_unbar();
    return false;
}

void door_unbar(void) { ADD(bars, -1); }

/* A lost waiter of the program's matters too, since the child's own runtime threads will ask for the GIL. */
void door_reset_in_child(ForkFacts fork) {
    if (!fork.hooks_ran || inside > is_inside) internals_forget_gil_waiters();
    inside = is_inside;
    bars = 0;
    memset(own_states, 0, sizeof own_states);
}

static PyObject *close_door(PyObject *module, PyObject *unused) {
    STORE(is_closed, true);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"close_door", close_door, METH_NOARGS, NULL},
    {NULL},
};

int door_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
