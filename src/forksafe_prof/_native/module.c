/* The extension module: puts the parts together. */
#include "native.h"

#ifdef Py_GIL_DISABLED
PyMutex state_mutex;
#endif

static int exec_module(PyObject *module) {
    if (PyInterpreterState_Get() != PyInterpreterState_Main()) {
        PyErr_SetString(PyExc_ImportError, "forksafe_prof works in the main interpreter only");
        return -1;
    }
    int (*const parts[])(PyObject *) = {
        call_tracer_setup,
        internals_setup, futex_event_setup,     descriptor_setup, files_setup, door_setup,  background_thread_setup,
        gpu_setup,
        control_setup,   recorder_setup, span_setup,       marks_setup, hooks_setup, shield_setup,
        wrapper_setup,   encode_setup,   allocators_setup,
    };
    for (size_t i = 0; i < Py_ARRAY_LENGTH(parts); i++) {
        if (parts[i](module) < 0) return -1;
    }
    return 0;
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, exec_module},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "forksafe_prof._native.core",
    .m_doc = "The native half of the runtime. core.pyi describes it.",
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit_core(void) { return PyModuleDef_Init(&definition); }
