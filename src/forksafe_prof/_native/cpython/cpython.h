/* Access to CPython's private state. No other folder includes its internal headers, and only writes.c changes it. */
#ifndef FSPROF_CPYTHON_H
#define FSPROF_CPYTHON_H

#include "native.h"

/* checks.c; no GIL is needed for the first two. A failed check turns off each feature that rests on it. */
typedef enum {
    CHECK_RUNTIME,
    CHECK_HOOK_LISTS,
    CHECK_GIL,
    CHECK_GC,
    CHECK_FRAMES,
    CHECK_TRACEMALLOC,
    CHECK_COUNT
} Check;
typedef enum { FEATURE_ARMING, FEATURE_ENTERING, FEATURE_CALLS, FEATURE_COUNT } Feature;
bool check_passed(Check check);
const char *feature_fault(Feature feature); /* NULL if it is on; else the reason, for users */
void check_fail(Check check); /* at import only */
int checks_setup(PyObject *module);

/* gil.c; no GIL is needed. */
bool gil_is_in_use(void);
PyThreadState *gil_holding_state(void);

/* states.c */
bool state_is_ready(PyThreadState *state);
bool state_has_thread(PyThreadState *state);
uint32_t state_thread_id(PyThreadState *state);
uint64_t states_newest(void);
int states_setup(PyObject *module);
void states_reset_in_child(ForkFacts fork);
void states_forget_interpreter(void);

/* frames.c; only if CHECK_FRAMES passed. */
typedef struct {
    void *frame;
    PyCodeObject *code;
} Running;
Running frame_running(PyThreadState *thread, const void *subject);
void *frame_own(void);
void *frame_top(PyThreadState *thread);
void *frame_first_complete(void *frame);
void *frame_caller(void *frame);
PyCodeObject *frame_code(void *frame);

/* writes.c, in the order of docs/private-state.md */
bool writes_defer_signals(void);
void writes_resume_signals(void);
bool writes_hide_signals(void);
void writes_show_signals(void);
int writes_hold_gc(void);
void writes_release_gc(int hold);
void writes_lend_depth(PyThreadState *thread, int frames);

extern int pending_calls_in_progress; /* ours; pending.c counts them */
typedef int (*QueuedCall)(void *argument);
bool writes_queue_call(QueuedCall call, void *argument);
bool writes_queue_call_without_gil(QueuedCall call, void *argument, PyThreadState *main_state, bool may_refuse);
void writes_alert(PyThreadState *main_state); /* for the monitor */
void writes_settle_breaker(void);
void writes_put_off_async_exception(void);

void writes_lock_thread_list(void);
void writes_unlock_thread_list(void);
void writes_stop_threads(void);
void writes_start_threads(void);
void writes_while_fork_holds_threads(void (*read)(void));
void writes_clear_ids(PyThreadState *state);

void writes_reset_in_child(ForkFacts fork);
void writes_forget_gil_waiters(void);
bool writes_forget_pending_call(void);
void writes_free_lock(PyObject *object);
void writes_empty_lost_threads(void);

void writes_set_profile_hook(PyThreadState *thread, Py_tracefunc hook);
void writes_redirect_builtin(PyObject *function, PyMethodDef *definition);
void writes_replace_builtin(PyMethodDef *definition, PyCFunction code);

/* main_thread.c; the questions need no GIL, and their answers may be out of date at once. */
extern PyThreadState *main_thread_state; /* NULL if it may be freed while the process lives */
extern uint64_t main_thread_in_handlers_ns; /* since when a pending call of ours has been running them; or 0 */
static inline bool main_thread_takes_calls(void) { return LOAD(main_thread_state) != NULL; }
bool main_thread_is_in_long_handler(void);
bool main_thread_holds_gil(void);
bool main_thread_has_company(void); /* there may be another Python thread */
void main_thread_reset_in_child(ForkFacts fork);
int main_thread_setup(PyObject *module);

/* pending.c */
/* Returns whether to run signal handlers after it. One that did nothing must not: it may be in another's fork hook. */
typedef bool (*PendingCall)(void);
bool pending_add(PendingCall call);
bool pending_add_without_gil(PendingCall call); /* it may come late */
bool pending_add_for_main_thread(PendingCall call); /* for the monitor, which must then call the next until it runs */
void pending_remind_main_thread(void);
bool pending_calls_can_run_in_child(void);
bool pending_put_off(PendingCall call); /* from within a pending call */
Py_tracefunc profile_hook_of(PyThreadState *thread); /* these two are for 3.11 only */
void profile_hook_set(PyThreadState *thread, Py_tracefunc hook);

/* loaded.c */
PyObject *loaded_attribute(const char *module, const char *name);

#endif
