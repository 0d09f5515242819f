/* Checks at import that the running Python is laid out as our headers said, since a patch release may move a field.
 * Each check holds private fields against public values, and follows no pointer that it has not confirmed. */
#include "cpython/private.h"

#if PY_VERSION_HEX >= 0x030E0000
#include "internal/pycore_ceval_state.h"
#endif

#include "cpython/reader_parts.h"

#define BIT(check) (1u << (check))
#define EVERY_CHECK (BIT(CHECK_COUNT) - 1)
#define OTHER_LAYOUT(what) \
    "this Python keeps " what " elsewhere than the one that forksafe-prof was built for; reinstall it from source"

static unsigned passed;

static const char *const faults[CHECK_COUNT] = {
    [CHECK_RUNTIME] = OTHER_LAYOUT("its threads and signals"),
    [CHECK_HOOK_LISTS] = OTHER_LAYOUT("its fork hooks"),
    [CHECK_GIL] = OTHER_LAYOUT("its GIL"),
    [CHECK_GC] = OTHER_LAYOUT("its garbage collector's counts"),
    [CHECK_FRAMES] = OTHER_LAYOUT("its frames"),
    [CHECK_TRACEMALLOC] = "_tracemalloc is not the module that forksafe-prof was built for",
};

/* A feature needs the check of every write that protects the program from it. */
static const struct {
    const char *name, *loss;
    unsigned needs;
} features[FEATURE_COUNT] = {
    /* Fork hooks and pending calls run our Python on the program's threads, where it could swallow a Ctrl-C. */
    [FEATURE_ARMING] = {"arming", "nothing is recorded",
                        BIT(CHECK_RUNTIME) | BIT(CHECK_HOOK_LISTS) | (BREAKER_IS_SHARED ? BIT(CHECK_GIL) : 0)},
    /* A thread of ours in the interpreter could be left waiting for the GIL in a child, wait for a lost thread, run
     * the program's finalizers, or allocate while tracemalloc swaps the allocators. */
    [FEATURE_ENTERING] = {"config-thread", "captures and settings wait for the main thread, except for samples",
                          EVERY_CHECK},
    [FEATURE_CALLS] = {"calls", "exact calls are off", BIT(CHECK_RUNTIME) | BIT(CHECK_FRAMES)},
};

bool check_passed(Check check) { return LOAD(passed) & BIT(check); }

void check_fail(Check check) { __atomic_and_fetch(&passed, ~BIT(check), __ATOMIC_SEQ_CST); }

const char *feature_fault(Feature feature) {
    unsigned lacking = features[feature].needs & ~LOAD(passed);
    return lacking ? faults[__builtin_ctz(lacking)] : NULL;
}

/* The result of a function that takes no arguments, or NULL. */
static PyObject *ask(const char *module_name, const char *function) {
    PyObject *module = PyImport_ImportModule(module_name);
    PyObject *result = module ? PyObject_CallMethod(module, function, NULL) : NULL;
    Py_XDECREF(module);
    PyErr_Clear();
    return result;
}

/* The list of threads with its lock and `main_thread`, a thread's state, and the eval loop's state. */
static bool runtime_agrees(void) {
    PyThreadState *own = PyThreadState_Get();
    PyInterpreterState *interpreter = found.interpreter;
#if PY_VERSION_HEX >= 0x030D0000
    if (interpreter->ceval.pending.max != MAXPENDINGCALLS) return false;
#endif
    return own->id == PyThreadState_GetID(own) && own->interp == interpreter &&
           _PyRuntime.interpreters.main == interpreter &&
           interpreter->runtime == &_PyRuntime && /* the field after the list */
           interpreter->ceval.recursion_limit == Py_GetRecursionLimit();
}

/* The state of the warnings comes straight after the lists. Only a free-threaded child writes to them. */
static bool hook_lists_agree(void) {
#ifdef Py_GIL_DISABLED
    PyObject *action = loaded_attribute("_warnings", "_defaultaction");
    PyObject *registry = loaded_attribute("_warnings", "_onceregistry");
    bool agree = (action && action == found.interpreter->warnings.default_action) ||
                 (registry && registry == found.interpreter->warnings.once_registry);
    Py_XDECREF(action);
    Py_XDECREF(registry);
    return agree;
#else
    return true;
#endif
}

/* `_gil` moved after 3.14.0, so from 3.13 the interpreter's own table of offsets confirms the pointer to it. */
static struct _gil_runtime_state *locate_gil(void) {
#if PY_VERSION_HEX >= 0x030D0000
    uintptr_t expected = (uintptr_t)found.interpreter + _PyRuntime.debug_offsets.interpreter_state.gil_runtime_state;
    return (uintptr_t)found.interpreter->ceval.gil == expected ? found.interpreter->ceval.gil : NULL;
#elif PY_VERSION_HEX >= 0x030C0000
    return found.interpreter->ceval.gil == &found.interpreter->_gil ? found.interpreter->ceval.gil : NULL;
#else
    return &_PyRuntime.ceval.gil;
#endif
}

