/* Reads the interpreter's thread states, and knows which of them a fork from C has left without a thread. */
#include "cpython/private.h"

/* No thread has this id. It is not 0, which later patch releases of faulthandler take for a freed state: they would
 * stop there, and a crash would print none of the program's stacks. From 3.14 it also asks the C library for the
 * thread's name, which follows the id as a pointer. So this points to zeros, where the library finds no thread. */
static uint64_t no_thread[1024];
const unsigned long no_thread_id = (unsigned long)no_thread;

uint64_t newest_lost_state;
static uint64_t first_id; /* of the state of the process's first thread, which in a child is the forker; or 0 */

bool state_is_ready(PyThreadState *state) {
#if PY_VERSION_HEX >= 0x030C0000
    return state->_status.initialized;
#else
    return state->_initialized;
#endif
}

/* A new thread's id is 0 until it runs. */
bool state_has_thread(PyThreadState *state) { return state->thread_id && state->thread_id != no_thread_id; }

/* The kernel's id. After a fork from C, the forker's state still has the one from the parent. */
uint32_t state_thread_id(PyThreadState *state) {
    return state->id == first_id ? (uint32_t)getpid() : (uint32_t)state->native_thread_id;
}

/* Changes whenever a thread state is made. */
uint64_t states_newest(void) { return __atomic_load_n(&found.interpreter->threads.next_unique_id, __ATOMIC_RELAXED); }

bool state_is_lost(PyThreadState *state) { return state->id <= newest_lost_state && state->id != first_id; }

int states_setup(PyObject *module) {
    if (PyThread_get_thread_native_id() == (unsigned long)getpid()) first_id = PyThreadState_Get()->id;
    return 0;
}

void states_reset_in_child(ForkFacts fork) {
    if (!check_passed(CHECK_RUNTIME) || !Py_IsInitialized() || fork.is_late) return;
    PyThreadState *own = PyGILState_GetThisThreadState();
    first_id = own ? own->id : 0;
    newest_lost_state = fork.hooks_ran ? 0 : states_newest(); /* Python's own hooks remove them */
}

void states_forget_interpreter(void) { first_id = newest_lost_state = 0; }
