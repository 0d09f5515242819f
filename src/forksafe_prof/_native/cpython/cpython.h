/* Access to CPython's private state. No other folder includes its internal headers. */
#ifndef FSPROF_CPYTHON_H
#define FSPROF_CPYTHON_H

#include "native.h"

/* For a new child. Free-threaded Python can hand an object's lock to a waiting thread while a fork has that thread
 * stopped. The thread does not exist in the child, so the lock would stay held for ever. */
static inline void free_lock(PyObject *object) {
#ifdef Py_GIL_DISABLED
    if (object) object->ob_mutex = (PyMutex){0};
#endif
}

/* internals.c */
extern int pending_calls_in_progress; /* ours; pending.c counts them */
bool internals_gil_is_in_use(void);
PyThreadState *internals_gil_holder(void);
void internals_forget_gil_waiters(void);
int internals_hold_gc(void);
void internals_release_gc(int hold);
void internals_lend_depth(PyThreadState *thread, int frames);
bool internals_settle_breaker(void);
void internals_put_off_async_exception(void);
bool internals_defer_signals(void);
void internals_resume_signals(void);
int internals_add_pending_call(int (*call)(void *), void *argument);
int internals_add_pending_call_from_outside(int (*call)(void *), void *argument); /* these three need no GIL */
bool internals_main_thread_is_receptive(void);
void internals_alert(PyThreadState *state);
bool internals_is_main_state(PyThreadState *state);
bool internals_hide_signals(void);
void internals_reset_in_child(ForkFacts fork);
bool internals_forget_pending_call(void);
int internals_setup(PyObject *module);

/* internals_threads.c */
bool internals_check_threads(void);
void internals_lock_threads(void);
void internals_unlock_threads(void);
bool internals_thread_is_ready(PyThreadState *thread);
void internals_clear_ids(PyThreadState *thread); /* for a state that no OS thread is running */
bool internals_has_ids(PyThreadState *thread);
void internals_walk_stack(PyThreadState *thread, void (*visit)(PyCodeObject *, void *), void *context);
void internals_while_fork_holds_threads(void (*read)(void));
bool internals_frames_are_known(void); /* the next six may be used */
typedef struct {
    void *frame;
    PyCodeObject *code;
} Running;
Running internals_running(PyThreadState *thread, const void *subject);
void *internals_own_frame(void);
void *internals_top_frame(PyThreadState *thread);
void *internals_first_complete(void *frame);
void *internals_caller(void *frame);
PyCodeObject *internals_code(void *frame);
uint64_t internals_newest_thread(void);
void internals_note_lost_threads(ForkFacts fork); /* in the child, inside fork() */
void internals_empty_lost_threads(void);

/* main_thread.c; the first four need no GIL, and their answers may be out of date at once. */
extern PyThreadState
    *main_thread_state; /* to compare, not to follow. NULL if it may be freed while the process lives. */
static inline bool main_thread_takes_calls(void) { return LOAD(main_thread_state) != NULL; }
bool main_thread_holds_gil(void);
bool main_thread_has_company(void); /* there may be another Python thread */
void main_thread_reset_in_child(ForkFacts fork);
int main_thread_setup(PyObject *module);

/* pending.c */
typedef bool (*PendingCall)(void); /* false if it has put itself off */
bool pending_add(PendingCall call);
bool pending_add_without_gil(PendingCall call); /* it may come late */
bool pending_add_for_main_thread(PendingCall call); /* from a thread with no state */
bool pending_put_off(PendingCall call); /* from within a pending call */
Py_tracefunc *profile_hook_of(PyThreadState *thread); /* 3.11 only */

/* loaded.c */
PyObject *loaded_attribute(const char *module, const char *name);

#endif
