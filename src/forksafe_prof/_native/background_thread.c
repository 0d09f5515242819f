/* A runtime job: a Python step function, called from an OS thread that comes and goes around forks.
 *
 * Between steps the thread is outside the interpreter, so it has no frames and leaves without the GIL. It
 * blocks every signal from birth. The due time and the watched descriptor outlive it. */
#include "native.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define RETRY_NS (MS_NS / 2)

/* Only the thread moves STOPPING to IDLE, after its last step: two threads never do one job at once. */
enum { IDLE, RUNNING, STOPPING };

/* Apart from the Python object, because the thread lets go of it without the GIL. */
typedef struct {
    uint32_t references, state, thread;
    pid_t pid;
    int watched_fd;
    uint64_t due_ns, steps;
    uint64_t errands; /* odd during a step or a patrol, the only places where the thread can get stuck */
    unsigned long key;
    Descriptor wake[2]; /* a pipe, to end a poll */
    PyObject *step; /* NULL once closed */
    PyThreadState *kept_state;
    char name[16];
    struct { /* only the job's thread uses it */
        uint64_t period_ns, due_ns, inode, changed_ns;
        char path[128];
    } patrol;
} Shared;

typedef struct {
    PyObject_HEAD
    Shared *shared;
} Job;

static PyTypeObject JobType;
static __thread Shared *own_job;

static bool end_errand(Shared *job, bool result) { return ADD(job->errands, 1), result; }

#define ON_ERRAND(job, work) (ADD((job)->errands, 1), end_errand(job, work))

/* False if it was turned away. */
static bool run_step(Shared *job) {
    PyThreadState *state = door_enter(job->kept_state);
    if (!state) {
        if (door_is_closed()) SWAP_IF(job->state, RUNNING, STOPPING);
        else futex_wait(&job->state, RUNNING, now_ns() + RETRY_NS); /* the door is barred */
        return false;
    }
    job->patrol.period_ns = 0;
    PyObject *due = call_shielded(job->step, NULL, 0);
    uint64_t due_ns = due ? PyLong_AsUnsignedLongLong(due) : 0;
    if (PyErr_Occurred()) { /* steps report their own errors; this is the last resort */
        PyErr_Clear();
        due_ns = now_ns() + 1000 * MS_NS;
    }
    Py_XDECREF(due);
    STORE(job->due_ns, due_ns);
    ADD(job->steps, 1);
    door_leave(state);
    return true;
}

/* True if the folder has changed, or the host has closed our pipe and so very likely our socket. */
static bool patrol_finds_change(Shared *job, uint64_t now) {
    struct stat status = {0};
    job->patrol.due_ns = now + job->patrol.period_ns;
    if (stat(job->patrol.path, &status) < 0 && errno != ENOENT) return true;
    uint64_t changed_ns = (uint64_t)status.st_ctim.tv_sec * 1000 * MS_NS + (uint64_t)status.st_ctim.tv_nsec;
    if (status.st_ino != job->patrol.inode || changed_ns != job->patrol.changed_ns) return true;
    return LOAD(job->watched_fd) >= 0 && !descriptor_is_ours(&job->wake[0]);
}

/* True when a step is called for. Once signalled it looks without waiting, so that even a thread which
 * lives only between two forks does what is due. */
static bool wait_for_work(Shared *job) {
    uint64_t now = now_ns(), due_ns = LOAD(job->due_ns);
    if (now >= due_ns) return true;
    bool patrols = job->patrol.period_ns;
    if (patrols && now >= job->patrol.due_ns && ON_ERRAND(job, patrol_finds_change(job, now)))
        return STORE(job->due_ns, now), true;
    uint64_t wake_ns = patrols ? Py_MIN(due_ns, job->patrol.due_ns) : due_ns;
    bool running = LOAD(job->state) == RUNNING;
    int fd = LOAD(job->watched_fd);
    if (fd < 0) {
        if (running) futex_wait(&job->state, RUNNING, wake_ns);
    } else {
        struct pollfd fds[] = {{.fd = fd, .events = POLLIN}, {.fd = job->wake[0].fd, .events = POLLIN}};
        struct timespec timeout = to_timespec(running ? wake_ns - now : 0);
        bool any = ppoll(fds, 2, &timeout, NULL) > 0;
        /* A stirring pipe with no signal behind it was closed by the host; the step gets a new one. */
        if (any && (fds[0].revents || LOAD(job->state) == RUNNING)) return true;
    }
    return now_ns() >= due_ns;
}

