/* BackgroundThread: calls a Python callback whenever it is due, from an OS thread that is stopped for each fork.
 *
 * Between callbacks the OS thread is outside the interpreter, so it has no frames and can leave without the GIL.
 * It blocks every signal from birth. The due time and what it watches carry over to the next OS thread. */
#include "runtime/runtime.h"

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

/* Only the thread moves STOPPING to IDLE, after its last callback: two OS threads never run one callback at once. */
enum { IDLE, RUNNING, STOPPING };

/* Apart from the Python object, because the thread lets go of it without the GIL. */
typedef struct {
    uint32_t references, state, thread;
    pid_t pid;
    int watched_fd;
    uint64_t due_ns, callbacks_done;
    uint64_t
        busy_count; /* odd during a callback or a look at the folder, the only places where the thread can get stuck */
    unsigned long key;
    Descriptor wake[2]; /* a pipe, to end a poll */
    PyObject *callback; /* NULL once closed */
    PyThreadState *kept_state;
    char name[16];
    struct { /* only the OS thread uses it */
        uint64_t period_ns, due_ns, inode, changed_ns;
        char path[128];
    } folder;
} Shared;

typedef struct {
    PyObject_HEAD
    Shared *shared;
} BackgroundThread;

static PyTypeObject BackgroundThreadType;
static __thread Shared *own_shared;

static bool end_busy(Shared *shared, bool result) { return ADD(shared->busy_count, 1), result; }

#define WHILE_BUSY(shared, work) (ADD((shared)->busy_count, 1), end_busy(shared, work))

/* False if it was turned away. */
static bool run_callback(Shared *shared) {
    PyThreadState *state = door_enter(shared->kept_state);
    if (!state) {
        if (door_is_closed()) SWAP_IF(shared->state, RUNNING, STOPPING);
        else futex_wait(&shared->state, RUNNING, now_ns() + RETRY_NS); /* the door is barred */
        return false;
    }
    shared->folder.period_ns = 0;
    PyObject *due = call_shielded(shared->callback, NULL, 0);
    uint64_t due_ns = due ? PyLong_AsUnsignedLongLong(due) : 0;
    if (PyErr_Occurred()) { /* callbacks report their own errors; this is the last resort */
        PyErr_Clear();
        due_ns = now_ns() + 1000 * MS_NS;
    }
    Py_XDECREF(due);
    STORE(shared->due_ns, due_ns);
    ADD(shared->callbacks_done, 1);
    door_leave(state);
    return true;
}

/* True if the folder has changed, or the program has closed our pipe and so very likely our socket. */
static bool folder_has_changed(Shared *shared, uint64_t now) {
    struct stat status = {0};
    shared->folder.due_ns = now + shared->folder.period_ns;
    if (stat(shared->folder.path, &status) < 0 && errno != ENOENT) return true;
    uint64_t changed_ns = (uint64_t)status.st_ctim.tv_sec * 1000 * MS_NS + (uint64_t)status.st_ctim.tv_nsec;
    if (status.st_ino != shared->folder.inode || changed_ns != shared->folder.changed_ns) return true;
    return LOAD(shared->watched_fd) >= 0 && !descriptor_is_ours(&shared->wake[0]);
}

/* True when a callback is called for. Once signalled it looks without waiting, so that even a thread which
 * lives only between two forks does what is due. */
static bool wait_for_work(Shared *shared) {
    uint64_t now = now_ns(), due_ns = LOAD(shared->due_ns);
    if (now >= due_ns) return true;
    bool watches_folder = shared->folder.period_ns;
    if (watches_folder && now >= shared->folder.due_ns && WHILE_BUSY(shared, folder_has_changed(shared, now)))
        return STORE(shared->due_ns, now), true;
    uint64_t wake_ns = watches_folder ? Py_MIN(due_ns, shared->folder.due_ns) : due_ns;
    bool running = LOAD(shared->state) == RUNNING;
    int fd = LOAD(shared->watched_fd);
    if (fd < 0) {
        if (running) futex_wait(&shared->state, RUNNING, wake_ns);
    } else {
        struct pollfd fds[] = {{.fd = fd, .events = POLLIN}, {.fd = shared->wake[0].fd, .events = POLLIN}};
        struct timespec timeout = to_timespec(running ? wake_ns - now : 0);
        bool any = ppoll(fds, 2, &timeout, NULL) > 0;
        /* If the pipe is ready and nobody signalled, it was closed by the program; the callback gets a new one. */
        if (any && (fds[0].revents || LOAD(shared->state) == RUNNING)) return true;
    }
    return now_ns() >= due_ns;
}

static void release_shared(Shared *shared) {
    if (ADD(shared->references, -1) == 0) free(shared);
}

