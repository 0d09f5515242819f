/* Tells objects of other modules by the names of their types, and reads containers. */
#include "cpython/reader_tasks.h"

#define MAX_BASES 16
#define MAX_SLOTS (1u << 22)

/* How the name of a type, or of one of its bases, ends. A type whose size differs is laid out otherwise than we know,
 * and its objects are not read. */
static Kind kind_by_name(ReadText name, size_t size) {
    if (text_ends_with(name, "_asyncio.Task")) return size == layout.task.size ? KIND_TASK : KIND_OTHER;
    if (text_ends_with(name, "_asyncio.Future")) return size == layout.task.future_size ? KIND_FUTURE : KIND_OTHER;
    if (text_ends_with(name, "greenlet.greenlet")) return KIND_GREENLET;
    if (text_ends_with(name, "cython_function_or_method")) return KIND_CYTHON_FUNCTION;
    if (text_ends_with(name, "PipeTransport") || text_ends_with(name, ".ReadUnixTransport")) return KIND_PIPE_TRANSPORT;
    return text_ends_with(name, "_serve_forever") ? KIND_SERVER_SCOPE : KIND_OTHER;
}

static Kind kind_of_type(Reader *reader, uintptr_t address) {
    PyTypeObject type;
    char name[MAX_C_TEXT_BYTES];
    for (int i = 0; i < MAX_BASES && copy_bytes(&reader->copier, &type, address, sizeof type); i++) {
        Kind kind = kind_by_name(copy_c_text(reader, (uintptr_t)type.tp_name, name), (size_t)type.tp_basicsize);
        if (kind) return kind;
        address = (uintptr_t)type.tp_base;
    }
    return KIND_OTHER;
}

/* A class can be freed and its address reused, so the address of its name is compared too. */
Kind kind_of(Reader *reader, uintptr_t object) {
    uintptr_t type = type_of(reader, object);
    uintptr_t name = copy_pointer(&reader->copier, type + offsetof(PyTypeObject, tp_name));
    KnownType *known = &reader->tasks.types[type / 16 % KNOWN_TYPES];
    if (!name) return KIND_OTHER;
    if (known->type != type || known->name != name) *known = (KnownType){type, name, kind_of_type(reader, type)};
    return known->kind;
}

Items items_of(Reader *reader, uintptr_t container) {
    Copier *copier = &reader->copier;
    uintptr_t type = type_of(reader, container);
    Items items = {.slot_bytes = sizeof(void *)};
    if (type == reader->addresses.set_type) {
        items.first = copy_pointer(copier, container + offsetof(PySetObject, table)) + offsetof(setentry, key);
        items.count = copy_pointer(copier, container + offsetof(PySetObject, mask)) + 1;
        items.slot_bytes = sizeof(setentry);
    } else if (type == reader->addresses.list_type) {
        items.first = copy_pointer(copier, container + offsetof(PyListObject, ob_item));
        items.count = copy_pointer(copier, container + offsetof(PyVarObject, ob_size));
    } else if (type == reader->addresses.tuple_type) {
        items.first = container + offsetof(PyTupleObject, ob_item);
        items.count = copy_pointer(copier, container + offsetof(PyVarObject, ob_size));
    }
    return items.count <= MAX_SLOTS ? items : (Items){0};
}

uintptr_t item_at(Reader *reader, const Items *items, size_t index) {
    if (index >= items->count) return 0;
    return items->only ? items->only : copy_pointer(&reader->copier, items->first + index * items->slot_bytes);
}

uintptr_t referent_of(Reader *reader, uintptr_t weak_reference) {
    if (type_of(reader, weak_reference) != reader->addresses.weak_reference_type) return 0;
    return copy_pointer(&reader->copier, weak_reference + offsetof(PyWeakReference, wr_object));
}

uintptr_t local_of(Reader *reader, uintptr_t frame, size_t index) {
    return copy_pointer(&reader->copier, frame + layout.frame.locals + index * sizeof(void *)) & ~REFERENCE_TAGS;
}

/* It begins as a built-in function does. */
bool is_cython_function(Reader *reader, uintptr_t object, const char *part_of_name) {
    if (kind_of(reader, object) != KIND_CYTHON_FUNCTION) return false;
    char text[MAX_C_TEXT_BYTES];
    uintptr_t method = copy_pointer(&reader->copier, object + offsetof(PyCFunctionObject, m_ml));
    ReadText name = copy_c_text(reader, copy_pointer(&reader->copier, method + offsetof(PyMethodDef, ml_name)), text);
    return memmem(name.data, name.size, part_of_name, strlen(part_of_name)) != NULL;
}
