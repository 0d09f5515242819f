/* What the shipped C files call outside themselves, passed on to methods of world.py's World; and the module that
 * stands in for `core`. A function that is not defined here does nothing and returns 0: see build.py. */
#include "monitor/monitor.h"
#include "sample/sampler.h"

static PyObject *world, *on_switch_point;
static uint64_t clock_now_ns;
uint64_t clock_offset_ns;

/* An error never comes back here: World ends the schedule, and leaves this thread where it is. */
static uint64_t finish(PyObject *result) {
    if (!result) PyErr_Print(), abort();
    uint64_t number = result == Py_None ? 0 : PyLong_AsUnsignedLongLong(result);
    Py_DECREF(result);
    return number;
}

static uint64_t call(const char *name, uint64_t first, uint64_t second, int count) {
    return finish(PyObject_CallFunction(world, count == 0 ? "s" : count == 1 ? "sK" : "sKK", name, first, second));
}

#define PASS_ON() call(__func__, 0, 0, 0)
#define PASS_ON_1(first) call(__func__, (uint64_t)(first), 0, 1)
#define PASS_ON_2(first, second) call(__func__, (uint64_t)(first), (uint64_t)(second), 2)

void switch_point(const char *site) { finish(PyObject_CallFunction(on_switch_point, "s", site)); }

/* The kernel */

int read_clock(struct timespec *now) { return *now = to_timespec(clock_now_ns), 0; }

void futex_wait(uint32_t *word, uint32_t seen, uint64_t deadline_ns) {
    switch_point("kernel futex_wait");
    if (*word == seen) PASS_ON_2(word, deadline_ns);
}

void futex_wake(uint32_t *word) { PASS_ON_1(word); }

int poll_pipe(struct pollfd *fds, const struct timespec *timeout) {
    fds[1].revents = PASS_ON_1(timeout->tv_sec * 1000 * MS_NS + timeout->tv_nsec) ? POLLIN : 0;
    return fds[1].revents != 0;
}

ssize_t read_pipe(void) { return PASS_ON(); }
ssize_t write_pipe(void) { return PASS_ON(); }
bool descriptor_is_ours(const Descriptor *descriptor) { return true; }

static void *(*thread_main)(void *);

int os_thread_create(void *(*main)(void *), void *argument) {
    thread_main = main;
    return PASS_ON_1((Thread *)argument - threads);
}

bool os_thread_exists(uint32_t id) { return PASS_ON_1(id); }
void os_thread_pause(unsigned tries) { PASS_ON(); }
uint32_t thread_id(void) { return PASS_ON(); }
unsigned long thread_key(void) { return thread_id(); }

/* The interpreter */

static PendingCall pending_call;

bool main_thread_has_company(void) { return true; }
bool door_is_closed(void) { return PASS_ON(); }
PyThreadState *door_enter(void) { return door_is_closed() ? NULL : PyThreadState_Get(); }
bool door_add_pending_call(PendingCall added) { return pending_call = added, PASS_ON(); }

PyObject *ask_quietly(PyObject *function, PyObject *const *args, Py_ssize_t count) {
    return PyLong_FromUnsignedLongLong(PASS_ON());
}

/* The monitor's duties */

static Recorder *no_recorders[2];
Recorder **active_recorder = no_recorders;

void pause_main_thread(void) {}
void pause_end(void) {}
int zmtp_descriptor(void) { return 0; }
bool client_is_listening(void) { return PASS_ON(); }
uint64_t client_serve(void) { return PASS_ON(), NEVER_NS; }
uint64_t captures_due_ns(void) { return NEVER_NS; }
void captures_set_going(void) { PASS_ON(); }
void captures_forget(bool may_free) { PASS_ON(); }

/* The sampler's duties. Each feed has a number, which is its `since_ns` or `keep_ns`, and its Sampler. */

static ControlHeader endless = {.end_ns = NEVER_NS};
static Control controls[16];
PyTypeObject RingType = {PyVarObject_HEAD_INIT(NULL, 0).tp_name = "Ring", .tp_new = PyType_GenericNew};

void writer_init(SegmentWriter *writer, Control *control, const char *path_prefix, SegmentHeader owner) {
    writer->control = control;
}

Control *control_keep(Control *control) { return PASS_ON_1(control - controls), control; }
void control_release(Control *control) { PASS_ON_1(control - controls); }
RingFile *ring_file_of(PyObject *ring) { return (RingFile *)PASS_ON(); }
void ring_file_release(RingFile *file) { PASS_ON_1(file); }

