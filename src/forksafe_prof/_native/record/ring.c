/* The flight recorder's ring: a mapped file of fixed size that always holds this process's latest events.
 *
 * Marks and samples have a lane each, so that a flood of spans cannot push out the last stack. A lane turns
 * through its chunks, and each chunk begins by saying again whatever its records rely on. The writer never
 * waits for a reader, who discards a chunk whose turn changed while it was being copied. */
#include "record/ring.h"

#include <sys/mman.h>
#include <unistd.h>

#define HEADER_BYTES 4096u
#define LANE_BYTES (512u << 10)
#define RING_BYTES (HEADER_BYTES + 2 * LANE_BYTES)
#define MARK_CHUNKS 8u
#define SAMPLE_CHUNKS 4u
#define MAX_MARK_BYTES 4096u
#define SPAN_NAME_OFFSET 24u

typedef struct {
    RingChunk *chunks, *current;
    char *data;
    uint64_t turn;
    uint32_t count, used, limit;
} RingLane;

typedef struct {
    Recorder recorder;
    RingHeader *header; /* NULL once closed. The file is only written, so damage to it cannot mislead us. */
    RingLane lanes[2];
    Lease lease;
    PyObject *facts;
    bool is_replaying;
} Ring;

static bool put(RingLane *lane, uint8_t type, uint32_t thread, const void *data, size_t size) {
    size_t record_size = (sizeof(RecordHeader) + size + 7) & ~(size_t)7;
    if (record_size > lane->limit - lane->used) return false;
    RecordHeader *record = (RecordHeader *)(lane->data + lane->used);
    memset((char *)record + record_size - 8, 0, 8); /* the padding */
    *record = (RecordHeader){(uint32_t)record_size << 8 | type, thread, now_ns()};
    memcpy(record + 1, data, size);
    lane->used += (uint32_t)record_size;
    __atomic_store_n(&lane->current->state, lane->turn << USED_BITS | lane->used, __ATOMIC_RELEASE);
    return true;
}

static void turn(Ring *self, int number) {
    RingLane *lane = &self->lanes[number];
    uint32_t chunk_bytes = LANE_BYTES / lane->count, position = (uint32_t)(lane->turn++ % lane->count);
    lane->current = lane->chunks + position;
    lane->data = (char *)self->header + HEADER_BYTES + number * LANE_BYTES + position * chunk_bytes;
    lane->used = 0;
    STORE(lane->current->state, lane->turn << USED_BITS);
    __atomic_thread_fence(__ATOMIC_SEQ_CST); /* before any of the old records is written over */
    if (number == LANE_SAMPLES) {
        lane->limit = chunk_bytes;
        self->recorder.ids_are_stale = true;
        put(lane, RECORD_PROCESS, 0, PyBytes_AS_STRING(self->facts), (size_t)PyBytes_GET_SIZE(self->facts));
        return;
    }
    lane->limit = chunk_bytes / 2; /* the rest is for what is new */
    self->is_replaying = true;
    CALL_PARTS(replay, &self->recorder);
    self->is_replaying = false;
    lane->limit = chunk_bytes;
}

static bool put_turning(Ring *self, int number, uint8_t type, uint32_t thread, const void *data, size_t size) {
    if (put(&self->lanes[number], type, thread, data, size)) return true;
    if (self->is_replaying) return self->header->crowded_ns = now_ns(), false;
    turn(self, number);
    return put(&self->lanes[number], type, thread, data, size);
}

/* A span keeps the start of its name, and no arguments. Anything else is dropped. */
static bool put_oversized(Ring *self, uint8_t type, uint32_t thread, const Payload *payload) {
    if (!self->is_replaying) self->header->dropped++;
    if (type != RECORD_SPAN_BEGIN || payload->failed) return false;
    uint32_t words[MAX_MARK_BYTES / 4 / sizeof(uint32_t)], *name_size = &words[SPAN_NAME_OFFSET / sizeof(uint32_t)];
    memcpy(words, payload->data, sizeof words);
    name_size[-1] = 0; /* the count of arguments */
    *name_size = (uint32_t)Py_MIN(*name_size, sizeof words - SPAN_NAME_OFFSET - sizeof *name_size);
    return put_turning(self, LANE_MARKS, type, thread, words, SPAN_NAME_OFFSET + sizeof *name_size + *name_size);
}

