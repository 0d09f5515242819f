/* CPython's private layout of its threads and their frames. As in internals.c, each part is checked at import. */
#define Py_BUILD_CORE_MODULE 1
#include "cpython/cpython.h"

#include "internal/pycore_interp.h"
#include "internal/pycore_pystate.h"
#include "internal/pycore_runtime.h"
#include "internal/pycore_frame.h"
#if PY_VERSION_HEX >= 0x030D0000
#include "internal/pycore_parking_lot.h"
#endif
#if PY_VERSION_HEX >= 0x030E0000
#include "internal/pycore_interpframe.h"
#endif

static PyInterpreterState *interpreter;
static bool thread_list_is_known, frames_are_known;

#if PY_VERSION_HEX < 0x030D0000
#define LIST_PATIENCE_US 10000
static bool holds_list;

/* In early 3.11 releases, sys._current_frames() runs finalizers with the list locked, and they may lose the GIL to us.
 * Their thread then keeps the list still on our behalf, and waiting for it would never end. */
static void lock_list(void) {
    bool may_need_gil = PY_VERSION_HEX < 0x030C0000 && interpreter->gc.collecting;
    holds_list = PyThread_acquire_lock_timed(_PyRuntime.interpreters.mutex, may_need_gil ? LIST_PATIENCE_US : -1, 0);
}

static void unlock_list(void) {
    if (holds_list) PyThread_release_lock(_PyRuntime.interpreters.mutex);
}
#else
/* Python waits for this lock with the GIL held, so its owner must never need the GIL. PyMutex_Lock would let go
 * of the GIL, and can be handed the lock before it has it back. The way that Python waits is not exported. */
static void lock_list(void) {
    uint8_t *bits = &_PyRuntime.interpreters.mutex._bits;
    for (;;) {
        uint8_t unlocked = LOAD(*bits) & (uint8_t)~_Py_LOCKED;
        if (SWAP_IF(*bits, unlocked, unlocked | _Py_LOCKED)) return;
        struct timespec pause = to_timespec(20000);
        nanosleep(&pause, NULL);
    }
}

static void unlock_list(void) { PyMutex_Unlock(&_PyRuntime.interpreters.mutex); }
#endif

/* Keeps the list of threads, and their frames, still. Take no other lock until the unlock. */
void internals_lock_threads(void) {
#ifdef Py_GIL_DISABLED
    _PyEval_StopTheWorld(interpreter);
#endif
    if (thread_list_is_known) lock_list();
}

void internals_unlock_threads(void) {
    if (thread_list_is_known) unlock_list();
#ifdef Py_GIL_DISABLED
    _PyEval_StartTheWorld(interpreter);
#endif
}

bool internals_thread_is_ready(PyThreadState *thread) {
#if PY_VERSION_HEX >= 0x030C0000
    return thread->_status.initialized;
#else
    return thread->_initialized;
#endif
}

/* No thread has this id. It is not 0, which later patch releases of faulthandler take for a freed state: they would
 * stop there, and a crash would print none of the program's stacks. From 3.14 it also asks the C library for the
 * thread's name, which follows the id as a pointer. So this points to zeros, where the library finds no thread. */
static uint64_t no_thread[1024];
#define NO_THREAD_ID ((unsigned long)no_thread)

void internals_clear_ids(PyThreadState *thread) {
    thread->thread_id = NO_THREAD_ID;
    thread->native_thread_id = 0;
}

/* A new thread's id is 0 until it runs. */
bool internals_has_ids(PyThreadState *thread) { return thread->thread_id && thread->thread_id != NO_THREAD_ID; }

