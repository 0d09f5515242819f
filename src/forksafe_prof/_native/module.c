/* The extension module, and the one table of its parts. */
#include "calls/calls.h"
#include "cpython/reader.h"
#include "cupti/cupti.h"
#include "encode/encode.h"
#include "monitor/monitor.h"
#include "sample/sampler.h"

/* Each kind of callback is called from the first row to the last; runtime.h says when. A part that keeps state has
 * its reset here, unless the state is harmless in a child or is checked against process_key() before each use. */
static const Part table[] = {
    {.setup = clock_setup, .reset_in_child = clock_reset_in_child}, /* first, since any other may read the clock */
    {.setup = checks_setup},
    {.setup = states_setup, .reset_in_child = states_reset_in_child, .forget_interpreter = states_forget_interpreter},
    {.reset_in_child = writes_reset_in_child},
    {.setup = reader_setup, .reset_in_child = reader_reset_in_child},
    {.setup = main_thread_setup, .reset_in_child = main_thread_reset_in_child},

    {.setup = process_key_setup},
    {.forget_interpreter = types_forget_interpreter},
    {.reset_in_child = state_lock_reset_in_child},
    {.reset_in_child = os_thread_reset_in_child},
    {.setup = futex_event_setup},
    {.setup = thread_bindings_setup, .reset_in_child = threads_reset_in_child},
    {.setup = files_setup},
    {.setup = environment_setup},
    {.setup = door_setup, .reset_in_child = door_reset_in_child},
    {.setup = shield_setup, .forget_interpreter = shield_forget_interpreter},
    {.setup = wrapper_setup},
    {.setup = work_setup, .reset_in_child = work_reset_in_child, .forget_interpreter = work_forget_interpreter},
    {.reset_in_child = pause_reset_in_child, .forget_interpreter = pause_forget_interpreter},
    {.forget_interpreter = fork_forget_interpreter},
    {.setup = namespaces_setup, .forget_interpreter = namespaces_forget_interpreter},

    {.setup = disk_setup},
    {.setup = mapped_file_setup},
    {.setup = control_setup},
    {.setup = active_setup, .reset_in_child = active_reset_in_child},
    {.setup = ring_setup, .forget_interpreter = ring_forget_interpreter},
    {.setup = ring_sweep_setup},
    {.setup = recorder_setup, .forget_interpreter = recorder_forget_interpreter},
    /* The current step is replayed before the open spans, which can fill all the room that a ring has for it. */
    {.setup = marks_setup,
     .reset_in_child = marks_reset_in_child,
     .replay = marks_replay,
     .forget_interpreter = marks_forget_interpreter},
    {.setup = span_setup,
     .reset_in_child = spans_reset_in_child,
     .replay = spans_replay,
     .forget_interpreter = spans_forget_interpreter},
    {.forget_interpreter = bound_forget_interpreter},

    {.setup = sampling_setup, .reset_in_child = sampler_reset_in_child, .rebuild_in_child = sampling_rebuild_in_child},
    {.setup = greenlets_setup, .forget_interpreter = greenlets_forget_interpreter},
    {.prepare_fork = stacks_note_fork, .reset_in_child = stacks_reset_in_child},

    {.setup = monitor_setup, .reset_in_child = monitor_reset_in_child, .rebuild_in_child = monitor_rebuild_in_child},
    {.setup = monitor_bindings_setup},

    {.setup = call_tracer_setup, .forget_interpreter = call_tracer_forget_interpreter},
    {.setup = gpu_setup,
     .prepare_fork = session_prepare_fork,
     .reset_in_child = session_reset_in_child,
     .forget_interpreter = gpu_forget_interpreter},

    {.setup = short_events_setup},
    {.setup = encode_setup},
    {.setup = encode_json_setup},
    {.setup = encode_proto_setup},

    {.forget_interpreter = door_forget_interpreter}, /* our threads may enter only once the rest have forgotten */
    {.setup = allocators_setup}, /* last, since it changes tracemalloc, which a failed import should leave alone */
};

#define MODULE_NAME "forksafe_prof._native.core"

/* Our exit handler has done this already, unless the program removed it or armed too late for it. */
static void on_interpreter_end(PyObject *capsule) { door_close(); }

/* An embedding program may finalise Python and start it again, and this library then stays loaded with all its
 * variables. An entry in the interpreter's own dictionary tells that from a second import into the same one. */
static int notice_new_interpreter(void) {
    PyObject *entries = PyInterpreterState_GetDict(PyInterpreterState_Main());
    if (!entries) return PyErr_NoMemory(), -1;
    if (PyDict_GetItemString(entries, MODULE_NAME)) return 0;
    CALL_PARTS(forget_interpreter); /* there are none before the first set-up */
    PyObject *entry = PyCapsule_New((void *)table, MODULE_NAME, on_interpreter_end);
    int status = entry ? PyDict_SetItemString(entries, MODULE_NAME, entry) : -1;
    Py_XDECREF(entry);
    return status;
}

static int exec_module(PyObject *module) {
    if (PyInterpreterState_Get() != PyInterpreterState_Main()) {
        PyErr_SetString(PyExc_ImportError, "forksafe_prof works in the main interpreter only");
        return -1;
    }
    if (notice_new_interpreter() < 0 || parts_setup(table, Py_ARRAY_LENGTH(table), module) < 0) return -1;
    return fork_setup(module); /* last: from here on, a fork by any thread calls every part */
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
    .m_name = MODULE_NAME,
    .m_doc = "The native half of the runtime. core.pyi describes it.",
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit_core(void) { return PyModuleDef_Init(&definition); }
