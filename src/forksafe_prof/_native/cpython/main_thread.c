/* Which state is the main thread's, for a monitor that has none and so cannot ask. */
#include "cpython/private.h"

#define LONG_HANDLER_NS (1000 * MS_NS)

PyThreadState *main_thread_state;
uint64_t main_thread_in_handlers_ns;

/* Python runs no pending call inside another, and a signal handler may stay inside one of ours for ever. */
bool main_thread_is_in_long_handler(void) {
    uint64_t since_ns = LOAD(main_thread_in_handlers_ns);
    return since_ns && now_ns() >= since_ns + LONG_HANDLER_NS;
}

/* With no GIL, a thread that is attached and alone counts as holding it. The first state's memory is static. */
bool main_thread_holds_gil(void) {
    PyThreadState *state = LOAD(main_thread_state);
#ifdef Py_GIL_DISABLED
    if (state && LOAD(state->state) == _Py_THREAD_ATTACHED && !main_thread_has_company()) return true;
#endif
    return state && gil_holding_state() == state;
}

/* The lists have the newest first. The main interpreter's memory is static, so it can be read even after its end. */
bool main_thread_has_company(void) {
    return PyInterpreterState_ThreadHead(found.interpreter) != LOAD(main_thread_state) ||
           PyInterpreterState_Head() != found.interpreter;
}

/* If another thread forked, some releases go on alerting the main thread that was left behind. And the forker's own
 * state is freed when its function returns. So in such a child the config thread does all the work. */
void main_thread_reset_in_child(ForkFacts fork) {
    if (!Py_IsInitialized() || PyGILState_GetThisThreadState() != main_thread_state) main_thread_state = NULL;
}

/* Whether it is the interpreter's first state, and Python's main thread is still the one that made it. That may not be
 * so after a fork that came before our import. */
static bool is_main_state(PyThreadState *state) {
    if (state->id != 1 || state->thread_id != _PyRuntime.main_thread) return false;
    return (state == PyThreadState_Get()) == (PyThread_get_thread_native_id() == (unsigned long)getpid());
}

int main_thread_setup(PyObject *module) {
    if (!check_passed(CHECK_RUNTIME)) return 0;
    PyThreadState *oldest = NULL;
    writes_lock_thread_list();
    for (PyThreadState *state = PyInterpreterState_ThreadHead(found.interpreter); state; state = state->next)
        oldest = state;
    main_thread_state = oldest && is_main_state(oldest) ? oldest : NULL;
    writes_unlock_thread_list();
    return 0;
}
