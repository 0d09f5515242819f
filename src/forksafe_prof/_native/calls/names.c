/* Gives each function that a lane meets an id, and writes down what the id stands for. */
#include "calls/calls.h"

#define FIRST_SLOTS 256
#define MAX_SLOTS (1u << 17)
#define OWN_PREFIX "forksafe_prof."

bool names_init(Names *names, SegmentWriter *writer, RecordHeader **batch, PyObject *own_folder) {
    *names = (Names){calloc(FIRST_SLOTS, sizeof(Name)), FIRST_SLOTS - 1, .writer = writer, .batch = batch,
                     .own_folder = own_folder};
    return names->slots != NULL;
}

static void forget_all(Names *names) {
    for (uint32_t i = 0; i <= names->mask; i++) {
        Name *slot = &names->slots[i];
        if (slot->name && slot->line != NO_LINE) {
            Py_DECREF((PyObject *)slot->name);
            Py_DECREF((PyObject *)slot->file);
        }
        slot->name = NULL;
    }
    names->count = 0;
}

void names_free(Names *names) {
    if (names->slots) forget_all(names);
    free(names->slots);
}

/* A program that keeps making functions starts the table again. Those that it still calls get new ids. */
static void make_room(Names *names) {
    uint32_t size = names->mask + 1;
    if (2 * names->count < size) return;
    Name *old = names->slots, *grown = size < MAX_SLOTS ? calloc(2 * size, sizeof(Name)) : NULL;
    if (!grown) return forget_all(names);
    names->slots = grown;
    names->mask = 2 * size - 1;
    for (uint32_t i = 0; i < size; i++) {
        if (old[i].name) *names_slot(names, old[i].name, old[i].file, old[i].line) = old[i];
    }
    free(old);
}

static uint32_t remember(Names *names, Name name) {
    make_room(names);
    if (name.line != NO_LINE) {
        Py_INCREF((PyObject *)name.name);
        Py_INCREF((PyObject *)name.file);
    }
    *names_slot(names, name.name, name.file, name.line) = name;
    names->count++;
    return name.id;
}

static void begin_definition(Names *names, Payload *payload, int line) {
    payload_init(payload);
    payload_put_u32(payload, names->last_id + 1);
    payload_put_u32(payload, (uint32_t)line);
}

static uint32_t define(Names *names, Name name, Payload *payload) {
    if (payload->failed) writer_count_drop(names->writer, ENOMEM);
    bool written =
        !payload->failed && writer_append(names->writer, RECORD_FUNCTION, 0, now_ns(), payload->data, payload->size);
    payload_free(payload);
    if (!written) return HIDDEN;
    *names->batch = NULL; /* a later segment may be mapped where it was */
    name.id = ++names->last_id;
    return remember(names, name);
}

uint32_t names_define_code(Names *names, PyCodeObject *code) {
    Name name = {code->co_qualname, code->co_filename, code->co_firstlineno & INT_MAX, HIDDEN};
    if (PyUnicode_Tailmatch(code->co_filename, names->own_folder, 0, PY_SSIZE_T_MAX, -1) == 1)
        return remember(names, name);
    Payload payload;
    begin_definition(names, &payload, name.line);
    payload_put_text(&payload, code->co_qualname);
    payload_put_text(&payload, code->co_filename);
    return define(names, name, &payload);
}

static const char *defining_type(PyTypeObject *type, const PyMethodDef *definition) {
    for (; type; type = type->tp_base) {
        for (const PyMethodDef *method = type->tp_methods; method && method->ml_name; method++) {
            if (method == definition) return type->tp_name;
        }
    }
    return NULL;
}

/* The type or module. It reads fields only, since asking for __qualname__ could run the program's code. */
static const char *owner_of(const PyMethodDef *definition, PyObject *callable) {
    if (Py_IS_TYPE(callable, &PyMethodDescr_Type)) return PyDescr_TYPE(callable)->tp_name;
    PyObject *self = ((PyCFunctionObject *)callable)->m_self, *module = ((PyCFunctionObject *)callable)->m_module;
    if (module && PyUnicode_Check(module) && PyUnicode_IS_COMPACT_ASCII(module))
        return strcmp(PyUnicode_DATA(module), "builtins") ? PyUnicode_DATA(module) : NULL;
    const char *type = self ? defining_type(Py_TYPE(self), definition) : NULL;
    return type || !self || !PyType_Check(self) ? type : defining_type((PyTypeObject *)self, definition);
}

uint32_t names_define_builtin(Names *names, PyMethodDef *definition, PyObject *callable) {
    Name name = {definition, definition->ml_name, NO_LINE, HIDDEN};
    const char *owner = owner_of(definition, callable);
    if (owner && strncmp(owner, OWN_PREFIX, strlen(OWN_PREFIX)) == 0) return remember(names, name);
    char text[512];
    snprintf(text, sizeof text, "%s%s%s", owner ? owner : "", owner ? "." : "",
             definition->ml_name ? definition->ml_name : "");
    Payload payload;
    begin_definition(names, &payload, 0);
    payload_put_u32(&payload, (uint32_t)strlen(text));
    payload_put(&payload, text, strlen(text));
    payload_put_u32(&payload, 0);
    return define(names, name, &payload);
}
