/* A capture's control file, mapped into its owner and every worker. It is C for the atomic updates. */
#include "record/record.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

void control_stop(Control *control, uint32_t reason, uint64_t at_ns) {
    ControlHeader *header = control->header;
    if (at_ns < LOAD(header->end_ns) && SWAP_IF(header->stop_reason, STOP_NONE, reason)) STORE(header->end_ns, at_ns);
}

/* Takes up to `wanted` bytes from the budget, if at least `least` fit under `limit`. */
size_t control_reserve(Control *control, uint64_t limit, size_t least, size_t wanted) {
    ControlHeader *header = control->header;
    for (;;) {
        uint64_t used = LOAD(header->used_bytes);
        uint64_t left = limit > used ? limit - used : 0;
        if (left < least) return 0;
        size_t granted = left < wanted ? left : wanted;
        if (SWAP_IF(header->used_bytes, used, used + granted)) return granted;
    }
}

uint32_t control_file_count(const Control *control) {
    uint32_t removed = LOAD(control->header->removed_count), made = LOAD(control->header->segment_count);
    return made - Py_MIN(removed, made);
}

void control_note_shortage(Control *control, uint16_t shortage) {
    if (!(LOAD(control->header->shortages) & shortage))
        __atomic_or_fetch(&control->header->shortages, shortage, __ATOMIC_SEQ_CST);
}

uint64_t control_disk_room(const Control *control, const char *spool, uint64_t pending_bytes) {
    return disk_room(spool, LOAD(control->header->used_bytes), control_file_count(control), pending_bytes);
}

LossSlot *control_claim_slot(Control *control, uint32_t pid, uint32_t ppid, uint64_t birth_ns, int32_t cause) {
    uint32_t index = ADD(control->header->slots_used, 1) - 1;
    if (index >= control->slot_count) return &control->header->overflow;
    LossSlot *slot = &control->header->slots[index];
    *slot = (LossSlot){.ppid = ppid, .birth_ns = birth_ns, .cause = cause};
    STORE(slot->pid, pid);
    return slot;
}

typedef struct {
    const char *path;
    Control *control;
} Opening;

static int map_file(void *argument) {
    const Opening *opening = argument;
    Control *self = opening->control;
    int fd = mapped_file_open(opening->path, 0);
    if (fd < 0) return errno;
    struct stat status;
    int code = fstat(fd, &status) < 0 ? errno : (size_t)status.st_size < sizeof(ControlHeader) ? EPROTO : 0;
    void *mapped = code ? MAP_FAILED : mmap(NULL, (size_t)status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED && !code) code = errno;
    close(fd);
    if (code) return code;
    ControlHeader *header = self->header = mapped;
    self->size = (size_t)status.st_size;
    self->slot_count = header->slot_count;
    self->file = (FileId){status.st_dev, status.st_ino};
    if (stat("/", &status) == 0) self->root = (FileId){status.st_dev, status.st_ino};
    bool known = memcmp(header->magic, CONTROL_MAGIC, 8) == 0 && header->version <= FORMAT_VERSION &&
                 self->slot_count <= (self->size - sizeof *header) / sizeof(LossSlot);
    return known ? 0 : EPROTO;
}

int control_open(const char *path, Control **control) {
    Control *opened = calloc(1, sizeof *opened);
    if (!opened) return ENOMEM;
    opened->references = 1;
    int code = with_free_descriptor(map_file, &(Opening){path, opened});
    if (code) control_release(opened);
    else *control = opened;
    return code;
}

Control *control_keep(Control *control) { return ADD(control->references, 1), control; }

void control_release(Control *control) {
    if (ADD(control->references, -1)) return;
    if (control->header) munmap(control->header, control->size);
    free(control);
}

const char *control_fields(const Control *control, size_t *size) {
    const char *fields = (const char *)(control->header->slots + control->slot_count);
    *size = control->size - (size_t)(fields - (const char *)control->header);
    return fields;
}

typedef struct {
    PyObject_HEAD
    Control *control;
} ControlObject;

static PyTypeObject ControlType;

PyObject *control_wrap(Control *control) {
    ControlObject *self = PyObject_New(ControlObject, &ControlType);
    if (self) self->control = control;
    else control_release(control);
    return (PyObject *)self;
}

int control_unwrap(PyObject *object, Control **control) {
    if (!Py_IS_TYPE(object, &ControlType)) return PyErr_SetString(PyExc_TypeError, "expected a Control"), 0;
    *control = ((ControlObject *)object)->control;
    return 1;
}

