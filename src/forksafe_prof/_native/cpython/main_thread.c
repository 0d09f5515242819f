/* Which state is the main thread's, for a monitor that has none and so cannot ask. */
#include "cpython/cpython.h"

PyThreadState *main_thread_state;

bool main_thread_holds_gil(void) {
    return main_thread_takes_calls() && internals_gil_holder() == LOAD(main_thread_state);
}

/* The list has the newest first. */
bool main_thread_has_company(void) {
    return PyInterpreterState_ThreadHead(PyInterpreterState_Main()) != LOAD(main_thread_state) ||
           PyInterpreterState_Head() != PyInterpreterState_Main();
}

/* If another thread forked, some releases go on alerting the main thread that was left behind. And the forker's own
 * state is freed when its function returns. So in such a child the config thread does all the work. */
void main_thread_reset_in_child(ForkFacts fork) {
    if (!Py_IsInitialized() || PyGILState_GetThisThreadState() != main_thread_state) main_thread_state = NULL;
}

int main_thread_setup(PyObject *module) {
    PyThreadState *oldest = NULL;
    internals_lock_threads();
    for (PyThreadState *state = PyInterpreterState_ThreadHead(PyInterpreterState_Main()); state; state = state->next)
        oldest = state;
    main_thread_state = oldest && internals_is_main_state(oldest) ? oldest : NULL;
    internals_unlock_threads();
    return 0;
}