static void release_shared(Shared *job) {
    if (ADD(job->references, -1) == 0) free(job);
}

static void *thread_main(void *argument) {
    Shared *job = own_job = argument;
    STORE(job->thread, thread_id());
    prctl(PR_SET_NAME, job->name);
    do {
        STORE(job->key, (unsigned long)pthread_self());
        if (wait_for_work(job)) ON_ERRAND(job, run_step(job));
        STORE(job->key, 0); /* a thread of the host may get it next, and would then not wait for this job */
    } while (!SWAP_IF(job->state, STOPPING, IDLE));
    futex_wake(&job->state);
    release_shared(job);
    return NULL;
}

static int create_thread(Shared *job) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    ADD(job->references, 1);
    pthread_t thread;
    int code = pthread_create(&thread, NULL, thread_main, job);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code == 0) return pthread_detach(thread);
    ADD(job->references, -1);
    STORE(job->state, IDLE);
    futex_wake(&job->state);
    return code;
}

/* Returns 0, or the cause of the failure. */
static int start_thread(Shared *job) {
    int code = 0;
    LOCK_STATE();
    if (door_is_closed()) {
        code = ESHUTDOWN;
    } else if (job->pid == getpid() && job->step && LOAD(job->state) != RUNNING) {
        char bytes[64];
        if (descriptor_is_ours(&job->wake[0])) (void)!read(job->wake[0].fd, bytes, sizeof bytes);
        if (!SWAP_IF(job->state, STOPPING, RUNNING) && SWAP_IF(job->state, IDLE, RUNNING)) code = create_thread(job);
    }
    UNLOCK_STATE();
    return code;
}

static PyObject *job_start(Job *self, PyObject *unused) {
    int code = start_thread(self->shared);
    if (code == ESHUTDOWN) return PyErr_Format(PyExc_OSError, "the interpreter's exit handlers have run");
    errno = code;
    return code ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static void job_ask_to_leave(PyObject *self) {
    Shared *job = ((Job *)self)->shared;
    LOCK_STATE();
    if (job->pid == getpid() && SWAP_IF(job->state, RUNNING, STOPPING)) {
        futex_wake(&job->state);
        /* Both ends, because a write with no reader would raise SIGPIPE in the host. */
        if (descriptor_is_ours(&job->wake[0]) && descriptor_is_ours(&job->wake[1]))
            (void)!write(job->wake[1].fd, "", 1);
    }
    UNLOCK_STATE();
}

static PyObject *job_signal(PyObject *self, PyObject *unused) {
    job_ask_to_leave(self);
    Py_RETURN_NONE;
}

/* The kernel counts a thread for a little while after it can be joined; so does Python's fork warning. */
static bool is_gone(Shared *job) {
    if (job->pid != getpid()) return true;
    if (LOAD(job->state) != IDLE) return false;
    uint32_t thread = LOAD(job->thread);
    if (thread && syscall(SYS_tgkill, job->pid, thread, 0) == 0) return false;
    SWAP_IF(job->thread, thread, 0);
    return true;
}

static bool job_await_leaving(PyObject *self, uint64_t deadline_ns) {
    Shared *job = ((Job *)self)->shared;
    bool gone;
    for (int tries = 0; !(gone = is_gone(job)) && now_ns() < deadline_ns;) {
        uint32_t state = LOAD(job->state);
        struct timespec pause = to_timespec(20000);
        if (state != IDLE) futex_wait(&job->state, state, deadline_ns);
        else if (tries++ < 50) sched_yield();
        else nanosleep(&pause, NULL);
    }
    return gone;
}

static PyObject *job_wait_gone(Job *self, PyObject *argument) {
    uint64_t deadline_ns = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    bool gone = is_gone(self->shared);
    if (gone || now_ns() >= deadline_ns) return PyBool_FromLong(gone);
    Py_BEGIN_ALLOW_THREADS
    gone = job_await_leaving((PyObject *)self, deadline_ns);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(gone);
}

static void close_pipe(Shared *job) {
    descriptor_close(&job->wake[0]);
    descriptor_close(&job->wake[1]);
}

static bool ensure_pipe(Shared *job) {
    if (descriptor_is_ours(&job->wake[0]) && descriptor_is_ours(&job->wake[1])) return true;
    close_pipe(job);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0) return false;
    int failed = descriptor_adopt(&job->wake[0], ends[0]);
    return (descriptor_adopt(&job->wake[1], ends[1]) | failed) == 0;
}

