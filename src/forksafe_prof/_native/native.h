/* What the C files share. Unless its comment says otherwise, a function is called with the GIL held. */
#ifndef FSPROF_NATIVE_H
#define FSPROF_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <time.h>

#define NEVER_NS ((uint64_t)INT64_MAX)
#define MS_NS 1000000ULL

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), (value), __ATOMIC_SEQ_CST)
#define ADD(place, amount) __atomic_add_fetch(&(place), (amount), __ATOMIC_SEQ_CST)
#define SWAP_IF(place, expected, value)                                                               \
    ({                                                                                                \
        __typeof__(place) seen_ = (expected);                                                         \
        __atomic_compare_exchange_n(&(place), &seen_, (value), false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); \
    })
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Stands in for the GIL on free-threaded builds. No Python code runs under it. A child zeroes it. */
#ifdef Py_GIL_DISABLED
extern PyMutex state_mutex;
#define LOCK_STATE() PyMutex_Lock(&state_mutex)
#define UNLOCK_STATE() PyMutex_Unlock(&state_mutex)
#else
#define LOCK_STATE() ((void)0)
#define UNLOCK_STATE() ((void)0)
#endif

/* One clock for every process of a host. */
static inline uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000ULL + (uint64_t)now.tv_nsec;
}

static inline struct timespec to_timespec(uint64_t ns) {
    return (struct timespec){.tv_sec = (time_t)(ns / 1000000000ULL), .tv_nsec = (long)(ns % 1000000000ULL)};
}

/* futex_event.c; none of these needs the GIL. */
void futex_wait(uint32_t *word, uint32_t seen, uint64_t deadline_ns);
void futex_wake(uint32_t *word);
uint32_t thread_id(void);
void thread_id_reset(void);
int futex_event_setup(PyObject *module);

/* For a new child. Free-threaded Python hands an object's lock to a waiter even while a fork has that thread stopped. */
static inline void free_lock(PyObject *object) {
#ifdef Py_GIL_DISABLED
    if (object) object->ob_mutex = (PyMutex){0};
#endif
}

/* internals.c */
void internals_request_gil(void); /* without the GIL */
bool internals_gil_is_in_use(void);
PyThreadState *internals_gil_holder(void);
void internals_forget_gil_waiters(void);
void internals_adopt_state(PyThreadState *state); /* without the GIL */
void internals_disown_state(PyThreadState *state);
int internals_hold_gc(void);
void internals_release_gc(int hold);
void internals_lend_depth(PyThreadState *thread, int frames);
bool internals_settle_breaker(void);
void internals_put_off_async_exception(void);
bool internals_defer_signals(void);
void internals_resume_signals(void);
int internals_add_pending_call(int (*call)(void *), void *argument);
bool internals_hide_signals(void);
void internals_reset_in_child(void);
bool internals_forget_pending_call(void);
int internals_setup(PyObject *module);

/* internals_threads.c */
bool internals_check_threads(void);
void internals_lock_threads(void);
void internals_unlock_threads(void);
bool internals_thread_is_ready(PyThreadState *thread);
void internals_walk_stack(PyThreadState *thread, void (*visit)(PyCodeObject *, void *), void *context);
void internals_walk_lines(PyThreadState *thread, void (*visit)(PyCodeObject *, int, void *), void *context);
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
void internals_note_lost_threads(void); /* inside fork() */
void internals_empty_lost_threads(void);

/* descriptor.c */
typedef struct {
    int fd; /* -1 when there is none */
    dev_t device;
    ino_t inode;
} Descriptor;
int descriptor_adopt(Descriptor *descriptor, int fd);
bool descriptor_is_ours(const Descriptor *descriptor);
void descriptor_close(Descriptor *descriptor);
int descriptor_setup(PyObject *module);

/* files.c */
void marker_remove(void);
int files_setup(PyObject *module);

/* encode.c */
int encode_setup(PyObject *module);

/* allocators.c */
int allocators_setup(PyObject *module);

/* door.c; enter, bar and unbar need no GIL. */
bool door_keep_state(PyThreadState **kept);
void door_free_state(PyThreadState *kept);
bool door_owns_state(PyThreadState *state);
PyThreadState *door_enter(PyThreadState *kept); /* takes the GIL, or returns NULL */
void door_leave(PyThreadState *state);
bool door_is_closed(void);
bool door_is_inside(void);
void door_bar(bool wait);
bool door_bar_if_empty(void);
void door_unbar(void);
void door_reset_in_child(bool hooks_ran);
int door_setup(PyObject *module);

/* background_thread.c */
int background_thread_setup(PyObject *module);

/* bound.c; for a static type */
int bind_cheaply(PyTypeObject *type, const char *name);

/* pending.c */
typedef bool (*PendingCall)(void); /* false if it has put itself off */
extern int pending_calls_in_progress;
bool pending_add(PendingCall call);
bool pending_add_without_gil(PendingCall call); /* it may come late */
bool pending_put_off(PendingCall call); /* from within a pending call */
Py_tracefunc *profile_hook_of(PyThreadState *thread); /* 3.11 only */

/* shield.c */
PyObject *call_shielded(PyObject *function, PyObject *const *args, Py_ssize_t count);
void call_quietly(PyObject *function, PyObject *argument); /* the argument may be NULL */
int shield_setup(PyObject *module);

/* hooks.c */
extern bool hooks_were_skipped;
void hooks_catch_up(void);
int hooks_setup(PyObject *module);

int call_tracer_setup(PyObject *module);
int gpu_setup(PyObject *module);
int control_setup(PyObject *module);
int recorder_setup(PyObject *module);
int span_setup(PyObject *module);
int marks_setup(PyObject *module);
int wrapper_setup(PyObject *module);

#endif
