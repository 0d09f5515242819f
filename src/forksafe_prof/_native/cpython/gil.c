/* Reads who holds the main interpreter's GIL. */
#include "cpython/private.h"

bool gil_is_in_use(void) {
#ifdef Py_GIL_DISABLED
    return found.gil && LOAD(found.gil->enabled);
#else
    return true;
#endif
}

/* To compare, not to follow: it may be freed at any moment. NULL if nobody holds it, or CHECK_GIL failed. */
PyThreadState *gil_holding_state(void) {
    const struct _gil_runtime_state *gil = found.gil;
    if (!gil || !gil_is_in_use()) return NULL;
#if PY_VERSION_HEX >= 0x030D0000
    return LOAD(gil->locked) == 1 ? LOAD(gil->last_holder) : NULL;
#else
    return LOAD(gil->locked._value) == 1 ? (PyThreadState *)LOAD(gil->last_holder._value) : NULL;
#endif
}
