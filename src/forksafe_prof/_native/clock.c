/* Keeps `now_ns` on one timeline for the whole machine: CLOCK_MONOTONIC, less what a time namespace adds to it.
 *
 * A process changes its time namespace only by fork, exec or setns, and has one thread then. Nothing here needs the
 * GIL, takes a lock or allocates, so it can run inside fork(). */
#include "native.h"

#include <sys/stat.h>

#define MACHINES_NAMESPACE 0xEFFFFFFA /* the kernel's PROC_TIME_INIT_INO. All offsets count from its clocks. */

uint64_t clock_offset_ns;
static ino_t known_namespace = MACHINES_NAMESPACE; /* the one that has that offset */

static ino_t namespace_at(const char *path) {
    struct stat status;
    return stat(path, &status) ? 0 : status.st_ino;
}

/* A process's timens_offsets describes the namespace of its next child, which after unshare is not its own. */
static bool read_offset(const char *process, ino_t namespace, uint64_t *offset_ns) {
    char path[64], text[128] = "";
    snprintf(path, sizeof path, "/proc/%s/ns/time_for_children", process);
    if (namespace_at(path) != namespace) return false;
    snprintf(path, sizeof path, "/proc/%s/timens_offsets", process);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return false;
    ssize_t size = read(fd, text, sizeof text - 1);
    close(fd);
    long long seconds, nanoseconds; /* the monotonic clock is in the first line */
    if (size <= 0 || sscanf(text, "%*s %lld %lld", &seconds, &nanoseconds) != 2) return false;
    *offset_ns = (uint64_t)seconds * 1000 * MS_NS + (uint64_t)nanoseconds;
    return true;
}

/* Where /proc does not tell, the offset stays as it was. */
void clock_follow_namespace(void) {
    int saved_errno = errno;
    ino_t own = namespace_at("/proc/self/ns/time");
    if (own && own != known_namespace) {
        char parent[16];
        snprintf(parent, sizeof parent, "%d", getppid());
        uint64_t offset_ns = 0;
        if (own == MACHINES_NAMESPACE || read_offset("self", own, &offset_ns) || read_offset(parent, own, &offset_ns))
            known_namespace = own, clock_offset_ns = offset_ns;
    }
    errno = saved_errno;
}

void clock_reset_in_child(ForkFacts fork) { clock_follow_namespace(); }

static PyObject *follow_time_namespace(PyObject *module, PyObject *unused) {
    clock_follow_namespace();
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"follow_time_namespace", follow_time_namespace, METH_NOARGS, NULL},
    {NULL},
};

int clock_setup(PyObject *module) {
    clock_follow_namespace();
    return PyModule_AddFunctions(module, functions);
}
