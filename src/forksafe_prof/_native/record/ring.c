/* The flight recorder's ring as Python sees it, and its lane of marks. */
#include "record/ring.h"

#include <unistd.h>

#define MAX_MARK_BYTES 4096u
#define SPAN_NAME_OFFSET 24u

typedef struct {
    Recorder recorder;
    RingFile *file; /* NULL once closed */
    PyObject *facts;
    bool is_replaying;
} Ring;

/* A chunk begins by saying again whatever its records rely on. */
static void turn(Ring *self) {
    RingLane *lane = &self->file->lanes[LANE_MARKS];
    ring_lane_turn(lane);
    uint32_t limit = lane->limit;
    ring_lane_put(lane, RECORD_PROCESS, 0, PyBytes_AS_STRING(self->facts), (size_t)PyBytes_GET_SIZE(self->facts));
    lane->limit = Py_MIN(lane->used + limit / 2, limit); /* the rest is for what is new */
    self->is_replaying = true;
    CALL_PARTS(replay, &self->recorder);
    self->is_replaying = false;
    lane->limit = limit;
}

static bool put_turning(Ring *self, uint8_t type, uint32_t thread, const void *data, size_t size) {
    RingLane *lane = &self->file->lanes[LANE_MARKS];
    if (ring_lane_put(lane, type, thread, data, size)) return true;
    if (self->is_replaying) return self->file->header->crowded_ns = now_ns(), false;
    turn(self);
    return ring_lane_put(lane, type, thread, data, size);
}

/* A span keeps the start of its name, and no arguments. Anything else is dropped. */
static bool put_oversized(Ring *self, uint8_t type, uint32_t thread, const Payload *payload) {
    if (!self->is_replaying) self->file->header->dropped++;
    if (type != RECORD_SPAN_BEGIN || payload->failed) return false;
    uint32_t words[MAX_MARK_BYTES / 4 / sizeof(uint32_t)], *name_size = &words[SPAN_NAME_OFFSET / sizeof(uint32_t)];
    memcpy(words, payload->data, sizeof words);
    name_size[-1] = 0; /* the count of arguments */
    *name_size = (uint32_t)Py_MIN(*name_size, sizeof words - SPAN_NAME_OFFSET - sizeof *name_size);
    return put_turning(self, type, thread, words, SPAN_NAME_OFFSET + sizeof *name_size + *name_size);
}

bool ring_append(Recorder *recorder, uint8_t type, uint32_t thread, const Payload *payload) {
    Ring *self = (Ring *)recorder;
    if (payload->failed || payload->size > MAX_MARK_BYTES) return put_oversized(self, type, thread, payload);
    return put_turning(self, type, thread, payload->data, payload->size);
}

static bool is_open(Ring *self) { return *active_ring == &self->recorder; }

RingFile *ring_file_of(PyObject *ring) {
    LOCK_STATE();
    RingFile *file = is_open((Ring *)ring) ? ((Ring *)ring)->file : NULL;
    if (file) ADD(file->references, 1);
    UNLOCK_STATE();
    return file;
}

static PyObject *ring_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *folder;
    unsigned int slots, place, ppid;
    unsigned long long birth_ns, pid_namespace;
    PyObject *facts;
    if (!PyArg_ParseTuple(args, "yIIIKKS", &folder, &slots, &place, &ppid, &birth_ns, &pid_namespace, &facts))
        return NULL;
    Ring *self = (Ring *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->facts = Py_NewRef(facts);
    self->recorder.process = process_key();
    SegmentHeader owner = {
        .pid = (uint32_t)getpid(), .ppid = ppid, .birth_ns = birth_ns, .pid_namespace = pid_namespace};
    int code = ring_file_open(&self->file, folder, slots, place, owner);
    if (code) {
        Py_DECREF(self);
        errno = code;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    LOCK_STATE();
    last_epoch++; /* so that each thread gives its name again */
    STORE(*active_ring, &self->recorder);
    turn(self);
    ring_file_publish(self->file);
    UNLOCK_STATE();
    return (PyObject *)self;
}

static PyObject *ring_close(Ring *self, PyObject *unused) {
    /* A child has no such mappings, and may have something else at those addresses. */
    if (recorder_is_inherited(&self->recorder)) Py_RETURN_NONE;
    LOCK_STATE();
    if (is_open(self)) *active_ring = NULL;
    if (self->file) ring_file_release(self->file);
    self->file = NULL;
    UNLOCK_STATE();
    Py_RETURN_NONE;
}

void ring_forget_interpreter(void) {
    if (has_ring()) Py_DECREF(ring_close((Ring *)*active_ring, NULL));
}

static void ring_dealloc(Ring *self) {
    Py_DECREF(ring_close(self, NULL));
    Py_DECREF(self->facts);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *ring_note(Ring *self, PyObject *args) {
    unsigned char type;
    const char *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "by#", &type, &data, &size)) return NULL;
    LOCK_STATE();
    bool written = is_open(self) && put_turning(self, type, thread_id(), data, (size_t)size);
    UNLOCK_STATE();
    return PyBool_FromLong(written);
}

static PyObject *ring_set_facts(Ring *self, PyObject *args) {
    PyObject *facts;
    if (!PyArg_ParseTuple(args, "S", &facts)) return NULL;
    LOCK_STATE();
    Py_SETREF(self->facts, Py_NewRef(facts));
    UNLOCK_STATE();
    Py_RETURN_NONE;
}

static PyObject *ring_is_lost(Ring *self, PyObject *unused) {
    LOCK_STATE();
    bool is_lost = !is_open(self) || LOAD(self->file->is_lost);
    UNLOCK_STATE();
    return PyBool_FromLong(is_lost);
}

static PyMethodDef ring_methods[] = {
    {"note", METHOD(ring_note), METH_VARARGS, NULL},
    {"set_facts", METHOD(ring_set_facts), METH_VARARGS, NULL},
    {"is_lost", METHOD(ring_is_lost), METH_NOARGS, NULL},
    {"close", METHOD(ring_close), METH_NOARGS, NULL},
    {NULL},
};

PyTypeObject RingType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "forksafe_prof._native.core.Ring",
    .tp_basicsize = sizeof(Ring),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = ring_new,
    .tp_dealloc = (destructor)ring_dealloc,
    .tp_methods = ring_methods,
};

int ring_setup(PyObject *module) {
    return type_add(module, &RingType) < 0 ? -1 : PyModule_AddIntMacro(module, RING_BYTES);
}
