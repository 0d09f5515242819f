/* Makes and opens the files that workers map. A worker dies of SIGBUS if it touches a page that has no block.
 *
 * So a file's blocks are reserved before it is mapped. And its mode allows no writing, so that nobody but root can
 * truncate it; a descriptor or a mapping keeps the access that it was opened with. */
#include "record/record.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define PROTECTED_MODE 0400
#define TRIES 100

int mapped_file_open(const char *path, int flags) {
    flags |= O_RDWR | O_CLOEXEC | O_NOFOLLOW;
    int fd = open(path, flags, PROTECTED_MODE);
    /* Others do the same meanwhile, and may protect it again between our two calls. */
    for (int tries = 0; fd < 0 && errno == EACCES && tries < TRIES; tries++) {
        if (chmod(path, PROTECTED_MODE | S_IWUSR) < 0) return errno = EACCES, -1;
        if ((fd = open(path, flags, PROTECTED_MODE)) >= 0) fchmod(fd, PROTECTED_MODE);
    }
    return fd;
}

typedef struct {
    const char *path;
    int flags;
    size_t size;
    char **base;
} NewFile;

static int reserve_and_map(int fd, size_t size, char **base) {
    int code = 0, tries = 0;
    do code = posix_fallocate(fd, 0, (off_t)size);
    while (code == EINTR && ++tries < TRIES);
    if (code) return code;
    if ((*base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED) return errno;
    flock(fd, LOCK_SH | LOCK_NB); /* the mapping keeps the lock after the descriptor is closed */
    madvise(*base, size, MADV_DONTFORK);
    return 0;
}

static int create(void *argument) {
    const NewFile *file = argument;
    int fd = mapped_file_open(file->path, O_CREAT | file->flags);
    if (fd < 0) return errno;
    int code = file->size ? reserve_and_map(fd, file->size, file->base) : 0;
    close(fd);
    if (code && file->flags & O_EXCL) unlink(file->path);
    return code;
}

/* An empty file is not mapped. */
int mapped_file_create(const char *path, int flags, size_t size, char **base) {
    struct rlimit limit; /* past it, the kernel would send the program SIGXFSZ */
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) return EFBIG;
    return with_free_descriptor(create, &(NewFile){path, flags, size, base});
}

bool mapped_file_is_unused(int fd) { return flock(fd, LOCK_EX | LOCK_NB) == 0; }

/* On overlayfs a mapping is of the file underneath, so the lock ends with the descriptor. */
bool mapped_file_keeps_lock(int fd) {
    struct statfs status;
    return fstatfs(fd, &status) == 0 && status.f_type != OVERLAYFS_SUPER_MAGIC;
}

/* The descriptor comes and goes under the GIL, so this is safe on the config thread too. */
static PyObject *create_file(PyObject *module, PyObject *args) {
    PyObject *path;
    const char *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "O&y#", PyUnicode_FSConverter, &path, &data, &size)) return NULL;
    char *base = NULL;
    int code = mapped_file_create(PyBytes_AS_STRING(path), O_EXCL, (size_t)size, &base);
    if (!code && size) munmap(memcpy(base, data, (size_t)size), (size_t)size);
    Py_DECREF(path);
    return none_or_os_error(code);
}

static PyMethodDef functions[] = {
    {"create_file", create_file, METH_VARARGS, NULL},
    {NULL},
};

int mapped_file_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
