/* The recorder: this process's writer for one capture, shared by the threads that hold the GIL. */
#include "record/record.h"

#include <pthread.h>
#include <unistd.h>

static __thread struct {
    uint64_t epoch;
    uint32_t thread; /* a child has a new epoch before it records */
} named;

/* Spans that began in the gap and are still open are recorded from here, as at a capture's start. */
static __attribute__((noinline)) uint64_t try_to_end_gap(Recorder *recorder, uint64_t now) {
    if (!writer_ends_gap(&recorder->writer, now)) return now;
    recorder->has_had_gap = true;
    CALL_PARTS(replay, recorder);
    return now_ns();
}

bool recorder_append(Recorder *recorder, uint8_t type, uint32_t thread, const Payload *payload) {
    if (!recorder) return false;
    if (recorder != *active_recorder) return recorder == *active_ring && ring_append(recorder, type, thread, payload);
    SegmentWriter *writer = &recorder->writer;
    uint64_t now = now_ns();
    /* The window's end is enforced here, so that it holds even if nobody tells this process. */
    if (now >= __atomic_load_n(&writer->control->header->end_ns, __ATOMIC_RELAXED)) return false;
    if (writer->gap_cause) now = try_to_end_gap(recorder, now);
    if (!payload->failed) return writer_append(writer, type, thread, now, payload->data, payload->size);
    writer_count_drop(writer, ENOMEM);
    return false;
}

void recorder_emit(uint8_t type, const Payload *payload) {
    LOCK_STATE();
    recorder_append(*active_recorder, type, thread_id(), payload);
    recorder_append(*active_ring, type, thread_id(), payload);
    UNLOCK_STATE();
}

static PyObject *dict_get(PyObject *dict, PyObject *key) {
    return dict && key && PyDict_Check(dict) ? PyObject_GetItem(dict, key) : NULL;
}

/* threading.current_thread() would register a foreign thread, which leak checkers then list. */
bool recorder_name_thread(Recorder *recorder, unsigned long key, uint32_t thread) {
    PyObject *threads = loaded_attribute("threading", "_active");
    PyObject *boxed_key = PyLong_FromUnsignedLong(key);
    PyObject *object = dict_get(threads, boxed_key);
    PyObject *name = object ? PyObject_GetAttrString(object, "_name") : NULL;
    PyErr_Clear();
    bool found = name && PyUnicode_Check(name);
    if (found) {
        Payload payload;
        payload_init(&payload);
        payload_put_text(&payload, name);
        LOCK_STATE();
        recorder_append(recorder ? recorder : *active_recorder, RECORD_THREAD, thread, &payload);
        if (!recorder) recorder_append(*active_ring, RECORD_THREAD, thread, &payload);
        UNLOCK_STATE();
        payload_free(&payload);
    }
    Py_XDECREF(name);
    Py_XDECREF(object);
    Py_XDECREF(boxed_key);
    Py_XDECREF(threads);
    return found;
}

uint32_t recorder_name_own_thread(void) {
    __typeof__(named) seen = named;
    if (seen.epoch == LOAD(last_epoch)) return seen.thread;
    named.epoch = last_epoch;
    named.thread = thread_id();
    recorder_name_thread(NULL, (unsigned long)pthread_self(), thread_id());
    return thread_id();
}

static PyObject *recorder_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *prefix;
    Control *control;
    unsigned int ppid, writer = 0;
    unsigned long long birth_ns, pid_namespace;
    if (!PyArg_ParseTuple(args, "O&SIKK|I", control_unwrap, &control, &prefix, &ppid, &birth_ns, &pid_namespace,
                          &writer))
        return NULL;
    Recorder *self = (Recorder *)PyType_GenericAlloc(&RecorderType, 0);
    if (!self) return NULL;
    self->path_prefix = Py_NewRef(prefix);
    self->process = process_key();
    SegmentHeader owner = {.pid = (uint32_t)getpid(),
                           .ppid = ppid,
                           .birth_ns = birth_ns,
                           .pid_namespace = pid_namespace,
                           .writer = writer};
    writer_init(&self->writer, control_keep(control), PyBytes_AS_STRING(prefix), owner);
    if (writer) return (PyObject *)self;
    LOCK_STATE();
    self->epoch = ADD(last_epoch, 1);
    STORE(*active_recorder, self);
    CALL_PARTS(replay, self);
    UNLOCK_STATE();
    return (PyObject *)self;
}

static PyObject *recorder_close(Recorder *self, PyObject *unused) {
    /* A child has no such mapping, and may have something else at that address. */
    if (recorder_is_inherited(self)) Py_RETURN_NONE;
    LOCK_STATE();
    if (*active_recorder == self) *active_recorder = NULL;
    writer_close(&self->writer);
    UNLOCK_STATE();
    Py_RETURN_NONE;
}

/* It stays on for the last exit handlers. If it had been freed since, it would not be active. */
void recorder_forget_interpreter(void) {
    if (is_recording()) Py_DECREF(recorder_close(*active_recorder, NULL));
}

static void recorder_dealloc(Recorder *self) {
    Py_DECREF(recorder_close(self, NULL));
    control_release(self->writer.control);
    Py_DECREF(self->path_prefix);
    Py_TYPE(self)->tp_free(self);
}

/* Unlike an event, a note may follow the window's end. */
static PyObject *recorder_note(Recorder *self, PyObject *args) {
    unsigned char type;
    const char *data;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "by#", &type, &data, &size)) return NULL;
    LOCK_STATE();
    bool is_open = self->writer.next.writer ? !recorder_is_inherited(self) : *active_recorder == self;
    bool written = is_open && writer_append(&self->writer, type, thread_id(), now_ns(), data, (size_t)size);
    UNLOCK_STATE();
    return PyBool_FromLong(written);
}

/* For gc.callbacks. In C, so that no signal handler can run in it and have its exception discarded. */
static PyObject *recorder_on_gc(Recorder *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyUnicode_Check(args[0]) || !PyDict_Check(args[1])) Py_RETURN_NONE;
    if (PyUnicode_CompareWithASCIIString(args[0], "start") == 0) {
        self->gc_began_ns = now_ns();
        Py_RETURN_NONE;
    }
    /* A collection alone does not open a segment: this may be a child on its way to exec. */
    if (!self->gc_began_ns || !self->writer.base) Py_RETURN_NONE;
    Payload payload;
    payload_init(&payload);
    payload_put_u64(&payload, self->gc_began_ns);
    static const char *const keys[] = {"generation", "collected"};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(keys); i++) {
        PyObject *value = PyDict_GetItemString(args[1], keys[i]);
        payload_put_u32(&payload, value ? (uint32_t)PyLong_AsUnsignedLongMask(value) : 0);
    }
    PyErr_Clear();
    self->gc_began_ns = 0;
    LOCK_STATE();
    recorder_append(self, RECORD_GC, thread_id(), &payload);
    UNLOCK_STATE();
    Py_RETURN_NONE;
}

static PyMethodDef recorder_methods[] = {
    {"note", METHOD(recorder_note), METH_VARARGS, NULL},
    {"on_gc", METHOD(recorder_on_gc), METH_FASTCALL, NULL},
    {"close", METHOD(recorder_close), METH_NOARGS, NULL},
    {NULL},
};

PyTypeObject RecorderType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "forksafe_prof._native.core.Recorder",
    .tp_basicsize = sizeof(Recorder),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = recorder_new,
    .tp_dealloc = (destructor)recorder_dealloc,
    .tp_methods = recorder_methods,
};

int recorder_setup(PyObject *module) { return type_add(module, &RecorderType); }
