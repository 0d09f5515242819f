/* Tells a child from its parent, whichever way it was forked. The pid alone cannot: a child in another pid namespace
 * may have its parent's, as when pid 1 forks pid 1. No GIL is needed. */
#include "runtime/runtime.h"

#include <sys/mman.h>

static uint64_t *key; /* a count, and below it the pid, which has to do where the kernel does not wipe the page */
static uint32_t keys_made; /* by this process and its ancestors */

/* Memory that is zero again in every child, from Linux 4.14. NULL with errno if there is none. */
void *map_wiped_by_fork(size_t size) {
    void *page = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) return NULL;
#ifndef MADV_WIPEONFORK
#define MADV_WIPEONFORK 18 /* wheels are built with headers older than the kernels that run them */
#endif
    madvise(page, size, MADV_WIPEONFORK);
    return page;
}

/* Never 0, and never that of an ancestor. */
uint64_t process_key(void) {
    uint32_t pid = (uint32_t)getpid();
    uint64_t seen;
    while ((uint32_t)(seen = LOAD(*key)) != pid) SWAP_IF(*key, seen, (uint64_t)ADD(keys_made, 1) << 32 | pid);
    return seen;
}

static PyObject *py_process_key(PyObject *module, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(process_key());
}

static PyMethodDef functions[] = {
    {"process_key", py_process_key, METH_NOARGS, NULL},
    {NULL},
};

int process_key_setup(PyObject *module) {
    if (!key && !(key = map_wiped_by_fork(sizeof *key))) return PyErr_SetFromErrno(PyExc_OSError), -1;
    return PyModule_AddFunctions(module, functions);
}
