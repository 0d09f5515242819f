/* File access for runtime threads. The descriptor comes and goes under the GIL, so the program cannot close it
 * and open a file of its own under that number in between. For small local files only. */
#include "runtime/runtime.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static PyObject *raise_about(int code, const char *path) {
    errno = code;
    return PyErr_SetFromErrnoWithFilename(PyExc_OSError, path);
}

typedef struct {
    const char *path;
    char *data;
    Py_ssize_t limit, size;
} Reading;

static int read_up_to_limit(void *argument) {
    Reading *file = argument;
    int fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) return errno;
    ssize_t got = 0;
    while (file->size < file->limit &&
           (got = read(fd, file->data + file->size, (size_t)(file->limit - file->size))) > 0)
        file->size += got;
    int code = got < 0 ? errno : 0;
    close(fd);
    return code;
}

static PyObject *read_file(PyObject *module, PyObject *args) {
    PyObject *path;
    Py_ssize_t limit;
    if (!PyArg_ParseTuple(args, "O&n", PyUnicode_FSConverter, &path, &limit)) return NULL;
    Reading file = {PyBytes_AS_STRING(path), PyMem_Malloc((size_t)limit), limit};
    int code = file.data ? with_free_descriptor(read_up_to_limit, &file) : ENOMEM;
    PyObject *result = code ? raise_about(code, file.path) : PyBytes_FromStringAndSize(file.data, file.size);
    PyMem_Free(file.data);
    Py_DECREF(path);
    return result;
}

static PyObject *list_directory(PyObject *module, PyObject *args) {
    PyObject *path;
    if (!PyArg_ParseTuple(args, "O&", PyUnicode_FSConverter, &path)) return NULL;
    FolderListing listing = {PyBytes_AS_STRING(path)};
    int code = with_free_descriptor(listing_read, &listing);
    PyObject *names = code ? raise_about(code, listing.path) : PyList_New(0);
    for (char *found; names && (found = listing_next(&listing));) {
        PyObject *name = PyUnicode_DecodeFSDefault(found);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    free(listing.entries);
    Py_DECREF(path);
    return names;
}

/* An armed process shows a named, empty mapping in /proc/PID/maps. A fork keeps it and an exec drops it, so
 * others can tell that a process is armed even when it cannot answer. */
static void *marker;

void marker_remove(void) {
    if (marker) munmap(marker, 1);
    marker = NULL;
}

static int map_marker(void *name) {
    int fd = (int)syscall(SYS_memfd_create, name, 1 /* MFD_CLOEXEC */);
    if (fd < 0) return errno;
    void *mapped = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, fd, 0);
    int code = mapped == MAP_FAILED ? errno : 0;
    if (!code) marker = mapped;
    close(fd);
    return code;
}

static PyObject *set_marker(PyObject *module, PyObject *args) {
    char *name = NULL;
    if (!PyArg_ParseTuple(args, "|y", &name)) return NULL;
    if (!name) marker_remove();
    return none_or_os_error(name && !marker ? with_free_descriptor(map_marker, name) : 0);
}

static PyMethodDef functions[] = {
    {"read_file", read_file, METH_VARARGS, NULL},
    {"list_directory", list_directory, METH_VARARGS, NULL},
    {"set_marker", set_marker, METH_VARARGS, NULL},
    {NULL},
};

int files_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
