/* Our static types. PyType_Ready fills one with objects and a cache tag of the running interpreter, which are invalid
 * in the next one that an embedding program starts. So each type's definition is kept, and put back then. */
#include "runtime/runtime.h"

#define MAX_TYPES 16

static struct {
    PyTypeObject *type, definition;
} known[MAX_TYPES];
static size_t count;

int type_ready(PyTypeObject *type) {
    if (type->tp_flags & Py_TPFLAGS_READY) return 0;
    if (count == MAX_TYPES) return PyErr_SetString(PyExc_SystemError, "MAX_TYPES is too small"), -1;
    known[count].type = type;
    known[count++].definition = *type;
    return PyType_Ready(type);
}

int type_add(PyObject *module, PyTypeObject *type) {
    return type_ready(type) < 0 ? -1 : PyModule_AddType(module, type);
}

void types_forget_interpreter(void) {
    while (count) count--, *known[count].type = known[count].definition;
}
