/* A hook that the program sets would hear sys.setprofile() return, only because we heard it being called, and the
 * `profile` module raises at that. So each such call is led through here, and its return is held back. */
#include "calls/calls.h"

PyObject *setprofile;
static PyMethodDef *plain, detour;
static __thread bool is_awaited;
static __thread Py_tracefunc hook_of_program;

static int skip_return(PyObject *object, PyFrameObject *frame, int what, PyObject *argument) {
    writes_set_profile_hook(PyThreadState_Get(), hook_of_program);
    return what == PyTrace_C_RETURN ? 0 : hook_of_program(object, frame, what, argument);
}

static PyObject *set_quietly(PyObject *module, PyObject *function) {
    bool was_awaited = is_awaited;
    setprofile_end_detour();
    PyObject *result = plain->ml_meth(module, function);
    PyThreadState *thread = PyThreadState_Get();
    if (result && was_awaited && function != Py_None) {
        hook_of_program = thread->c_profilefunc;
        writes_set_profile_hook(thread, skip_return);
    }
    return result;
}

/* For one call only, since a built-in function's hash comes from its definition. */
void setprofile_begin_detour(void) {
    is_awaited = !PyThreadState_Get()->c_profileobj;
    if (is_awaited) writes_redirect_builtin(setprofile, &detour);
}

void setprofile_end_detour(void) {
    is_awaited = false;
    writes_redirect_builtin(setprofile, plain);
}

/* False if the program has replaced it. */
bool setprofile_find(void) {
    PyObject *function = setprofile ? NULL : loaded_attribute("sys", "setprofile");
    if (function && PyCFunction_CheckExact(function) && PyCFunction_GET_FLAGS(function) == METH_O) {
        plain = definition_of(function);
        detour = *plain;
        detour.ml_meth = set_quietly;
        setprofile = Py_NewRef(function);
    }
    Py_XDECREF(function);
    return setprofile;
}