static void *thread_main(void *argument) {
    Shared *shared = own_shared = argument;
    STORE(shared->thread, thread_id());
    prctl(PR_SET_NAME, shared->name);
    do {
        STORE(shared->key, (unsigned long)pthread_self());
        if (wait_for_work(shared)) WHILE_BUSY(shared, run_callback(shared));
        STORE(shared->key, 0); /* a thread of the program may get it next, and its forks would then not wait for us */
    } while (!SWAP_IF(shared->state, STOPPING, IDLE));
    futex_wake(&shared->state);
    release_shared(shared);
    return NULL;
}

static int create_thread(Shared *shared) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    ADD(shared->references, 1);
    pthread_t thread;
    int code = pthread_create(&thread, NULL, thread_main, shared);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (code == 0) return pthread_detach(thread);
    ADD(shared->references, -1);
    STORE(shared->state, IDLE);
    futex_wake(&shared->state);
    return code;
}

/* Returns 0, or the cause of the failure. */
static int start_thread(Shared *shared) {
    int code = 0;
    LOCK_STATE();
    if (door_is_closed()) {
        code = ESHUTDOWN;
    } else if (shared->pid == getpid() && shared->callback && LOAD(shared->state) != RUNNING) {
        char bytes[64];
        if (descriptor_is_ours(&shared->wake[0])) (void)!read(shared->wake[0].fd, bytes, sizeof bytes);
        if (!SWAP_IF(shared->state, STOPPING, RUNNING) && SWAP_IF(shared->state, IDLE, RUNNING))
            code = create_thread(shared);
    }
    UNLOCK_STATE();
    return code;
}

static PyObject *thread_start(BackgroundThread *self, PyObject *unused) {
    int code = start_thread(self->shared);
    if (code == ESHUTDOWN) return PyErr_Format(PyExc_OSError, "the interpreter's exit handlers have run");
    errno = code;
    return code ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static void thread_ask_to_leave(PyObject *self) {
    Shared *shared = ((BackgroundThread *)self)->shared;
    LOCK_STATE();
    if (shared->pid == getpid() && SWAP_IF(shared->state, RUNNING, STOPPING)) {
        futex_wake(&shared->state);
        /* Both ends, because a write with no reader would raise SIGPIPE in the program. */
        if (descriptor_is_ours(&shared->wake[0]) && descriptor_is_ours(&shared->wake[1]))
            (void)!write(shared->wake[1].fd, "", 1);
    }
    UNLOCK_STATE();
}

static PyObject *thread_signal(PyObject *self, PyObject *unused) {
    thread_ask_to_leave(self);
    Py_RETURN_NONE;
}

/* The kernel counts a thread for a little while after it can be joined; so does Python's fork warning. */
static bool is_gone(Shared *shared) {
    if (shared->pid != getpid()) return true;
    if (LOAD(shared->state) != IDLE) return false;
    uint32_t thread = LOAD(shared->thread);
    if (thread && syscall(SYS_tgkill, shared->pid, thread, 0) == 0) return false;
    SWAP_IF(shared->thread, thread, 0);
    return true;
}

static bool thread_await_leaving(PyObject *self, uint64_t deadline_ns) {
    Shared *shared = ((BackgroundThread *)self)->shared;
    bool gone;
    for (int tries = 0; !(gone = is_gone(shared)) && now_ns() < deadline_ns;) {
        uint32_t state = LOAD(shared->state);
        struct timespec pause = to_timespec(20000);
        if (state != IDLE) futex_wait(&shared->state, state, deadline_ns);
        else if (tries++ < 50) sched_yield();
        else nanosleep(&pause, NULL);
    }
    return gone;
}

static PyObject *thread_wait_gone(BackgroundThread *self, PyObject *argument) {
    uint64_t deadline_ns = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    bool gone = is_gone(self->shared);
    if (gone || now_ns() >= deadline_ns) return PyBool_FromLong(gone);
    Py_BEGIN_ALLOW_THREADS
    gone = thread_await_leaving((PyObject *)self, deadline_ns);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(gone);
}

static void close_pipe(Shared *shared) {
    descriptor_close(&shared->wake[0]);
    descriptor_close(&shared->wake[1]);
}

static bool ensure_pipe(Shared *shared) {
    if (descriptor_is_ours(&shared->wake[0]) && descriptor_is_ours(&shared->wake[1])) return true;
    close_pipe(shared);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0) return false;
    int failed = descriptor_adopt(&shared->wake[0], ends[0]);
    return (descriptor_adopt(&shared->wake[1], ends[1]) | failed) == 0;
}

