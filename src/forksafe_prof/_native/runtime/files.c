/* File access for runtime threads. The descriptor comes and goes under the GIL, so the program cannot close it
 * and open a file of its own under that number in between. For small local files only. */
#include "runtime/runtime.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static PyObject *read_file(PyObject *module, PyObject *args) {
    PyObject *path;
    Py_ssize_t limit;
    if (!PyArg_ParseTuple(args, "O&n", PyUnicode_FSConverter, &path, &limit)) return NULL;
    char *data = PyMem_Malloc((size_t)limit);
    int fd = data ? open(PyBytes_AS_STRING(path), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY) : -1;
    ssize_t size = 0, got = -1;
    while (fd >= 0 && size < limit && (got = read(fd, data + size, (size_t)(limit - size))) > 0) size += got;
    PyObject *result = got < 0 ? PyErr_SetFromErrnoWithFilename(PyExc_OSError, PyBytes_AS_STRING(path))
                               : PyBytes_FromStringAndSize(data, size);
    if (fd >= 0) close(fd);
    PyMem_Free(data);
    Py_DECREF(path);
    return result;
}

static PyObject *list_directory(PyObject *module, PyObject *args) {
    PyObject *path;
    if (!PyArg_ParseTuple(args, "O&", PyUnicode_FSConverter, &path)) return NULL;
    DIR *directory = opendir(PyBytes_AS_STRING(path));
    PyObject *names =
        directory ? PyList_New(0) : PyErr_SetFromErrnoWithFilename(PyExc_OSError, PyBytes_AS_STRING(path));
    for (struct dirent *entry; names && (entry = readdir(directory));) {
        if (entry->d_name[0] == '.') continue;
        PyObject *name = PyUnicode_DecodeFSDefault(entry->d_name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    if (directory) closedir(directory);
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

static PyObject *set_marker(PyObject *module, PyObject *args) {
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "|y", &name)) return NULL;
    if (!name) marker_remove();
    if (!name || marker) Py_RETURN_NONE;
    int fd = (int)syscall(SYS_memfd_create, name, 1 /* MFD_CLOEXEC */);
    if (fd < 0) return PyErr_SetFromErrno(PyExc_OSError);
    void *mapped = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, fd, 0);
    if (mapped == MAP_FAILED) PyErr_SetFromErrno(PyExc_OSError);
    else marker = mapped;
    close(fd);
    return marker ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    {"read_file", read_file, METH_VARARGS, NULL},
    {"list_directory", list_directory, METH_VARARGS, NULL},
    {"set_marker", set_marker, METH_VARARGS, NULL},
    {NULL},
};

int files_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