bool ring_append(Recorder *recorder, uint8_t type, uint32_t thread, const Payload *payload) {
    Ring *self = (Ring *)recorder;
    /* The sampler turns its lane itself, between samples. A thread's own word on its name is a mark. */
    if ((type >= RECORD_FRAME && type <= RECORD_SAMPLE) || (type == RECORD_THREAD && thread != thread_id()))
        return !payload->failed && put(&self->lanes[LANE_SAMPLES], type, thread, payload->data, payload->size);
    if (payload->failed || payload->size > MAX_MARK_BYTES) return put_oversized(self, type, thread, payload);
    return put_turning(self, LANE_MARKS, type, thread, payload->data, payload->size);
}

static bool is_open(Ring *self) { return *active_ring == &self->recorder; }

bool ring_make_room_for_sample(Recorder *recorder, bool is_retry) {
    Ring *self = (Ring *)recorder;
    LOCK_STATE();
    bool may_retry = is_open(self) && !is_retry;
    if (may_retry) turn(self, LANE_SAMPLES);
    else if (is_open(self)) self->header->dropped++;
    UNLOCK_STATE();
    return may_retry;
}

static void lay_out(Ring *self) {
    RingHeader *header = self->header;
    header->segment = self->recorder.writer.next;
    header->began_ns = self->recorder.sampled_ns = now_ns();
    for (int number = LANE_MARKS; number <= LANE_SAMPLES; number++) {
        uint32_t count = number == LANE_MARKS ? MARK_CHUNKS : SAMPLE_CHUNKS, first = number * MARK_CHUNKS;
        self->lanes[number] = (RingLane){.chunks = header->chunks + first, .count = count};
        for (uint32_t i = 0; i < count; i++)
            header->chunks[first + i] =
                (RingChunk){0, HEADER_BYTES + number * LANE_BYTES + i * (LANE_BYTES / count), number};
        turn(self, number);
    }
    header->chunk_count = MARK_CHUNKS + SAMPLE_CHUNKS;
    uint64_t magic;
    memcpy(&magic, SEGMENT_MAGIC, sizeof magic);
    __atomic_store_n((uint64_t *)header, magic, __ATOMIC_RELEASE);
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
    self->recorder.writer.next = (SegmentHeader){.version = FORMAT_VERSION,
                                                 .kind = SEGMENT_RING,
                                                 .header_size = HEADER_BYTES,
                                                 .pid = (uint32_t)getpid(),
                                                 .ppid = ppid,
                                                 .birth_ns = birth_ns,
                                                 .pid_namespace = pid_namespace,
                                                 .size = RING_BYTES};
    char *base = NULL;
    int code = lease_take(&self->lease, folder, slots, place, RING_BYTES, &base);
    if (code) {
        Py_DECREF(self);
        errno = code;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    LOCK_STATE();
    self->header = (RingHeader *)base;
    last_epoch++; /* so that each thread gives its name again */
    STORE(*active_ring, &self->recorder);
    lay_out(self);
    UNLOCK_STATE();
    return (PyObject *)self;
}

static PyObject *ring_close(Ring *self, PyObject *unused) {
    /* A child has no such mappings, and may have something else at those addresses. */
    if (recorder_is_inherited(&self->recorder)) Py_RETURN_NONE;
    LOCK_STATE();
    if (is_open(self)) *active_ring = NULL;
    if (self->header) munmap(self->header, RING_BYTES);
    self->header = NULL;
    lease_end(&self->lease);
    UNLOCK_STATE();
    Py_RETURN_NONE;
}

static void ring_dealloc(Ring *self) {
    Py_DECREF(ring_close(self, NULL));
    free(self->lease.path);
    recorder_release_tables(&self->recorder);
    Py_DECREF(self->facts);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *ring_note(Ring *self, PyObject *args) {
    unsigned char type;
    const char *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "by#", &type, &data, &size)) return NULL;
    int lane = type == RECORD_PROCESS || type == RECORD_RESOURCES ? LANE_SAMPLES : LANE_MARKS;
    LOCK_STATE();
    bool written = is_open(self) && put_turning(self, lane, type, thread_id(), data, (size_t)size);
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

static PyObject *ring_keep_until(Ring *self, PyObject *argument) {
    uint64_t keep_ns = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    LOCK_STATE();
    bool is_kept = is_open(self) && lease_renew(&self->lease, keep_ns);
    UNLOCK_STATE();
    return PyBool_FromLong(is_kept);
}

static PyMethodDef ring_methods[] = {
    {"note", METHOD(ring_note), METH_VARARGS, NULL},
    {"set_facts", METHOD(ring_set_facts), METH_VARARGS, NULL},
    {"keep_until", METHOD(ring_keep_until), METH_O, NULL},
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
    return PyModule_AddType(module, &RingType) < 0 ? -1 : PyModule_AddIntMacro(module, RING_BYTES);
}
