/* Descriptors that the program may close and reuse at any time, and the socket to the daemon.
 *
 * Each call checks that the number still names our file, and acts, without giving up the GIL in between.
 * Python cannot do that: a daemoniser's close and open would fit between its fstat and its send. */
#include "runtime/runtime.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

/* High, so that the program's files get the numbers that they would get without us. Under 64, because growing
 * the descriptor table of a process with two threads stalls it for milliseconds. */
#define FIRST_NUMBER 58

int descriptor_adopt(Descriptor *descriptor, int fd) {
    int moved = fd < FIRST_NUMBER ? fcntl(fd, F_DUPFD_CLOEXEC, FIRST_NUMBER) : fd;
    if (moved != fd) close(fd);
    struct stat status;
    if (moved < 0 || fstat(moved, &status) < 0) {
        if (errno == EINVAL) errno = EMFILE; /* so few are allowed that the program needs them all */
        descriptor->fd = -1;
        return -1;
    }
    *descriptor = (Descriptor){moved, status.st_dev, status.st_ino};
    return 0;
}

bool descriptor_is_ours(const Descriptor *descriptor) {
    struct stat status;
    return descriptor->fd >= 0 && fstat(descriptor->fd, &status) == 0 && status.st_dev == descriptor->device &&
           status.st_ino == descriptor->inode;
}

void descriptor_close(Descriptor *descriptor) {
    if (descriptor_is_ours(descriptor)) close(descriptor->fd);
    descriptor->fd = -1;
}

typedef struct {
    PyObject_HEAD
    Descriptor descriptor;
} Socket;

static PyObject *os_error(int code) {
    errno = code;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static int connect_to_own_user(Descriptor *descriptor, const char *path, size_t length) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (length >= sizeof address.sun_path) return ENAMETOOLONG;
    memcpy(address.sun_path, path, length);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || descriptor_adopt(descriptor, fd) < 0) return errno;
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (connect(descriptor->fd, (struct sockaddr *)&address, sizeof address) < 0 ||
        getsockopt(descriptor->fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
        return errno;
    return peer.uid == geteuid() ? 0 : EPERM;
}

static PyObject *socket_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *path;
    if (!PyArg_ParseTuple(args, "O&", PyUnicode_FSConverter, &path)) return NULL;
    Socket *self = (Socket *)type->tp_alloc(type, 0);
    if (self) {
        self->descriptor.fd = -1;
        int code = connect_to_own_user(&self->descriptor, PyBytes_AS_STRING(path), (size_t)PyBytes_GET_SIZE(path));
        if (code) {
            Py_CLEAR(self);
            os_error(code);
        }
    }
    Py_DECREF(path);
    return (PyObject *)self;
}

static void socket_dealloc(Socket *self) {
    descriptor_close(&self->descriptor);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *socket_send(Socket *self, PyObject *args) {
    const char *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#", &data, &size)) return NULL;
    if (!descriptor_is_ours(&self->descriptor)) return os_error(EBADF);
    ssize_t sent = send(self->descriptor.fd, data, (size_t)size, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent < 0 && errno != EAGAIN) return os_error(errno);
    return PyLong_FromSsize_t(sent < 0 ? 0 : sent);
}

static PyObject *socket_receive(Socket *self, PyObject *unused) {
    char data[16384];
    if (!descriptor_is_ours(&self->descriptor)) return os_error(EBADF);
    ssize_t size = recv(self->descriptor.fd, data, sizeof data, MSG_DONTWAIT);
    if (size == 0) return os_error(ECONNRESET);
    if (size < 0 && errno != EAGAIN) return os_error(errno);
    return PyBytes_FromStringAndSize(data, size < 0 ? 0 : size);
}

static PyObject *socket_close(Socket *self, PyObject *unused) {
    descriptor_close(&self->descriptor);
    Py_RETURN_NONE;
}

static PyObject *socket_fileno(Socket *self, PyObject *unused) { return PyLong_FromLong(self->descriptor.fd); }

static PyMethodDef socket_methods[] = {
    {"send", METHOD(socket_send), METH_VARARGS, NULL},
    {"receive", METHOD(socket_receive), METH_NOARGS, NULL},
    {"close", METHOD(socket_close), METH_NOARGS, NULL},
    {"fileno", METHOD(socket_fileno), METH_NOARGS, NULL},
    {NULL},
};

static PyTypeObject SocketType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "forksafe_prof._native.core.Socket",
    .tp_basicsize = sizeof(Socket),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = socket_new,
    .tp_dealloc = (destructor)socket_dealloc,
    .tp_methods = socket_methods,
};

int descriptor_setup(PyObject *module) { return PyModule_AddType(module, &SocketType); }
