/* Stands in front of the few built-in functions that our threads have to make way for. */
#include "runtime/runtime.h"

/* It changes the module's table of definitions. So every reference to the function is covered, in every copy of the
 * module and every interpreter, whatever the program has put under its name. The code that was there is left in
 * `plain`. False if the module is not loaded, or has no such function with these flags. */
bool builtin_replace(const char *module_name, const char *name, int flags, PyCFunction replacement,
                     PyCFunction *plain) {
    if (*plain) return true;
    PyObject *module = PyMapping_GetItemString(PyImport_GetModuleDict(), module_name);
    PyModuleDef *definition = module && PyModule_Check(module) ? PyModule_GetDef(module) : NULL;
    Py_XDECREF(module);
    PyErr_Clear();
    for (PyMethodDef *function = definition ? definition->m_methods : NULL; function && function->ml_name; function++) {
        if (strcmp(function->ml_name, name) != 0 || function->ml_flags != flags) continue;
        *plain = function->ml_meth;
        writes_replace_builtin(function, replacement);
    }
    return *plain;
}
