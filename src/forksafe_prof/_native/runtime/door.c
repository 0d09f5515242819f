/* How a thread of ours enters the interpreter, or queues a call for it, and when it may not. */
#include "runtime/runtime.h"

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
#endif

/* Up to 3.13, making a thread state aborts the process if every other one has gone. */
#define NEEDS_ANOTHER_STATE (PY_VERSION_HEX < 0x030E0000)

#ifdef Py_GIL_DISABLED
#define BAR_WAITS 400 /* no GIL tells a thread that has stalled in the interpreter from one that is stuck outside */
#else
#define BAR_WAITS 20
#endif
#define QUEUE_WAITS 2000 /* it needs nothing but a core to leave */
#define BAR_WAIT_NS (5 * MS_NS)
#define BAR_DEADLINE_NS (10000 * MS_NS)
#define SLOTS 4

/* `inside` counts threads that hold or want the GIL, `in_locks` those that may hold the lock on the list of threads
 * without it, and `in_queue` those that may hold the lock on the pending calls, or the GIL's mutex. None enters while a
 * fork or tracemalloc bars the door. */
static uint32_t inside, in_locks, in_queue, bars;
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

static bool is_open(void) { return !LOAD(bars) && !door_is_closed(); }

static void count_out(uint32_t *count) {
    ADD(*count, -1);
    if (LOAD(bars)) futex_wake(count);
}

static PyThreadState *new_state(void) {
    PyInterpreterState *interpreter = PyInterpreterState_Main();
    if (NEEDS_ANOTHER_STATE && !PyInterpreterState_ThreadHead(interpreter)) return NULL;
    PyThreadState *state = PyThreadState_New(interpreter);
    if (state) swap_own_state(NULL, state);
    return state;
}

/* In a child that was forked by a thread other than the main one, the forker's state goes when its function returns.
 * This one stays, with no thread, so that a config thread which starts just then does not find the list empty. */
void door_keep_a_state(void) {
    PyThreadState *state = NEEDS_ANOTHER_STATE && !feature_fault(FEATURE_ENTERING) ? new_state() : NULL;
    if (state) writes_clear_ids(state); /* it was made with our ids, and would get what is meant for this thread */
}

PyThreadState *door_enter(void) {
    ADD(inside, 1);
    ADD(in_locks, 1);
    PyThreadState *state = is_open() && !feature_fault(FEATURE_ENTERING) ? new_state() : NULL;
    count_out(&in_locks);
    if (!state) {
        count_out(&inside);
        return NULL;
    }
    ADD(entries, 1);
    is_inside = true;
    PyEval_RestoreThread(state);
    return state;
}

void door_leave(PyThreadState *state) {
    PyThreadState_Clear(state);
    swap_own_state(state, NULL); /* last, since a fork waits longer for a state that is known to be ours */
#if PY_VERSION_HEX < 0x030C0000
    /* Early 3.11 releases run finalizers with the list of threads locked, so waiting for it with the GIL could hang.
     * But without the GIL, an exit that no longer waits for us could free the state first. So that is left to it. */
    ADD(in_locks, 1);
    bool is_exiting = door_is_closed();
    PyEval_SaveThread();
    if (!is_exiting) PyThreadState_Delete(state);
    count_out(&in_locks);
#else
    PyThreadState_DeleteCurrent();
#endif
    is_inside = false;
    count_out(&inside);
}

bool door_add_pending_call(PendingCall call) {
    ADD(in_queue, 1);
    bool is_added = is_open() && pending_add_for_main_thread(call);
    count_out(&in_queue);
    return is_added;
}

void door_remind_main_thread(void) {
    ADD(in_queue, 1);
    if (is_open()) pending_remind_main_thread();
    count_out(&in_queue);
}

static bool another_can_run(void) {
    uint32_t id = LOAD(threads[CONFIG_THREAD].id);
    return id && id != thread_id() && process_thread_is_runnable(id);
}

/* Waits for a count of our threads to reach 0. If they are blocked without the GIL, it gives up after `waits` waits of
 * 5 ms. It counts them, so that SIGSTOP cannot use up the allowance. A thread that holds the GIL gets until the
 * deadline, and so does one that lacks only a core. */
static void await_none(uint32_t *count, int waits) {
    uint64_t deadline_ns = now_ns() + BAR_DEADLINE_NS, wait_end_ns = 0;
    for (uint32_t seen; (seen = LOAD(*count)) && now_ns() < deadline_ns;) {
        bool is_new_wait = now_ns() >= wait_end_ns; /* a thread that is turned away wakes us in the middle of one */
        /* Asking who can run opens a file, so only a wait that is about to give up does. */
        bool can_run = is_new_wait && waits <= 0 && another_can_run();
        PyThreadState *holder = gil_holding_state(); /* second, since that thread may take the GIL and then block */
        if (can_run || (holder && door_owns_state(holder))) waits = BAR_WAITS;
        else if (is_new_wait && waits-- <= 0) return;
        if (is_new_wait) wait_end_ns = now_ns() + BAR_WAIT_NS;
        futex_wait(count, seen, wait_end_ns);
    }
}

/* A fork that skips Python's hooks must not catch our thread holding the GIL or a lock, or its child waits for ever.
 * A forker that holds the GIL itself keeps it, since other libraries' prepare handlers hold their locks by
 * now; its child forgets the waiters instead. */
void door_bar(bool wait) {
    ADD(bars, 1);
    /* Even a fork that has gone ahead at its deadline: from 3.12, Python's hooks leave that lock as it is in a child.
     */
    if (LOAD(in_queue)) await_none(&in_queue, QUEUE_WAITS);
    if (!wait) return;
    if (LOAD(in_locks)) await_none(&in_locks, 20 * BAR_WAITS);
    if (is_inside || !LOAD(inside)) return;
    PyThreadState *own = PyGILState_GetThisThreadState();
    bool attached = own && own == PyThreadState_GetUnchecked();
    if (attached && gil_is_in_use()) return;
    if (attached) PyEval_SaveThread();
    await_none(&inside, LOAD(entries) == LOAD(entries_when_stuck) ? 0 : BAR_WAITS);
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

/* A lost waiter of the program's matters too, since the child's own config thread will ask for the GIL. */
void door_reset_in_child(ForkFacts fork) {
    if (!fork.is_late && (!fork.hooks_ran || inside > is_inside || in_locks || in_queue)) writes_forget_gil_waiters();
    inside = is_inside;
    in_locks = in_queue = bars = 0;
    memset(own_states, 0, sizeof own_states);
}

void door_close(void) {
    STORE(is_closed, true);
    await_none(&in_locks, 0); /* it is making or deleting a state, in a list that the exit will free */
}

void door_forget_interpreter(void) {
    memset(own_states, 0, sizeof own_states);
    STORE(is_closed, false);
}

static PyObject *close_door(PyObject *module, PyObject *unused) {
    door_close();
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"close_door", close_door, METH_NOARGS, NULL},
    {NULL},
};

int door_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
