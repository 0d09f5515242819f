/* Takes one sample of every Python thread. It is C so that no thread moves while its stack is read. */
#include "sample/sample.h"

/* A deeper stack keeps its outermost frames, so that it still lines up with its neighbours in time. */
#define MAX_DEPTH 1024
#define MAX_IDS 100000

typedef struct {
    unsigned long key;
    uint32_t thread;
    size_t depth; /* followed by that many code objects, innermost first */
} ThreadSnapshot;

static void keep_code(PyCodeObject *code, void *context) {
    Payload *snapshots = context;
    if (!snapshots->failed) payload_put(snapshots, &code, sizeof code);
    if (!snapshots->failed) Py_INCREF(code);
}

static void snapshot_thread(Payload *snapshots, PyThreadState *thread) {
    size_t offset = snapshots->size;
    ThreadSnapshot snapshot = {.key = thread->thread_id, .thread = (uint32_t)thread->native_thread_id};
    payload_put(snapshots, &snapshot, sizeof snapshot);
    if (snapshots->failed) return;
    internals_walk_stack(thread, keep_code, snapshots);
    size_t depth = (snapshots->size - offset - sizeof snapshot) / sizeof(PyCodeObject *);
    ((ThreadSnapshot *)(snapshots->data + offset))->depth = depth;
    if (!depth) snapshots->size = offset;
}

/* Returns the moment. Any later, it would include waiting for a CPU that the threads we wake have taken. */
static uint64_t snapshot_all(Payload *snapshots) {
    PyThreadState *own = PyThreadState_Get();
    /* With the GIL, this hides the pause from everyone; a finalizer must not run under the list's lock. */
#if PY_VERSION_HEX < 0x030C0000
    int gc_was_enabled = PyGC_Disable();
#endif
    internals_lock_threads();
    for (PyThreadState *thread = PyInterpreterState_ThreadHead(own->interp); thread; thread = thread->next) {
        if (snapshots->failed || !internals_thread_is_ready(thread)) break;
        if (thread != own && !door_owns_state(thread)) snapshot_thread(snapshots, thread);
    }
    uint64_t taken_ns = now_ns();
    internals_unlock_threads();
#if PY_VERSION_HEX < 0x030C0000
    if (gc_was_enabled) PyGC_Enable();
#endif
    return taken_ns;
}

static bool append(Recorder *self, uint8_t type, uint32_t thread, Payload *payload) {
    LOCK_STATE();
    bool written = recorder_append(self, type, thread, payload);
    UNLOCK_STATE();
    payload_free(payload);
    return written;
}

/* In the next four, id 0 means that the definition could not be written. */
static uint32_t known_id(Recorder *self, PyObject *key) {
    PyObject *id = PyDict_GetItemWithError(self->sampled_ids, key);
    return id ? (uint32_t)PyLong_AsUnsignedLong(id) : 0;
}

static uint32_t define(Recorder *self, PyObject *key, uint8_t type, Payload *payload) {
    uint32_t id = (uint32_t)PyDict_GET_SIZE(self->sampled_ids) + 1;
    memcpy(payload->data, &id, sizeof id);
    PyObject *boxed = append(self, type, 0, payload) ? PyLong_FromUnsignedLong(id) : NULL;
    if (!boxed || PyDict_SetItem(self->sampled_ids, key, boxed) < 0) id = 0;
    Py_XDECREF(boxed);
    return id;
}

static uint32_t frame_id(Recorder *self, PyCodeObject *code) {
    PyObject *key = PyLong_FromVoidPtr(code);
    uint32_t id = key ? known_id(self, key) : 0;
    if (key && !id && PyList_Append(self->sampled_codes, (PyObject *)code) == 0) {
        Payload payload;
        payload_init(&payload);
        payload_put_u32(&payload, 0);
        payload_put_u32(&payload, (uint32_t)code->co_firstlineno);
        payload_put_text(&payload, code->co_qualname);
        payload_put_text(&payload, code->co_filename);
        id = define(self, key, RECORD_FRAME, &payload);
        if (!id) PySequence_DelItem(self->sampled_codes, PyList_GET_SIZE(self->sampled_codes) - 1);
    }
    Py_XDECREF(key);
    return id;
}

