/* Looks into modules that the program has imported. */
#include "cpython/cpython.h"

/* A module's global, if the program has imported that module. Never imports, and never leaves an error. */
PyObject *loaded_attribute(const char *module_name, const char *name) {
    PyObject *module = PyMapping_GetItemString(PyImport_GetModuleDict(), module_name);
    PyObject *found = module && PyModule_Check(module) ? PyMapping_GetItemString(PyModule_GetDict(module), name) : NULL;
    Py_XDECREF(module);
    PyErr_Clear();
    return found;
}