static PyObject *thread_watch_fd(BackgroundThread *self, PyObject *argument) {
    Shared *shared = self->shared;
    int fd = (int)PyLong_AsLong(argument);
    if (PyErr_Occurred()) return NULL;
    LOCK_STATE();
    /* With no pipe to end it, a poll would hold up forks. The callback then runs at its due times only. */
    if (fd < 0 || !ensure_pipe(shared)) {
        fd = -1;
        close_pipe(shared);
    }
    STORE(shared->watched_fd, fd);
    UNLOCK_STATE();
    Py_RETURN_NONE;
}

static PyObject *thread_watch_folder(BackgroundThread *self, PyObject *args) {
    Shared *shared = self->shared;
    const char *path;
    unsigned long long inode, changed_ns, due_ns, period_ns;
    if (!PyArg_ParseTuple(args, "yKKKK", &path, &inode, &changed_ns, &due_ns, &period_ns)) return NULL;
    if (own_shared != shared || strlen(path) >= sizeof shared->folder.path) Py_RETURN_FALSE;
    shared->folder = (__typeof__(shared->folder)){period_ns, due_ns, inode, changed_ns};
    strcpy(shared->folder.path, path);
    Py_RETURN_TRUE;
}

static PyObject *thread_signalled(BackgroundThread *self, PyObject *unused) {
    return PyBool_FromLong(LOAD(self->shared->state) != RUNNING);
}

static PyObject *thread_callbacks_done(BackgroundThread *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(LOAD(self->shared->callbacks_done));
}

static PyObject *thread_busy_id(BackgroundThread *self, PyObject *unused) {
    uint64_t busy_count = LOAD(self->shared->busy_count);
    return PyLong_FromUnsignedLongLong(busy_count % 2 ? busy_count : 0);
}

static PyObject *get_key(BackgroundThread *self, PyObject *unused) {
    return PyLong_FromUnsignedLong(LOAD(self->shared->key));
}

static PyObject *thread_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *name;
    PyObject *callback;
    unsigned long long due_ns;
    if (!PyArg_ParseTuple(args, "sOK", &name, &callback, &due_ns)) return NULL;
    Shared *shared = malloc(sizeof *shared);
    BackgroundThread *self = shared ? PyObject_New(BackgroundThread, &BackgroundThreadType) : NULL;
    if (!self) {
        free(shared);
        return PyErr_NoMemory();
    }
    *shared = (Shared){.references = 1,
                       .pid = getpid(),
                       .watched_fd = -1,
                       .due_ns = due_ns,
                       .wake = {{.fd = -1}, {.fd = -1}},
                       .callback = Py_NewRef(callback)};
    memcpy(shared->name, name, Py_MIN(strlen(name), sizeof shared->name - 1));
    self->shared = shared;
    if (door_keep_state(&shared->kept_state)) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static bool has_thread(Shared *shared) {
    return shared->pid == getpid() ? LOAD(shared->state) != IDLE : own_shared == shared;
}

/* A thread that is still there keeps what it uses. */
static PyObject *thread_close(BackgroundThread *self, PyObject *unused) {
    Shared *shared = self->shared;
    PyObject *callback = NULL;
    PyThreadState *state = NULL;
    LOCK_STATE();
    if (!has_thread(shared)) {
        close_pipe(shared);
        callback = shared->callback;
        if (shared->pid == getpid()) state = shared->kept_state; /* Python frees those that a child inherits */
        shared->callback = NULL;
        shared->kept_state = NULL;
    }
    UNLOCK_STATE();
    door_free_state(state);
    Py_XDECREF(callback);
    Py_RETURN_NONE;
}

static void thread_dealloc(BackgroundThread *self) {
    thread_ask_to_leave((PyObject *)self);
    Py_DECREF(thread_close(self, NULL));
    release_shared(self->shared);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef thread_methods[] = {
    {"start", METHOD(thread_start), METH_NOARGS, NULL},
    {"signal", METHOD(thread_signal), METH_NOARGS, NULL},
    {"signalled", METHOD(thread_signalled), METH_NOARGS, NULL},
    {"wait_gone", METHOD(thread_wait_gone), METH_O, NULL},
    {"watch_fd", METHOD(thread_watch_fd), METH_O, NULL},
    {"watch_folder", METHOD(thread_watch_folder), METH_VARARGS, NULL},
    {"close", METHOD(thread_close), METH_NOARGS, NULL},
    {"callbacks_done", METHOD(thread_callbacks_done), METH_NOARGS, NULL},
    {"busy_id", METHOD(thread_busy_id), METH_NOARGS, NULL},
    {"key", METHOD(get_key), METH_NOARGS, NULL},
    {NULL},
};

static PyTypeObject BackgroundThreadType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "forksafe_prof._native.core.BackgroundThread",
    .tp_basicsize = sizeof(BackgroundThread),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = thread_new,
    .tp_dealloc = (destructor)thread_dealloc,
    .tp_methods = thread_methods,
};

int background_thread_setup(PyObject *module) { return PyModule_AddType(module, &BackgroundThreadType); }