static bool gil_agrees(void) {
    PyObject *interval = ask("sys", "getswitchinterval");
    double interval_us = interval && PyFloat_Check(interval) ? PyFloat_AS_DOUBLE(interval) * 1e6 : -1;
    Py_XDECREF(interval);
    if (!found.gil || fabs(interval_us - (double)found.gil->interval) > 0.5) return false;
    return !gil_is_in_use() || gil_holding_state() == PyThreadState_Get(); /* an import may turn it on later */
}

static struct gc_generation *find_young_objects(void) {
    /* The field's name changes between patch releases; its place, after `debug`, does not. */
    struct gc_generation *young = _Py_ALIGN_UP(&found.interpreter->gc.debug + 1, _Alignof(struct gc_generation));
    PyObject *thresholds = ask("gc", "get_threshold");
    int first, second, third;
    bool agrees = thresholds && PyArg_ParseTuple(thresholds, "iii", &first, &second, &third) &&
                  young[0].threshold == first && young[1].threshold == second &&
                  found.interpreter->gc.enabled == PyGC_IsEnabled();
    Py_XDECREF(thresholds);
    PyErr_Clear();
    return agrees ? young : NULL;
}

static bool frames_agree(void) {
    PyFrameObject *top = PyEval_GetFrame();
#ifdef Py_GIL_DISABLED
    /* The list of references lives on the C stack. The fields on either side of it point elsewhere, or are small. */
    uintptr_t references = (uintptr_t)*stack_references_of(PyThreadState_Get());
    if (references && references - (uintptr_t)__builtin_frame_address(0) > 64 << 20) return false;
#endif
    return top && top->f_frame->frame_obj == top && top->f_frame->owner == FRAME_OWNED_BY_THREAD;
}

#ifdef Py_GIL_DISABLED
/* It moved after 3.14.0, with all that follows the eval loop's state. So look for a pointer that moved with it. Only
 * the note of a fork reads it, and believes it only if it names the forking thread. */
static struct _stoptheworld_state *find_world(void) {
    for (size_t shift = 0; shift <= 512; shift += sizeof(void *)) {
        if (*(void **)((uintptr_t)&_PyRuntime.gilstate.autoInterpreterState + shift) == found.interpreter)
            return (struct _stoptheworld_state *)((uintptr_t)&_PyRuntime.stoptheworld + shift);
    }
    return NULL;
}
#endif

static void run_checks(void) {
    found.interpreter = PyInterpreterState_Main();
    unsigned results = BIT(CHECK_TRACEMALLOC); /* allocators.c makes that one */
    if (runtime_agrees()) results |= BIT(CHECK_RUNTIME);
    if (hook_lists_agree()) results |= BIT(CHECK_HOOK_LISTS);
    found.gil = locate_gil();
    if (gil_agrees()) results |= BIT(CHECK_GIL);
    else found.gil = NULL;
    if ((found.young_objects = find_young_objects())) results |= BIT(CHECK_GC);
    if (frames_agree()) results |= BIT(CHECK_FRAMES);
#ifdef Py_GIL_DISABLED
    found.world = find_world();
#endif
    STORE(passed, results);
}

static bool add_fault(PyObject *faults_by_name, const char *name, const char *loss, const char *fault) {
    PyObject *message = fault ? PyUnicode_FromFormat("%s: %s", loss, fault) : NULL;
    bool is_added = !fault || (message && PyDict_SetItemString(faults_by_name, name, message) == 0);
    Py_XDECREF(message);
    return is_added;
}

static PyObject *features_off(PyObject *module, PyObject *unused) {
    PyObject *result = PyDict_New();
    for (Feature feature = 0; result && feature < FEATURE_COUNT; feature++) {
        if (!add_fault(result, features[feature].name, features[feature].loss, feature_fault(feature)))
            Py_CLEAR(result);
    }
    if (result && !add_fault(result, "stacks", "no stack can be read", layout_fault)) Py_CLEAR(result);
    return result;
}

static PyObject *try_reader(PyObject *module, PyObject *unused) {
    Reader *reader = reader_new(getpid());
    if (!reader) return PyErr_NoMemory();
    reader_enter_thread(reader, false);
    PyObject *fault = Py_BuildValue("z", reader_fault(reader));
    reader_free(reader);
    return fault;
}

static PyMethodDef functions[] = {
    {"try_reader", try_reader, METH_NOARGS, NULL},
    {"features_off", features_off, METH_NOARGS, NULL},
    {NULL},
};

int checks_setup(PyObject *module) {
    if (!found.interpreter) run_checks(); /* a second import must not turn off a protection that is in use */
    return PyModule_AddFunctions(module, functions);
}
