/* Lets a variable be changed without breaking the row of strings that the kernel laid out at exec: the arguments, and
 * then the environment. setproctitle finds the arguments by walking back from environ[0], and a title has room for as
 * long as each entry of environ begins where the last one ended. setenv() points an entry elsewhere, so the title would
 * be lost or cut short. Instead the entry stays, with its name in lower case, and a new one is added at the end. */
#include "runtime/runtime.h"

#include <sys/auxv.h>
#include <unistd.h>

/* The kernel puts the name of the executable straight after the row. Other strings may be read-only. */
static bool is_from_exec(const char *entry) {
    return (uintptr_t)entry > (uintptr_t)program_invocation_name && (uintptr_t)entry < getauxval(AT_EXECFN);
}

static char *find_entry_from_exec(const char *name, const char *value) {
    size_t length = strlen(name);
    for (char **entry = environ; value && entry && *entry; entry++) {
        if (is_from_exec(*entry) && !strncmp(*entry, name, length) && (*entry)[length] == '=' &&
            !strcmp(*entry + length + 1, value))
            return *entry;
    }
    return NULL;
}

static bool parse_names(PyObject *args, const char **name, const char **alias) {
    if (!PyArg_ParseTuple(args, "ss", name, alias)) return false;
    if (strlen(*name) != strlen(*alias)) PyErr_SetString(PyExc_ValueError, "the names must be of one length");
    return !PyErr_Occurred();
}

static PyObject *move_variable_out(PyObject *module, PyObject *args) {
    const char *name, *alias;
    if (!parse_names(args, &name, &alias)) return NULL;
    char *entry = find_entry_from_exec(name, getenv(name));
    if (!entry) Py_RETURN_FALSE;
    size_t length = strlen(name);
    memcpy(entry, alias, length);
    if (setenv(name, entry + length + 1, 1) == 0) Py_RETURN_TRUE;
    memcpy(entry, name, length);
    Py_RETURN_FALSE;
}

static PyObject *move_variable_back(PyObject *module, PyObject *args) {
    const char *name, *alias;
    if (!parse_names(args, &name, &alias)) return NULL;
    char *entry = find_entry_from_exec(alias, getenv(name));
    unsetenv(entry ? name : alias);
    if (entry) memcpy(entry, name, strlen(name));
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"move_variable_out", move_variable_out, METH_VARARGS, NULL},
    {"move_variable_back", move_variable_back, METH_VARARGS, NULL},
    {NULL},
};

int environment_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
