/* Protobuf's wire format, and the one packet of Perfetto's that is written by the million. A worker may load
 * no protobuf library: the program could need another version of it. */
#include "encode/encode.h"

enum { VARINT = 0, FIXED64 = 1, SIZED = 2, LONGEST_VARINT = 10 };

static char *put_varint(char *out, uint64_t value) {
    for (; value >= 0x80; value >>= 7) *out++ = (char)(value | 0x80);
    *out++ = (char)value;
    return out;
}

static size_t varint_size(uint64_t value) { return (size_t)(70 - __builtin_clzll(value | 1)) / 7; }

static PyObject *encode_field(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "expected a number and a value");
    uint64_t tag = (uint64_t)PyLong_AsLong(args[0]) << 3;
    if (PyErr_Occurred()) return NULL;
    PyObject *value = args[1];
    char head[2 * LONGEST_VARINT], *end;
    Py_ssize_t size = 0;
    if (PyBytes_Check(value)) {
        size = PyBytes_GET_SIZE(value);
        end = put_varint(put_varint(head, tag | SIZED), (uint64_t)size);
    } else if (PyFloat_Check(value)) {
        double number = PyFloat_AS_DOUBLE(value);
        end = put(put_varint(head, tag | FIXED64), (char *)&number, sizeof number);
    } else {
        end = put_varint(put_varint(head, tag | VARINT), PyLong_AsUnsignedLongLongMask(value));
        if (PyErr_Occurred()) return NULL;
    }
    PyObject *field = PyBytes_FromStringAndSize(NULL, end - head + size);
    if (!field) return NULL;
    char *out = put(PyBytes_AS_STRING(field), head, (size_t)(end - head));
    if (size) put(out, PyBytes_AS_STRING(value), (size_t)size);
    return field;
}

static bool take_varint(const char **at, const char *end, uint64_t *value) {
    *value = 0;
    for (int shift = 0; shift < 64 && *at < end; shift += 7) {
        unsigned char byte = (unsigned char)*(*at)++;
        *value |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80) return true;
    }
    return false;
}

static PyObject *take_field(const char **at, const char *end) {
    uint64_t tag, number;
    PyObject *value;
    bool has_tag = take_varint(at, end, &tag);
    if (has_tag && (tag & 7) == VARINT && take_varint(at, end, &number)) {
        value = PyLong_FromLongLong((long long)number);
    } else if (has_tag && (tag & 7) == SIZED && take_varint(at, end, &number) && number <= (uint64_t)(end - *at)) {
        value = PyBytes_FromStringAndSize(*at, (Py_ssize_t)number);
        *at += number;
    } else if (has_tag && (tag & 7) == FIXED64 && end - *at >= 8) {
        double real;
        memcpy(&real, *at, sizeof real);
        value = PyFloat_FromDouble(real);
        *at += sizeof real;
    } else {
        return PyErr_Format(PyExc_ValueError, "a protobuf field is damaged");
    }
    PyObject *key = value ? PyLong_FromUnsignedLongLong(tag >> 3) : NULL;
    PyObject *field = key ? PyTuple_Pack(2, key, value) : NULL;
    Py_XDECREF(key);
    Py_XDECREF(value);
    return field;
}

static PyObject *decode_fields(PyObject *module, PyObject *message) {
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(message, &data, &size) < 0) return NULL;
    PyObject *fields = PyList_New(0);
    for (const char *at = data; fields && at < data + size;) {
        PyObject *field = take_field(&at, data + size);
        if (!field || PyList_Append(fields, field) < 0) Py_CLEAR(fields);
        Py_XDECREF(field);
    }
    return fields;
}

/* Trace.packet { timestamp, sequence 1, needs interned data, track_event { type, track, details } }.
 * It adds under ROW_ROOM / 2 bytes to its texts. */
static char *put_event(char *out, int64_t time_ns, char type, PyObject *track, PyObject *details) {
    size_t track_size = (size_t)PyBytes_GET_SIZE(track), details_size = details ? (size_t)PyBytes_GET_SIZE(details) : 0;
    size_t event_size = (type ? 2 : 0) + track_size + details_size;
    out = put_varint(put(out, "\x0a", 1), 6 + varint_size((uint64_t)time_ns) + varint_size(event_size) + event_size);
    out = put_varint(put(out, "\x40", 1), (uint64_t)time_ns);
    out = put_varint(put(out, "\x50\x01\x68\x02\x5a", 5), event_size);
    if (type) out = put(out, (char[]){0x48, type}, 2);
    out = put(out, PyBytes_AS_STRING(track), track_size);
    return details ? put(out, PyBytes_AS_STRING(details), details_size) : out;
}

static PyObject *event_packet(PyObject *module, PyObject *args) {
    long long time_ns;
    unsigned char type;
    PyObject *track, *details;
    if (!PyArg_ParseTuple(args, "LbSS", &time_ns, &type, &track, &details)) return NULL;
    char *packet = PyMem_Malloc((size_t)(PyBytes_GET_SIZE(track) + PyBytes_GET_SIZE(details) + ROW_ROOM));
    if (!packet) return PyErr_NoMemory();
    PyObject *result =
        PyBytes_FromStringAndSize(packet, put_event(packet, time_ns, (char)type, track, details) - packet);
    PyMem_Free(packet);
    return result;
}

static char *put_packets(char *out, int64_t start_ns, int64_t end_ns, PyObject *function, PyObject *track) {
    enum { SLICE_BEGIN = 1, SLICE_END = 2 };
    return put_event(put_event(out, start_ns, SLICE_BEGIN, track, function), end_ns, SLICE_END, track, NULL);
}

static PyObject *calls_as_packets(PyObject *module, PyObject *args) { return encode_calls(args, put_packets); }

static PyMethodDef functions[] = {
    {"encode_field", METHOD(encode_field), METH_FASTCALL, NULL},
    {"decode_fields", decode_fields, METH_O, NULL},
    {"event_packet", event_packet, METH_VARARGS, NULL},
    {"calls_as_packets", calls_as_packets, METH_VARARGS, NULL},
    {NULL},
};

int encode_proto_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
