/* From 3.12: hears of calls as a tool of sys.monitoring, beside any others. */
#include "calls.h"

#if !HOOKS_ARE_PER_THREAD

/* Python sets 0, 1, 2 and 5 aside for a debugger, coverage, cProfile and an optimizer. */
static const int spare_tools[] = {4, 3};
static int tool = -1;
static PyObject *monitoring;
static PyMethodDef *use_tool_id;

/* Not a built-in function, whose call could fail at the recursion limit. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
} Callback;

static PyTypeObject CallbackType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "forksafe_prof._native.core.Callback",
    .tp_basicsize = sizeof(Callback),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Callback, vectorcall),
    .tp_call = PyVectorcall_Call,
};

#define CALLBACK(name) static PyObject *name(PyObject *self, PyObject *const *args, size_t count, PyObject *keys)

CALLBACK(function_entry) {
    on_function_entry();
    Py_RETURN_NONE;
}

CALLBACK(function_exit) {
    on_function_exit();
    Py_RETURN_NONE;
}

static inline PyObject *callee_of(PyObject *const *args, size_t count) {
    if (!LIKELY(PyVectorcall_NARGS(count) == 4)) return Py_None;
    return PyMethod_Check(args[2]) ? PyMethod_GET_FUNCTION(args[2]) : args[2];
}

CALLBACK(any_call) {
    PyObject *callee = callee_of(args, count);
    PyMethodDef *definition = definition_of(callee);
    if (!definition) Py_RETURN_NONE;
    int overflow;
    /* The host is about to ask for our number, and would have got it. */
    if (!LIKELY(definition != use_tool_id) && PyLong_Check(args[3]) && PyLong_AsLongAndOverflow(args[3], &overflow) == LOAD(tool))
        tracer_give_way();
    else
        on_builtin_entry(definition, callee);
    Py_RETURN_NONE;
}

CALLBACK(builtin_exit) {
    PyObject *callee = callee_of(args, count);
    PyMethodDef *definition = definition_of(callee);
    if (definition) on_builtin_exit(definition, callee);
    Py_RETURN_NONE;
}

static const struct {
    const char *name;
    vectorcallfunc callback;
} events[] = {
    {"PY_START", function_entry}, {"PY_RESUME", function_entry}, {"PY_THROW", function_entry},
    {"PY_RETURN", function_exit}, {"PY_YIELD", function_exit},   {"PY_UNWIND", function_exit},
    {"CALL", any_call},           {"C_RETURN", builtin_exit},    {"C_RAISE", builtin_exit},
};

static bool succeeded(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

/* Returns the events' bits, or -1. */
static long register_callbacks(int number, bool ours) {
    PyObject *known = PyObject_GetAttrString(monitoring, "events");
    long bits = known ? 0 : -1;
    for (size_t i = 0; bits >= 0 && i < Py_ARRAY_LENGTH(events); i++) {
        PyObject *bit = PyObject_GetAttrString(known, events[i].name);
        PyObject *callback = !bit ? NULL : ours ? (PyObject *)PyObject_New(Callback, &CallbackType) : Py_NewRef(Py_None);
        if (callback && ours) ((Callback *)callback)->vectorcall = events[i].callback;
        bool done = callback && succeeded(PyObject_CallMethod(monitoring, "register_callback", "iOO", number, bit, callback));
        bits = done ? bits | PyLong_AsLong(bit) : -1;
        Py_XDECREF(callback);
        Py_XDECREF(bit);
    }
    Py_XDECREF(known);
    return bits;
}

int hook_interpreter(void) {
    if (!monitoring) {
        PyObject *found = loaded_attribute("sys", "monitoring");
        PyObject *function = found ? PyObject_GetAttrString(found, "use_tool_id") : NULL;
        if (!function || PyType_Ready(&CallbackType) < 0) return PyErr_Clear(), 0;
        use_tool_id = definition_of(function);
        monitoring = found;
        Py_DECREF(function);
    }
    for (size_t i = 0; i < Py_ARRAY_LENGTH(spare_tools); i++) {
        if (!succeeded(PyObject_CallMethod(monitoring, "use_tool_id", "is", spare_tools[i], "forksafe_prof"))) {
            PyErr_Clear();
            continue;
        }
        STORE(tool, spare_tools[i]);
        long bits = register_callbacks(spare_tools[i], true);
        return bits >= 0 && succeeded(PyObject_CallMethod(monitoring, "set_events", "il", spare_tools[i], bits)) ? 1 : -1;
    }
    return 0;
}

Hooking hook_thread(PyThreadState *thread) { return ALREADY_OURS; }

void unhook_all(void) {
    int number = __atomic_exchange_n(&tool, -1, __ATOMIC_SEQ_CST);
    if (number < 0) return;
    if (!succeeded(PyObject_CallMethod(monitoring, "set_events", "ii", number, 0))) PyErr_Clear();
    if (register_callbacks(number, false) < 0) PyErr_Clear();
    if (!succeeded(PyObject_CallMethod(monitoring, "free_tool_id", "i", number))) PyErr_Clear();
}

#endif
