/* Lets a new child put off our Python code for a few milliseconds. Each page that Python touches in a child
 * is copied, which costs more than the fork itself, and many children have ended or called exec by then.
 *
 * The parent says when that is safe. The child then only begins its segment, if it records, and starts an
 * alarm. It wakes, and runs the child's usual steps, at the alarm or before any of our Python code runs. */
#include "recorder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define WAKE_DEADLINE_NS (2000 * MS_NS)
#define ANNOUNCEMENT ".capture"

uint32_t nap_state;

/* What core.plan_nap was given. Only a process with one thread writes it, until the child wakes. */
static struct {
    PyObject *arguments; /* keeps the rest alive */
    const char *home, *spool, *facts;
    Py_ssize_t facts_size;
    PyObject *control;
    unsigned long long fork_ns, delay_ns, pid_namespace;
    int takes_sample;
} plan;

static PyObject *alarm_step, *wake_step, *alarm_job, *recorder;
static uint64_t birth_ns;
static bool has_returned;
static __thread bool is_waker;

static PyObject *plan_nap(PyObject *module, PyObject *args) {
    plan.control = NULL;
    plan.spool = "";
    plan.takes_sample = false;
    if (!PyArg_ParseTuple(args, "KyK|yKy#pO!", &plan.fork_ns, &plan.home, &plan.delay_ns, &plan.spool, &plan.pid_namespace,
                          &plan.facts, &plan.facts_size, &plan.takes_sample, &ControlType, &plan.control))
        return NULL;
    Py_XSETREF(plan.arguments, Py_NewRef(args));
    STORE(nap_state, NAP_PLANNED);
    Py_RETURN_NONE;
}

PyObject *nap_plan(void) { return LOAD(nap_state) == NAP_PLANNED ? plan.arguments : NULL; }

void nap_plan_again(PyObject *earlier, uint64_t fork_ns) {
    Py_XDECREF(plan_nap(NULL, earlier));
    plan.fork_ns = fork_ns;
}

void nap_cancel(void) {
    if (SWAP_IF(nap_state, NAP_PLANNED, NAP_NONE)) Py_CLEAR(plan.arguments);
}

/* Inside fork(). What a napping parent had made is not this child's. */
void nap_reset_in_child(bool hooks_ran) {
    if (nap_state == NAP_NONE || (nap_state == NAP_PLANNED && hooks_ran)) return;
    nap_state = NAP_NONE;
    alarm_job = recorder = NULL;
}