/* Innermost first. Between internals_lock_threads and its unlock. */
void internals_walk_stack(PyThreadState *thread, void (*visit)(PyCodeObject *, void *), void *context) {
    /* Frame objects are the last resort. Under tracemalloc, making one can let go of the GIL. Without a GIL it would
     * belong to this thread, which delays the release of the frame's locals. */
    if (frames_are_known) {
        for (void *frame = internals_top_frame(thread); frame; frame = internals_caller(frame))
            visit(internals_code(frame), context);
        return;
    }
    for (PyFrameObject *frame = PyThreadState_GetFrame(thread); frame;) {
        PyCodeObject *code = PyFrame_GetCode(frame);
        visit(code, context);
        Py_DECREF(code);
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    PyErr_Clear();
}

/* Inside fork(), after Python's hooks, for a thread that is attached. Calls `read` if it can keep the other
 * threads and their list still without waiting. From 3.13, Python has done that already. */
void internals_while_fork_holds_threads(void (*read)(void)) {
    if (!thread_list_is_known) return;
#ifdef Py_GIL_DISABLED
    if (_PyRuntime.stoptheworld.world_stopped && _PyRuntime.stoptheworld.requester == PyThreadState_Get()) read();
#elif PY_VERSION_HEX >= 0x030D0000
    if (LOAD(_PyRuntime.interpreters.mutex._bits) & _Py_LOCKED) read();
#else
    if (!PyThread_acquire_lock(_PyRuntime.interpreters.mutex, NOWAIT_LOCK)) return;
    read();
    PyThread_release_lock(_PyRuntime.interpreters.mutex);
#endif
}

/* The interpreter's own frames. Unlike frame objects, they cost nothing to look at. */
static _PyInterpreterFrame *frame_of(PyThreadState *thread) {
#if PY_VERSION_HEX >= 0x030D0000
    return thread->current_frame;
#else
    return thread->cframe->current_frame;
#endif
}

void *internals_own_frame(void) { return frame_of(PyThreadState_Get()); }

/* This thread's frame, if it is the one that an event is about: by its frame object on 3.11, and then by its code.
 * Cython sends events for compiled functions, which have none. */
Running internals_running(PyThreadState *thread, const void *subject) {
    _PyInterpreterFrame *frame = frame_of(thread);
    if (!frame) return (Running){NULL};
    PyCodeObject *code = internals_code(frame);
    const void *own = PY_VERSION_HEX < 0x030C0000 ? (void *)frame->frame_obj : (void *)code;
    return (Running){own == subject ? frame : NULL, code};
}

void *internals_first_complete(void *start) {
    _PyInterpreterFrame *frame = start;
    while (frame && _PyFrame_IsIncomplete(frame)) frame = frame->previous;
    return frame;
}

void *internals_top_frame(PyThreadState *thread) { return internals_first_complete(frame_of(thread)); }

void *internals_caller(void *frame) { return internals_first_complete(((_PyInterpreterFrame *)frame)->previous); }

PyCodeObject *internals_code(void *frame) {
#if PY_VERSION_HEX >= 0x030D0000
    return _PyFrame_GetCode(frame);
#else
    return ((_PyInterpreterFrame *)frame)->f_code;
#endif
}

bool internals_frames_are_known(void) { return frames_are_known && thread_list_is_known; }

/* Changes whenever a thread state is made. */
uint64_t internals_newest_thread(void) {
    return __atomic_load_n(&interpreter->threads.next_unique_id, __ATOMIC_RELAXED);
}

/* A fork from C leaves the other threads in Python's list. Their frames lead through C stacks that the child
 * reuses or unmaps, so whoever follows them crashes: we, or sys.monitoring on our behalf. */
static uint64_t newest_at_fork, forker_id;

void internals_note_lost_threads(ForkFacts fork) {
    if (fork.hooks_ran) return; /* Python removes them itself */
    PyThreadState *own = PyGILState_GetThisThreadState();
    forker_id = own ? own->id : 0;
    newest_at_fork = internals_newest_thread();
#if PY_VERSION_HEX >= 0x030D0000
    _PyParkingLot_AfterFork(); /* the table of lock waiters leads there too, and each stop of the world walks it */
    if (thread_list_is_known) _PyRuntime.interpreters.mutex = (PyMutex){0}; /* new states take it without the GIL */
#endif
}

static void empty_thread(PyThreadState *thread) {
    internals_clear_ids(thread);
#ifdef Py_GIL_DISABLED
    thread->state = _Py_THREAD_DETACHED; /* or a sample would wait for it to stop */
#if PY_VERSION_HEX >= 0x030E0000
    ((_PyThreadStateImpl *)thread)->c_stack_refs = NULL; /* a collection follows these */
#endif
#endif
#if PY_VERSION_HEX >= 0x030F0000
    thread->current_frame = thread->base_frame;
#elif PY_VERSION_HEX >= 0x030D0000
    thread->current_frame = NULL;
#else
    thread->cframe = &thread->root_cframe;
#endif
}

void internals_empty_lost_threads(void) {
    if (!LOAD(newest_at_fork) || !internals_frames_are_known()) return;
    PyThreadState *own = PyThreadState_Get();
    lock_list(); /* only that: to stop the world would be to wait for them */
    for (PyThreadState *thread = PyInterpreterState_ThreadHead(interpreter); thread; thread = thread->next) {
        if (thread != own && thread->id <= newest_at_fork && thread->id != forker_id) empty_thread(thread);
    }
    STORE(newest_at_fork, 0);
    unlock_list();
}

static bool check_frames(void) {
    PyFrameObject *top = PyEval_GetFrame();
    return top && top->f_frame->frame_obj == top && top->f_frame->owner == FRAME_OWNED_BY_THREAD;
}

bool internals_check_threads(void) {
    frames_are_known = check_frames();
    interpreter = PyInterpreterState_Main();
    return thread_list_is_known = _PyRuntime.interpreters.main == interpreter;
}
