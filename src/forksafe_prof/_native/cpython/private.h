/* CPython's internal headers, and the private state that checks.c has found. Include it first. */
#ifndef FSPROF_PRIVATE_H
#define FSPROF_PRIVATE_H

#define Py_BUILD_CORE_MODULE 1
#include "cpython/cpython.h"

#include "internal/pycore_interp.h"
#include "internal/pycore_pystate.h"
#include "internal/pycore_runtime.h"
#include "internal/pycore_frame.h"
#if PY_VERSION_HEX >= 0x030E0000
#include "internal/pycore_interpframe.h"
#endif

/* Up to 3.12, the threads of an interpreter share one eval breaker. Whoever changes it works it out for itself, and
 * not for the thread that holds the GIL. From 3.13 each thread has its own. */
#define BREAKER_IS_SHARED (PY_VERSION_HEX < 0x030D0000)
/* Under a tracer or profiler, 3.11 enters no function until its eval breaker is down. Only work that gets done lowers
 * it, so a thread spins for as long as it is up for work that the thread cannot do. */
#define BREAKER_CAN_SPIN (PY_VERSION_HEX < 0x030C0000)

/* Each but the first is NULL if its check failed. */
extern struct Found {
    PyInterpreterState *interpreter;
    struct _gil_runtime_state *gil;
    struct gc_generation *young_objects;
#ifdef Py_GIL_DISABLED
    struct _stoptheworld_state *world;
#endif
} found;

#ifdef Py_GIL_DISABLED
/* It lies after the public part of a state, which grows between patch releases. */
static inline struct _PyCStackRef **stack_references_of(PyThreadState *state) {
    size_t after_public = offsetof(_PyThreadStateImpl, c_stack_refs) - sizeof(PyThreadState);
    return (struct _PyCStackRef **)((uintptr_t)state + _PyRuntime.debug_offsets.thread_state.size + after_public);
}
#endif

/* states.c */
extern const unsigned long no_thread_id;
bool state_is_lost(PyThreadState *state);
extern uint64_t newest_lost_state; /* 0 if there are none to empty */

#endif
