/* Gets the worker's Python code run, for a monitor that cannot run it.
 *
 * The main thread does it, from a pending call. If that thread is blocked and the work cannot wait for it, the config
 * thread enters the interpreter, does it once, and ends. Both use the config thread's place, so a fork waits for
 * either. */
#include "runtime/runtime.h"

#include <unistd.h>

#define MAIN_THREAD_NS (5 * MS_NS) /* how long the main thread has to take the work */
#define LONGEST_RETRY_NS (250 * MS_NS)
#define IDLE_CPU_NS (2 * MS_NS) /* a process that has used less is taken for idle; our own threads use some */

static Thread *const monitor = &threads[MONITOR_THREAD], *const config = &threads[CONFIG_THREAD];

uint64_t work_wait_ns;
static PyObject *callback; /* for the life of the interpreter. It returns when to call it again. */
static bool is_queued; /* our pending call has yet to run */

/* Any thread raises the first three, and the thread that does the work clears them before it begins. */
static struct {
    bool is_asked, is_urgent;
    uint64_t due_ns;
    uint32_t begun, done;
    uint64_t process_cpu_ns, main_cpu_ns; /* when it was last done */
    uint64_t waiting_ns; /* the monitor's: since when it has been waiting for `begun` to change */
    uint32_t waiting_for;
    uint64_t given_up_ns; /* the main thread's: when the config thread's run began that it last waited for in vain */
} work = {.due_ns = NEVER_NS};

static uint64_t main_cpu_ns(void) { return clock_ns((clockid_t)(~(unsigned)getpid() << 3 | 6)); }

static void call_by(uint64_t due_ns) {
    for (uint64_t seen; due_ns < (seen = LOAD(work.due_ns)) && !SWAP_IF(work.due_ns, seen, due_ns);) continue;
}

static void do_work(void) {
    STORE(config->is_wanted, false);
    STORE(work.is_asked, false);
    bool was_urgent = __atomic_exchange_n(&work.is_urgent, false, __ATOMIC_SEQ_CST);
    STORE(work.due_ns, NEVER_NS);
    uint32_t number = ADD(work.begun, 1);
    PyObject *due = callback ? ask_quietly(callback, NULL, 0) : NULL;
    uint64_t due_ns = due ? PyLong_AsUnsignedLongLong(due) : now_ns() + LONGEST_RETRY_NS;
    PyErr_Clear();
    Py_XDECREF(due);
    if (due_ns) {
        call_by(Py_MIN(due_ns, NEVER_NS));
        STORE(work.process_cpu_ns, clock_ns(CLOCK_PROCESS_CPUTIME_ID));
        STORE(work.main_cpu_ns, main_cpu_ns());
        STORE(work.done, number);
        thread_wake(monitor);
    } else { /* a call of the program's was under way. The monitor tries again when it next wakes. */
        call_by(0);
        if (was_urgent) STORE(work.is_urgent, true);
    }
}

static void run_config_thread(void) {
    STORE(config->is_wanted, false);
    PyThreadState *state = door_enter();
    if (!state) return;
    do_work();
    door_leave(state);
}

/* The work would wait for its lock, and the program with it. It queues the call again once it is back. */
static bool monitor_seems_stuck(void) {
    uint64_t busy_ns = LOAD(monitor->busy_ns);
    return busy_ns && now_ns() > busy_ns + LOAD(work_wait_ns);
}

/* The program's next line may begin a span, so it must not overtake that thread. One that is stuck costs one wait. */
static void await_config_thread(void) {
    if (work.given_up_ns && work.given_up_ns == LOAD(config->busy_ns)) return;
    Py_BEGIN_ALLOW_THREADS
    if (!thread_join(config, now_ns() + LOAD(work_wait_ns))) work.given_up_ns = LOAD(config->busy_ns);
    Py_END_ALLOW_THREADS
}

/* With no monitor, this is the middle of a fork, or a child that has inherited the call and has no worker yet. */
static bool run_on_main_thread(void) {
    STORE(is_queued, false);
    if (!LOAD(monitor->is_taken) || monitor_seems_stuck() || door_is_closed()) return false;
    if (LOAD(config->is_taken)) await_config_thread();
    thread_stand_in(config, do_work);
    return true;
}

