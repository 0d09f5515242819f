/* The lock behind LOCK_STATE. It exists only on free-threaded builds. */
#include "runtime/runtime.h"

#ifdef Py_GIL_DISABLED
PyMutex state_mutex;
#endif

/* A thread that held it at the fork does not exist in the child. */
void state_lock_reset_in_child(ForkFacts fork) {
#ifdef Py_GIL_DISABLED
    state_mutex = (PyMutex){0};
#endif
}