Sampler *sampler_new(SampleSink sink, uint64_t period_ns, uint64_t since_ns, uint64_t keep_ns) {
    return (Sampler *)PASS_ON_1(keep_ns ? keep_ns : since_ns);
}

/* No sample is ever due, so that no timer hides a lost wake-up. */
uint64_t sampler_run(Sampler *sampler) { return PASS_ON_1(sampler), NEVER_NS; }
void sampler_end(Sampler *sampler, uint64_t end_ns) { PASS_ON_1(sampler); }
void sampler_wait(uint32_t *word, uint32_t seen, uint64_t deadline_ns) { futex_wait(word, seen, deadline_ns); }
void sampler_wake(uint32_t *word) { futex_wake(word); }

/* Tells World who is in which place. */

static void (*shipped_runs[THREAD_COUNT])(void);

static void run_watched(int place) {
    call("enter_place", place, 0, 1);
    shipped_runs[place]();
    call("leave_place", place, 0, 1);
}

static void run_monitor(void) { run_watched(MONITOR_THREAD); }
static void run_config(void) { run_watched(CONFIG_THREAD); }
static void run_sampler(void) { run_watched(SAMPLER_THREAD); }

static void watch(int place, void (*run)(void)) {
    shipped_runs[place] = threads[place].run;
    threads[place].run = run;
}

/* What World calls, besides the shipped bindings */

#define FUNCTION(name) static PyObject *name(PyObject *module, PyObject *argument)
#define NUMBER PyLong_AsUnsignedLongLong(argument)
#define NONE Py_NewRef(Py_None)

FUNCTION(set_world) { return world = Py_NewRef(argument), NONE; }
FUNCTION(set_switch_point) { return on_switch_point = Py_NewRef(argument), NONE; }
FUNCTION(set_clock) { return clock_now_ns = NUMBER, NONE; }
FUNCTION(run_thread) { return thread_main(&threads[NUMBER]), NONE; }
FUNCTION(wake_thread) { return thread_wake(&threads[NUMBER]), NONE; }
FUNCTION(run_pending_call) { return pending_call(), NONE; }
FUNCTION(ask_for_work) { return PyLong_FromLong(work_ask(true)); }
FUNCTION(is_work_done) { return PyBool_FromLong(work_is_done(NUMBER)); }
FUNCTION(end_capture) { return sampling_end_capture(), NONE; }

FUNCTION(begin_capture) {
    Payload facts;
    payload_init(&facts);
    controls[NUMBER].header = &endless;
    return PyLong_FromLong(sampling_begin_capture(&controls[NUMBER], "", (SegmentHeader){0}, &facts, 1, NUMBER));
}

static PyMethodDef functions[] = {
    {"set_world", set_world, METH_O},
    {"set_switch_point", set_switch_point, METH_O},
    {"set_clock", set_clock, METH_O},
    {"run_thread", run_thread, METH_O},
    {"wake_thread", wake_thread, METH_O},
    {"run_pending_call", run_pending_call, METH_NOARGS},
    {"ask_for_work", ask_for_work, METH_NOARGS},
    {"is_work_done", is_work_done, METH_O},
    {"end_capture", end_capture, METH_NOARGS},
    {"begin_capture", begin_capture, METH_O},
    {NULL},
};

static int add_memory(PyObject *module, const char *name, char *begin, char *end) {
    return PyModule_AddObject(module, name, PyMemoryView_FromMemory(begin, end - begin, PyBUF_WRITE));
}

static int exec_module(PyObject *module) {
    extern char statics_begin[], statics_end[], __start_per_thread[], __stop_per_thread[];
    if (futex_event_setup(module) || thread_bindings_setup(module) || work_setup(module) || sampling_setup(module) ||
        monitor_setup(module) || monitor_bindings_setup(module) || PyModule_AddType(module, &RingType))
        return -1;
    main_thread_state = PyThreadState_Get();
    watch(MONITOR_THREAD, run_monitor);
    watch(CONFIG_THREAD, run_config);
    watch(SAMPLER_THREAD, run_sampler);
    if (add_memory(module, "statics", statics_begin, statics_end)) return -1;
    return add_memory(module, "per_thread", __start_per_thread, __stop_per_thread);
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, exec_module},
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "scheduled_core", .m_methods = functions, .m_slots = slots};

PyMODINIT_FUNC PyInit_scheduled_core(void) { return PyModuleDef_Init(&definition); }
