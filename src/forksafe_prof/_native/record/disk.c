/* How much of a disk we may take. The job writes to the same disk, and must not find it full because of us. */
#include "record/record.h"

#include <sys/vfs.h>

#define LEAST_MARGIN_BYTES 8000000u
#define MOST_MARGIN_BYTES 1000000000u
#define LEAST_MARGIN_FILES 32u
#define MOST_MARGIN_FILES 10000u

/* A tenth of the file system, within limits. A disk can be past that through no fault of ours, and a capture is often
 * small. There we take at most a tenth of what would be free without us. */
static uint64_t margin_of(uint64_t total, uint64_t free_without_us, uint64_t least, uint64_t most) {
    uint64_t margin = Py_MIN(total / 10, most);
    margin = Py_MIN(margin, free_without_us / 10 * 9);
    return Py_MAX(margin, least);
}

/* A file system that reports no sizes, as ramfs does, has no margin. One that cannot be asked gets the same answer,
 * since making the file will then tell what is wrong. */
DiskSpace disk_space(const char *folder, uint64_t held_bytes, uint64_t held_files) {
    DiskSpace space = {.free_bytes = INT64_MAX, .has_inodes = true};
    struct statfs status;
    if (statfs(folder, &status) < 0) return space;
    if (status.f_blocks) {
        uint64_t unit = (uint64_t)(status.f_frsize ? status.f_frsize : status.f_bsize);
        space.free_bytes = status.f_bavail * unit;
        space.margin_bytes =
            margin_of(status.f_blocks * unit, space.free_bytes + held_bytes, LEAST_MARGIN_BYTES, MOST_MARGIN_BYTES);
    }
    if (status.f_files)
        space.has_inodes = status.f_ffree > margin_of(status.f_files, status.f_ffree + held_files, LEAST_MARGIN_FILES,
                                                      MOST_MARGIN_FILES);
    return space;
}

uint64_t disk_room(const char *folder, uint64_t held_bytes, uint64_t held_files, uint64_t pending_bytes) {
    DiskSpace space = disk_space(folder, held_bytes, held_files);
    uint64_t kept_bytes = space.margin_bytes + pending_bytes;
    return space.has_inodes && space.free_bytes > kept_bytes ? space.free_bytes - kept_bytes : 0;
}

static PyObject *get_disk_space(PyObject *module, PyObject *args) {
    PyObject *folder;
    if (!PyArg_ParseTuple(args, "O&", PyUnicode_FSConverter, &folder)) return NULL;
    DiskSpace space = disk_space(PyBytes_AS_STRING(folder), 0, 0);
    Py_DECREF(folder);
    return Py_BuildValue("KKN", (unsigned long long)space.free_bytes, (unsigned long long)space.margin_bytes,
                         PyBool_FromLong(space.has_inodes));
}

static PyMethodDef functions[] = {
    {"disk_space", get_disk_space, METH_VARARGS, NULL},
    {NULL},
};

int disk_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