static PyObject *job_watch(Job *self, PyObject *argument) {
    Shared *job = self->shared;
    int fd = (int)PyLong_AsLong(argument);
    if (PyErr_Occurred()) return NULL;
    LOCK_STATE();
    /* With no pipe to end it, a poll would hold up forks. The job then runs at its due times only. */
    if (fd < 0 || !ensure_pipe(job)) {
        fd = -1;
        close_pipe(job);
    }
    STORE(job->watched_fd, fd);
    UNLOCK_STATE();
    Py_RETURN_NONE;
}

static PyObject *job_patrol(Job *self, PyObject *args) {
    Shared *job = self->shared;
    const char *path;
    unsigned long long inode, changed_ns, due_ns, period_ns;
    if (!PyArg_ParseTuple(args, "yKKKK", &path, &inode, &changed_ns, &due_ns, &period_ns)) return NULL;
    if (own_job != job || strlen(path) >= sizeof job->patrol.path) Py_RETURN_FALSE;
    job->patrol = (__typeof__(job->patrol)){period_ns, due_ns, inode, changed_ns};
    strcpy(job->patrol.path, path);
    Py_RETURN_TRUE;
}

static PyObject *job_signalled(Job *self, PyObject *unused) {
    return PyBool_FromLong(LOAD(self->shared->state) != RUNNING);
}

static PyObject *job_steps(Job *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(LOAD(self->shared->steps));
}

static PyObject *job_errand(Job *self, PyObject *unused) {
    uint64_t errands = LOAD(self->shared->errands);
    return PyLong_FromUnsignedLongLong(errands % 2 ? errands : 0);
}

static PyObject *job_key(Job *self, PyObject *unused) { return PyLong_FromUnsignedLong(LOAD(self->shared->key)); }

static PyObject *job_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *name;
    PyObject *step;
    unsigned long long due_ns;
    if (!PyArg_ParseTuple(args, "sOK", &name, &step, &due_ns)) return NULL;
    Shared *job = malloc(sizeof *job);
    Job *self = job ? PyObject_New(Job, &JobType) : NULL;
    if (!self) {
        free(job);
        return PyErr_NoMemory();
    }
    *job = (Shared){.references = 1, .pid = getpid(), .watched_fd = -1, .due_ns = due_ns,
                    .wake = {{.fd = -1}, {.fd = -1}}, .step = Py_NewRef(step)};
    memcpy(job->name, name, Py_MIN(strlen(name), sizeof job->name - 1));
    self->shared = job;
    if (door_keep_state(&job->kept_state)) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static bool has_thread(Shared *job) { return job->pid == getpid() ? LOAD(job->state) != IDLE : own_job == job; }

/* A thread that is still there keeps what it uses. */
static PyObject *job_close(Job *self, PyObject *unused) {
    Shared *job = self->shared;
    PyObject *step = NULL;
    PyThreadState *state = NULL;
    LOCK_STATE();
    if (!has_thread(job)) {
        close_pipe(job);
        step = job->step;
        if (job->pid == getpid()) state = job->kept_state; /* Python frees those that a child inherits */
        job->step = NULL;
        job->kept_state = NULL;
    }
    UNLOCK_STATE();
    door_free_state(state);
    Py_XDECREF(step);
    Py_RETURN_NONE;
}

static void job_dealloc(Job *self) {
    job_ask_to_leave((PyObject *)self);
    Py_DECREF(job_close(self, NULL));
    release_shared(self->shared);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef job_methods[] = {
    {"start", METHOD(job_start), METH_NOARGS, NULL},
    {"signal", METHOD(job_signal), METH_NOARGS, NULL},
    {"signalled", METHOD(job_signalled), METH_NOARGS, NULL},
    {"wait_gone", METHOD(job_wait_gone), METH_O, NULL},
    {"watch", METHOD(job_watch), METH_O, NULL},
    {"patrol", METHOD(job_patrol), METH_VARARGS, NULL},
    {"close", METHOD(job_close), METH_NOARGS, NULL},
    {"steps", METHOD(job_steps), METH_NOARGS, NULL},
    {"errand", METHOD(job_errand), METH_NOARGS, NULL},
    {"key", METHOD(job_key), METH_NOARGS, NULL},
    {NULL},
};

static PyTypeObject JobType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "forksafe_prof._native.core.Job",
    .tp_basicsize = sizeof(Job),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = job_new,
    .tp_dealloc = (destructor)job_dealloc,
    .tp_methods = job_methods,
};

int job_setup(PyObject *module) { return PyModule_AddType(module, &JobType); }
