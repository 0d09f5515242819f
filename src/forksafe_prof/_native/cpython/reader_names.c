/* A thread's name: sys.modules["threading"]._active[ident]._name, in the thread's own interpreter. */
#include "cpython/reader_parts.h"

bool objects_are_known = true;

static uintptr_t find_name(Reader *reader, const ReadThread *thread) {
    Names *names = &reader->names;
    uintptr_t modules = copy_pointer(&reader->copier, thread->interpreter_state + layout.interpreter.modules);
    uintptr_t threading = dict_item_by_name(reader, modules, "threading", &names->module);
    uintptr_t table = module_global(reader, threading, "_active", &names->table);
    uintptr_t ident = copy_pointer(&reader->copier, thread->state + layout.state.pthread);
    names->thread++; /* callers go from the oldest thread to the newest, as the table does */
    return object_attribute(reader, dict_item_by_number(reader, table, ident, &names->thread), "_name", &names->name);
}

ReadText reader_thread_name(Reader *reader, const ReadThread *thread) {
    Extent source;
    copier_begin(&reader->copier);
    int size = objects_are_known ? copy_text(reader, find_name(reader, thread), reader->names.text, &source) : -1;
    copier_end(&reader->copier);
    if (size >= 0) return (ReadText){reader->names.text, (uint32_t)size};
    /* As `threading` would call it, once imported. */
    const char *name = thread->thread == (uint32_t)reader->copier.pid ? "MainThread" : "";
    return (ReadText){name, (uint32_t)strlen(name)};
}

/* `threading` may not be imported yet, but sys.modules["sys"].__spec__.name takes the same steps. If they go astray,
 * threads have no names, and their stacks are still read. */
void names_check(Reader *reader) {
    PyObject *spec = PySys_GetObject("__spec__"), *name = spec ? PyObject_GetAttrString(spec, "name") : NULL;
    PyErr_Clear();
    if (!name) return;
    size_t position = 0;
    copier_begin(&reader->copier);
    uintptr_t found = copy_pointer(&reader->copier, (uintptr_t)PyInterpreterState_Get() + layout.interpreter.modules);
    found = module_global(reader, dict_item_by_name(reader, found, "sys", &position), "__spec__", &position);
    objects_are_known = object_attribute(reader, found, "name", &position) == (uintptr_t)name || reader->copier.fault;
    copier_end(&reader->copier);
    Py_DECREF(name);
}