static PyObject *control_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *path;
    Control *control;
    if (!PyArg_ParseTuple(args, "O&", PyUnicode_FSConverter, &path)) return NULL;
    PyObject *self = (errno = control_open(PyBytes_AS_STRING(path), &control))
                         ? PyErr_SetFromErrnoWithFilename(PyExc_OSError, PyBytes_AS_STRING(path))
                         : control_wrap(control);
    Py_DECREF(path);
    return self;
}

static void control_dealloc(ControlObject *self) {
    control_release(self->control);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *control_end_ns(ControlObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(LOAD(self->control->header->end_ns));
}

static PyObject *control_stop_reason(ControlObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLong(LOAD(self->control->header->stop_reason));
}

static PyObject *control_generation(ControlObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLong(self->control->header->generation);
}

static PyObject *control_damage(ControlObject *self, PyObject *unused) {
    return PyLong_FromUnsignedLong(LOAD(self->control->header->damage));
}

static PyObject *control_check(ControlObject *self, PyObject *args) {
    const char *home, *id;
    if (!PyArg_ParseTuple(args, "yy", &home, &id)) return NULL;
    return PyLong_FromUnsignedLong(spool_check(self->control, home, id));
}

static PyObject *control_room(ControlObject *self, PyObject *args) {
    const char *spool;
    if (!PyArg_ParseTuple(args, "y", &spool)) return NULL;
    return PyLong_FromUnsignedLongLong(control_disk_room(self->control, spool, 0));
}

static PyObject *control_read(ControlObject *self, PyObject *unused) {
    return PyBytes_FromStringAndSize((const char *)self->control->header, (Py_ssize_t)self->control->size);
}

static PyObject *control_end(ControlObject *self, PyObject *args) {
    unsigned int reason;
    unsigned long long at_ns = now_ns();
    if (!PyArg_ParseTuple(args, "I|K", &reason, &at_ns)) return NULL;
    control_stop(self->control, reason, at_ns);
    Py_RETURN_NONE;
}

static PyObject *control_spend(ControlObject *self, PyObject *args) {
    unsigned int size;
    if (!PyArg_ParseTuple(args, "I", &size)) return NULL;
    return PyBool_FromLong(control_reserve(self->control, self->control->header->max_bytes, size, size) == size);
}

static PyObject *control_adjust(ControlObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"size", "made", "removed", NULL};
    long long size;
    unsigned int made, removed;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "LII", names, &size, &made, &removed)) return NULL;
    ControlHeader *header = self->control->header;
    uint64_t used;
    do used = LOAD(header->used_bytes);
    while (!SWAP_IF(header->used_bytes, used, (uint64_t)Py_MAX((long long)used + size, 0)));
    ADD(header->removed_count, removed); /* first, or a check in between would miss a segment */
    ADD(header->segment_count, made);
    Py_RETURN_NONE;
}

static PyObject *control_clear_pending(ControlObject *self, PyObject *unused) {
    STORE(self->control->header->pending_bytes, 0);
    Py_RETURN_NONE;
}

static PyObject *control_report(ControlObject *self, PyObject *args) {
    unsigned int pid, ppid;
    unsigned long long birth_ns;
    int cause;
    if (!PyArg_ParseTuple(args, "IIKi", &pid, &ppid, &birth_ns, &cause)) return NULL;
    control_claim_slot(self->control, pid, ppid, birth_ns, cause);
    Py_RETURN_NONE;
}

static PyMethodDef control_methods[] = {
    {"end_ns", METHOD(control_end_ns), METH_NOARGS, NULL},
    {"read", METHOD(control_read), METH_NOARGS, NULL},
    {"stop", METHOD(control_end), METH_VARARGS, NULL},
    {"spend", METHOD(control_spend), METH_VARARGS, NULL},
    {"adjust", METHOD(control_adjust), METH_VARARGS | METH_KEYWORDS, NULL},
    {"clear_pending", METHOD(control_clear_pending), METH_NOARGS, NULL},
    {"report", METHOD(control_report), METH_VARARGS, NULL},
    {"stop_reason", METHOD(control_stop_reason), METH_NOARGS, NULL},
    {"generation", METHOD(control_generation), METH_NOARGS, NULL},
    {"damage", METHOD(control_damage), METH_NOARGS, NULL},
    {"check", METHOD(control_check), METH_VARARGS, NULL},
    {"disk_room", METHOD(control_room), METH_VARARGS, NULL},
    {NULL},
};

static PyTypeObject ControlType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "forksafe_prof._native.core.Control",
    .tp_basicsize = sizeof(ControlObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = control_new,
    .tp_dealloc = (destructor)control_dealloc,
    .tp_methods = control_methods,
};

int control_setup(PyObject *module) { return type_add(module, &ControlType); }
