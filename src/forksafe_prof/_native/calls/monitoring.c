/* From 3.12: hears of calls as a tool of sys.monitoring, beside any others. */
#include "calls/calls.h"

#if !HOOKS_ARE_PER_THREAD

#define TOOL_NAME "forksafe_prof"

/* Python sets 0, 1, 2 and 5 aside for a debugger, coverage, cProfile and an optimizer. */
static const int spare_tools[] = {4, 3};
static int tool = -1;
static const HookCallbacks *tracer;
static PyObject *monitoring;
static uintptr_t its_functions, their_size; /* the module's table of definitions */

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
    on_function_entry(args[0]);
    Py_RETURN_NONE;
}

CALLBACK(function_exit) {
    on_function_exit(args[0]);
    Py_RETURN_NONE;
}

static inline PyObject *callee_of(PyObject *const *args, size_t count) {
    if (!LIKELY(PyVectorcall_NARGS(count) == 4)) return Py_None;
    return PyMethod_Check(args[2]) ? PyMethod_GET_FUNCTION(args[2]) : args[2];
}

/* The program is about to take, free or change our number, and without us it would have been its own. */
static bool is_claim(const PyMethodDef *definition, PyObject *first) {
    int overflow, number = LOAD(tool);
    return number >= 0 && PyLong_Check(first) && PyLong_AsLongAndOverflow(first, &overflow) == number &&
           strncmp(definition->ml_name, "get_", 4) != 0;
}

CALLBACK(any_call) {
    PyObject *callee = callee_of(args, count);
    PyMethodDef *definition = definition_of(callee);
    if (!definition) Py_RETURN_NONE;
    if (!LIKELY((uintptr_t)definition - its_functions >= their_size) && is_claim(definition, args[3]))
        tracer->on_claim();
    else on_builtin_entry(definition, callee);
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
        PyObject *callback = !bit   ? NULL
                             : ours ? (PyObject *)PyObject_New(Callback, &CallbackType)
                                    : Py_NewRef(Py_None);
        if (callback && ours) ((Callback *)callback)->vectorcall = events[i].callback;
        bool done =
            callback && succeeded(PyObject_CallMethod(monitoring, "register_callback", "iOO", number, bit, callback));
        bits = done ? bits | PyLong_AsLong(bit) : -1;
        Py_XDECREF(callback);
        Py_XDECREF(bit);
    }
    Py_XDECREF(known);
    return bits;
}

int hook_interpreter(const HookCallbacks *callbacks) {
    tracer = callbacks;
    if (!monitoring) {
        PyObject *found = loaded_attribute("sys", "monitoring");
        PyModuleDef *module = found ? PyModule_GetDef(found) : NULL;
        if (!module || !module->m_methods || type_ready(&CallbackType) < 0) return PyErr_Clear(), 0;
        its_functions = (uintptr_t)module->m_methods;
        for (PyMethodDef *function = module->m_methods; function->ml_name; function++) their_size += sizeof *function;
        monitoring = found;
    }
    for (size_t i = 0; i < Py_ARRAY_LENGTH(spare_tools); i++) {
        if (!succeeded(PyObject_CallMethod(monitoring, "use_tool_id", "is", spare_tools[i], TOOL_NAME))) {
            PyErr_Clear();
            continue;
        }
        STORE(tool, spare_tools[i]);
        long bits = register_callbacks(spare_tools[i], true);
        return bits >= 0 && succeeded(PyObject_CallMethod(monitoring, "set_events", "il", spare_tools[i], bits)) ? 1
                                                                                                                 : -1;
    }
    return 0;
}

void hook_forget_interpreter(void) { monitoring = NULL, their_size = 0, tool = -1; }

Hooking hook_thread(PyThreadState *thread) { return ALREADY_OURS; }

static bool is_ours(int number) {
    PyObject *name = PyObject_CallMethod(monitoring, "get_tool", "i", number);
    bool ours = name && PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, TOOL_NAME) == 0;
    if (!succeeded(name)) PyErr_Clear();
    return ours;
}

/* No event tells of what C code, or a debugger's prompt, does to our number. The last look is for a stop meanwhile. */
bool hook_is_lost(void) {
    int number = LOAD(tool);
    return number >= 0 && !is_ours(number) && number == LOAD(tool);
}

void unhook_all(void) {
    int number = __atomic_exchange_n(&tool, -1, __ATOMIC_SEQ_CST);
    if (number < 0) return;
    /* Before 3.14, a number that the program has freed keeps its events, which only its holder can clear. */
    if (!is_ours(number) && (PY_VERSION_HEX >= 0x030E0000 ||
                             !succeeded(PyObject_CallMethod(monitoring, "use_tool_id", "is", number, TOOL_NAME))))
        return PyErr_Clear();
    if (!succeeded(PyObject_CallMethod(monitoring, "set_events", "ii", number, 0))) PyErr_Clear();
    if (register_callbacks(number, false) < 0) PyErr_Clear();
    if (!succeeded(PyObject_CallMethod(monitoring, "free_tool_id", "i", number))) PyErr_Clear();
}

#endif