uint32_t work_ask(bool is_urgent) {
    uint32_t next = LOAD(work.begun) + 1;
    STORE(work.is_asked, true);
    if (is_urgent) STORE(work.is_urgent, true);
    if (thread_id() != LOAD(monitor->id)) thread_wake(monitor);
    return next;
}

bool work_is_done(uint32_t number) { return (int32_t)(LOAD(work.done) - number) >= 0; }

bool work_may_be_outdated(void) { return main_thread_has_company() || main_cpu_ns() != LOAD(work.main_cpu_ns); }

/* A blocked program with one thread runs no Python, so nothing that is merely due can have anything to do. */
static bool needs_config_thread(uint64_t now) {
    if (LOAD(work.is_urgent)) return true;
    return now >= LOAD(work.due_ns) && (main_thread_has_company() || main_thread_is_in_long_handler()) &&
           clock_ns(CLOCK_PROCESS_CPUTIME_ID) > LOAD(work.process_cpu_ns) + IDLE_CPU_NS;
}

/* A main thread that has the GIL gets to the work sooner than another thread could. If the work is being done now,
 * the main thread has yet to have its chance at the next run. */
static bool may_start_config_thread(void) {
    if (feature_fault(FEATURE_ENTERING) || LOAD(config->is_taken)) return false;
    return !main_thread_holds_gil() || main_thread_is_in_long_handler();
}

uint64_t work_advance(void) {
    if (LOAD(is_queued)) door_remind_main_thread();
    if (LOAD(work.is_asked) && !main_thread_takes_calls()) call_by(0); /* only the config thread can do it */
    uint64_t now = now_ns(), due_ns = LOAD(work.due_ns);
    bool is_urgent = LOAD(work.is_urgent);
    if (!work.waiting_ns || work.waiting_for != LOAD(work.begun))
        work.waiting_ns = now, work.waiting_for = LOAD(work.begun);
    if (!is_urgent && !LOAD(work.is_asked) && now < due_ns) return work.waiting_ns = 0, due_ns;
    if (main_thread_takes_calls() && SWAP_IF(is_queued, false, true) && !door_add_pending_call(run_on_main_thread))
        STORE(is_queued, false);
    if (!is_urgent && now < due_ns) return work.waiting_ns = 0, due_ns;
    uint64_t waited_ns = now - work.waiting_ns;
    if (waited_ns >= MAIN_THREAD_NS && may_start_config_thread() && needs_config_thread(now)) thread_want(config);
    return now + Py_MIN(Py_MAX(waited_ns, MAIN_THREAD_NS), LONGEST_RETRY_NS);
}

/* The fork may have come between the raising of `is_queued` and the queueing. A second call in the queue is harmless.
 */
void work_reset_in_child(ForkFacts fork) {
    work = (__typeof__(work)){.due_ns = NEVER_NS};
    is_queued = false;
}

void work_forget_interpreter(void) {
    callback = NULL;
    STORE(is_queued, false); /* its queue has gone with it */
}

static PyObject *set_work(PyObject *module, PyObject *args) {
    PyObject *function;
    unsigned long long wait_ns;
    if (!PyArg_ParseTuple(args, "OK", &function, &wait_ns)) return NULL;
    if (!callback) callback = Py_NewRef(function);
    STORE(work_wait_ns, wait_ns);
    Py_RETURN_NONE;
}

static PyObject *call_work_by(PyObject *module, PyObject *argument) {
    uint64_t due_ns = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    call_by(due_ns);
    thread_wake(monitor);
    Py_RETURN_NONE;
}

static PyObject *work_thread_key(PyObject *module, PyObject *unused) {
    return PyLong_FromUnsignedLong(LOAD(config->key));
}

static PyMethodDef functions[] = {
    {"set_work", set_work, METH_VARARGS, NULL},
    {"call_work_by", call_work_by, METH_O, NULL},
    {"work_thread_key", work_thread_key, METH_NOARGS, NULL},
    {NULL},
};

int work_setup(PyObject *module) {
    config->name = "fsprof-config";
    config->run = run_config_thread;
    return PyModule_AddFunctions(module, functions);
}