static uint32_t stack_id(Recorder *self, PyCodeObject **codes, size_t depth) {
    PyObject *key = PyBytes_FromStringAndSize((const char *)codes, (Py_ssize_t)(depth * sizeof *codes));
    uint32_t id = key ? known_id(self, key) : 0;
    if (key && !id) {
        Payload payload;
        payload_init(&payload);
        payload_put_u32(&payload, 0);
        payload_put_u32(&payload, (uint32_t)depth);
        uint32_t frame = 1;
        for (size_t i = depth; frame && i-- > 0;) payload_put_u32(&payload, frame = frame_id(self, codes[i]));
        if (frame) id = define(self, key, RECORD_STACK, &payload);
        else payload_free(&payload);
    }
    Py_XDECREF(key);
    return id;
}

static uint64_t cpu_time_ns(uint32_t thread) {
    clockid_t clock = (clockid_t)(~thread << 3 | 6); /* the kernel's id for one thread's CPU clock */
    struct timespec used;
    return clock_gettime(clock, &used) ? 0 : (uint64_t)used.tv_sec * 1000000000ULL + (uint64_t)used.tv_nsec;
}

static void name_once(Recorder *self, const ThreadSnapshot *snapshot) {
    PyObject *thread = PyLong_FromUnsignedLong(snapshot->thread);
    if (thread && PySet_Contains(self->named_threads, thread) == 0 &&
        recorder_name_thread(self, snapshot->key, snapshot->thread))
        PySet_Add(self->named_threads, thread);
    Py_XDECREF(thread);
}

static bool write_sample(Recorder *self, const ThreadSnapshot *snapshot, PyCodeObject **codes, uint64_t taken_ns) {
    size_t cut = snapshot->depth > MAX_DEPTH ? snapshot->depth - MAX_DEPTH : 0;
    uint32_t stack = stack_id(self, codes + cut, snapshot->depth - cut);
    bool written = false;
    if (stack) {
        name_once(self, snapshot);
        Payload payload;
        payload_init(&payload);
        payload_put_u64(&payload, self->sampled_ns);
        payload_put_u64(&payload, taken_ns);
        payload_put_u64(&payload, cpu_time_ns(snapshot->thread));
        payload_put_u32(&payload, stack);
        payload_put_u32(&payload, (uint32_t)cut);
        written = append(self, RECORD_SAMPLE, snapshot->thread, &payload);
    }
    PyErr_Clear();
    return written;
}

/* Ids start again when the tables are full. A later definition replaces an earlier one for the reader. */
static bool prepare_tables(Recorder *self) {
    if (self->sampled_ids && PyDict_GET_SIZE(self->sampled_ids) < MAX_IDS && !self->ids_are_stale) return true;
    self->ids_are_stale = false;
    Py_CLEAR(self->sampled_ids);
    Py_XSETREF(self->sampled_codes, PyList_New(0));
    Py_XSETREF(self->named_threads, PySet_New(NULL));
    if (self->sampled_codes && self->named_threads) self->sampled_ids = PyDict_New();
    return self->sampled_ids != NULL;
}

/* A ring's chunk is read without the one before, so a sample that does not fit starts again in the next. */
static void keep_sample(Recorder *self, const ThreadSnapshot *snapshot, PyCodeObject **codes, uint64_t taken_ns) {
    for (bool is_retry = false; prepare_tables(self); is_retry = true) {
        if (write_sample(self, snapshot, codes, taken_ns) || self->epoch || !ring_make_room_for_sample(self, is_retry))
            return;
    }
    PyErr_Clear();
}

static PyObject *sample(PyObject *module, PyObject *recorder) {
    if (!Py_IS_TYPE(recorder, &RecorderType) && !Py_IS_TYPE(recorder, &RingType))
        return PyErr_Format(PyExc_TypeError, "expected a Recorder or a Ring");
    Recorder *self = (Recorder *)recorder;
    long threads = 0;
    Payload snapshots;
    payload_init(&snapshots);
    uint64_t taken_ns = snapshot_all(&snapshots);
    for (size_t offset = 0; offset < snapshots.size; threads++) {
        ThreadSnapshot *snapshot = (ThreadSnapshot *)(snapshots.data + offset);
        PyCodeObject **codes = (PyCodeObject **)(snapshot + 1);
        if (!snapshots.failed) keep_sample(self, snapshot, codes, taken_ns);
        for (size_t i = 0; i < snapshot->depth; i++) Py_DECREF(codes[i]);
        offset += sizeof *snapshot + snapshot->depth * sizeof *codes;
    }
    if (snapshots.failed) {
        append(self, RECORD_SAMPLE, 0, &snapshots); /* counts the drop */
    } else {
        self->sampled_ns = taken_ns;
        payload_free(&snapshots);
    }
    return PyLong_FromLong(threads);
}

static PyMethodDef functions[] = {
    {"sample", sample, METH_O, NULL},
    {NULL},
};

int sampler_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
