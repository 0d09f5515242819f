/* Holds module.c's table, so that the fork hooks and the recorders can call every part and know none by name. */
#include "runtime/runtime.h"

const Part *parts, *parts_end;

int parts_setup(const Part *table, size_t count, PyObject *module) {
    parts = table;
    parts_end = table + count;
    for (const Part *part = parts; part != parts_end; part++) {
        if (part->setup && part->setup(module) < 0) return -1;
    }
    return 0;
}