/* Whether FSPROF_DIR may announce a capture other than the one that is being recorded. */
static bool has_news(void) {
    const char *known = plan.control ? strrchr(plan.spool, '/') + 1 : "";
    int fd = open(plan.home, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return errno != ENOENT;
    _Alignas(8) char entries[1024];
    bool found = false;
    long size = 0;
    while (!found && (size = syscall(SYS_getdents64, fd, entries, sizeof entries)) > 0) {
        for (long at = 0; at < size; at += ((struct dirent64 *)(entries + at))->d_reclen) {
            const char *name = entries + at + offsetof(struct dirent64, d_name), *ending = strrchr(name, '.');
            if (!ending || strcmp(ending, ANNOUNCEMENT)) continue;
            found |= (size_t)(ending - name) != strlen(known) || strncmp(name, known, strlen(known));
        }
    }
    close(fd);
    return found || size < 0;
}

static char *put_decimal(char *place, uint64_t number) {
    if (number >= 10) place = put_decimal(place, number / 10);
    *place = (char)('0' + number % 10);
    return place + 1;
}

static bool open_recorder(pid_t parent) {
    char prefix[PATH_MAX];
    if (now_ns() >= LOAD(((Control *)plan.control)->header->end_ns) || strlen(plan.spool) + 64 > sizeof prefix) return false;
    char *end = put_decimal(stpcpy(stpcpy(prefix, plan.spool), "/"), (uint64_t)getpid());
    end = put_decimal(stpcpy(end, "-"), birth_ns);
    PyObject *boxed = PyBytes_FromStringAndSize(prefix, end - prefix);
    recorder = boxed ? recorder_open(plan.control, boxed, (uint32_t)parent, birth_ns, plan.pid_namespace, 0) : NULL;
    Py_XDECREF(boxed);
    PyErr_Clear();
    return recorder != NULL;
}

/* In the child's hook. False if it must run its steps now. */
bool nap_begin(pid_t parent) {
    if (nap_state != NAP_PLANNED) return false;
    /* A parent in another pid namespace has no pid here, and its plan names the wrong one. */
    if (!getppid()) return nap_cancel(), false;
    birth_ns = now_ns();
    has_returned = false;
    if (plan.control && !open_recorder(parent)) return nap_cancel(), false;
    descriptors_close_all();
    STORE(nap_state, NAP_ASLEEP);
    return true;
}

/* The facts end with an empty value, which is to be the time of the fork. */
static void announce(void) {
    char digits[20];
    uint32_t size = (uint32_t)(put_decimal(digits, plan.fork_ns) - digits);
    Payload payload;
    payload_init(&payload);
    payload_put(&payload, plan.facts, (size_t)plan.facts_size - sizeof size);
    payload_put_u32(&payload, size);
    payload_put(&payload, digits, size);
    recorder_emit(RECORD_PROCESS, &payload);
    payload_free(&payload);
}

/* Once fork() has returned. False if the child is awake, and has its last step still to run. */
bool nap_continue(void) {
    /* Another fork hook may have started a thread, which is why this is done as a waker would. */
    if (!SWAP_IF(nap_state, NAP_ASLEEP, NAP_WAKING)) return nap_wake(), false;
    has_returned = true;
    bool is_armed = plan.home[0] != '\0';
    if (is_armed && !has_news()) {
        if (recorder) announce();
        uint64_t delay_ns = plan.takes_sample ? plan.delay_ns * (birth_ns % 1009) / 1009 : plan.delay_ns;
        alarm_job = job_launch("fsprof-alarm", alarm_step, birth_ns + delay_ns);
    }
    bool may_sleep = alarm_job || !is_armed;
    STORE(nap_state, NAP_ASLEEP);
    futex_wake(&nap_state);
    if (!may_sleep) nap_wake();
    return true;
}

static PyObject *wake(PyObject *module, PyObject *unused) {
    /* The sampler's own first turn would be a period late. */
    if (recorder && plan.takes_sample && door_is_inside()) Py_XDECREF(recorder_sample((Recorder *)recorder, NULL));
    PyErr_Clear();
    PyObject *nap = Py_BuildValue("KKOO", plan.fork_ns, (unsigned long long)birth_ns, recorder ? recorder : Py_None,
                                  alarm_job ? alarm_job : Py_None);
    PyErr_Clear();
    hooks_wake_child(nap, has_returned);
    Py_XDECREF(nap);
    Py_CLEAR(recorder);
    Py_CLEAR(alarm_job);
    Py_CLEAR(plan.arguments);
    Py_RETURN_NONE;
}

/* Returns when the child is awake. In a parent, whatever is about to run may spoil the plan. */
void nap_wake(void) {
    nap_cancel();
    uint64_t deadline_ns = now_ns() + WAKE_DEADLINE_NS;
    while (!is_waker && LOAD(nap_state) >= NAP_ASLEEP) {
        if (SWAP_IF(nap_state, NAP_ASLEEP, NAP_WAKING)) {
            is_waker = true;
            call_quietly(wake_step, NULL);
            is_waker = false;
            SWAP_IF(nap_state, NAP_WAKING, NAP_NONE);
            return futex_wake(&nap_state);
        }
        Py_BEGIN_ALLOW_THREADS
        futex_wait(&nap_state, NAP_WAKING, deadline_ns);
        Py_END_ALLOW_THREADS
        /* A waker that is stuck holds the runtime's lock by now, and is waited for once only. */
        if (now_ns() >= deadline_ns) SWAP_IF(nap_state, NAP_WAKING, NAP_NONE);
    }
}

/* Like any step it is shielded, and that has woken the child. */
static PyObject *ring_alarm(PyObject *module, PyObject *unused) { return PyLong_FromUnsignedLongLong(NEVER_NS); }

static PyMethodDef functions[] = {
    {"plan_nap", plan_nap, METH_VARARGS, NULL},
    {NULL},
};

int nap_setup(PyObject *module) {
    static PyMethodDef steps[] = {{"alarm", ring_alarm, METH_NOARGS, NULL}, {"wake", wake, METH_NOARGS, NULL}};
    if (!alarm_step) alarm_step = PyCFunction_New(&steps[0], NULL);
    if (!wake_step) wake_step = PyCFunction_New(&steps[1], NULL);
    return alarm_step && wake_step ? PyModule_AddFunctions(module, functions) : -1;
}
