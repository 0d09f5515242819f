/* Formats slices as JSON. Only the usual ones: whatever needs escaping or much room is left to chrome.py. */
#include "encode/encode.h"

#include <math.h>

#define LONGEST_NUMBER 32
#define PUT(out, literal) put(out, literal, sizeof literal - 1)

static char *put_decimal(char *out, int64_t value, int decimals) {
    char digits[LONGEST_NUMBER], *end = digits + sizeof digits, *at = end;
    uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value;
    for (int place = 0; place < decimals; place++, rest /= 10) *--at = (char)('0' + rest % 10);
    if (decimals) *--at = '.';
    do *--at = (char)('0' + rest % 10);
    while (rest /= 10);
    if (value < 0) *--at = '-';
    return put(out, at, (size_t)(end - at));
}

static int64_t minus(int64_t a, int64_t b) { return (int64_t)((uint64_t)a - (uint64_t)b); }

static char *put_times(char *out, int64_t start_ns, int64_t end_ns) {
    out = PUT(put_decimal(out, start_ns, 3), ",\"dur\":");
    return put_decimal(out, minus(end_ns, start_ns), 3);
}

static char *put_call(char *out, int64_t start_ns, int64_t end_ns, PyObject *function, PyObject *track) {
    out = put(out, PyBytes_AS_STRING(function), (size_t)PyBytes_GET_SIZE(function));
    out = put(out, PyBytes_AS_STRING(track), (size_t)PyBytes_GET_SIZE(track));
    return PUT(put_times(out, start_ns, end_ns), "}");
}

static PyObject *calls_as_json(PyObject *module, PyObject *args) { return encode_calls(args, put_call); }

/* NULL, with no error set, if the value is not plain or would pass `limit`; otherwise the result is below `limit`.
 * So a caller may add what fits in the slack beyond it, unchecked. No Python code runs, so nothing changes. */
static char *put_value(char *out, const char *limit, PyObject *value, int depth) {
    if (limit - out < 2 * LONGEST_NUMBER || depth > 8) return NULL;
    if (PyUnicode_CheckExact(value)) {
        Py_ssize_t size = PyUnicode_GET_LENGTH(value);
        if (!PyUnicode_IS_ASCII(value) || size + 2 >= limit - out) return NULL;
        const char *text = PyUnicode_DATA(value);
        bool is_plain = true;
        for (Py_ssize_t i = 0; i < size; i++) is_plain &= (text[i] >= ' ') & (text[i] != '"') & (text[i] != '\\');
        return is_plain ? PUT(put(PUT(out, "\""), text, (size_t)size), "\"") : NULL;
    }
    if (PyLong_CheckExact(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return overflow ? NULL : put_decimal(out, number, 0);
    }
    if (PyFloat_CheckExact(value) && isfinite(PyFloat_AS_DOUBLE(value))) {
        char *text = PyOS_double_to_string(PyFloat_AS_DOUBLE(value), 'r', 0, Py_DTSF_ADD_DOT_0, NULL);
        out = text ? put(out, text, strlen(text)) : (PyErr_Clear(), NULL);
        PyMem_Free(text);
        return out;
    }
    if (value == Py_None) return PUT(out, "null");
    if (PyBool_Check(value)) return value == Py_True ? PUT(out, "true") : PUT(out, "false");
    bool is_list = PyList_CheckExact(value);
    if (!is_list && !PyDict_CheckExact(value)) return NULL;

    const char *first = out = is_list ? PUT(out, "[") : PUT(out, "{");
    PyObject *key = NULL, *item;
    for (Py_ssize_t at = 0; is_list ? at < PyList_GET_SIZE(value) : PyDict_Next(value, &at, &key, &item);) {
        if (out != first) *out++ = ',';
        if (is_list) item = PyList_GET_ITEM(value, at++);
        else if (PyUnicode_CheckExact(key) && (out = put_value(out, limit, key, 0))) *out++ = ':';
        else return NULL;
        if (!(out = put_value(out, limit, item, depth + 1))) return NULL;
    }
    *out++ = is_list ? ']' : '}';
    return out < limit ? out : NULL;
}

static PyObject *slice_as_json(PyObject *module, PyObject *args) {
    long long pid, tid, start_ns, end_ns;
    PyObject *category, *name, *arguments;
    if (!PyArg_ParseTuple(args, "LLOOLLO", &pid, &tid, &category, &name, &start_ns, &end_ns, &arguments)) return NULL;
    /* Small, since the program's thread may have little stack. The slack holds all between the name and the arguments.
     */
    char event[2048], *limit = event + sizeof event - 256;
    char *out = put_value(PUT(event, ",\n{\"ph\":\"X\",\"cat\":"), limit, category, 0);
    if (!out || !(out = put_value(PUT(out, ",\"name\":"), limit, name, 0))) Py_RETURN_NONE;
    out = put_decimal(PUT(out, ",\"pid\":"), pid, 0);
    out = put_decimal(PUT(out, ",\"tid\":"), tid, 0);
    out = PUT(put_times(PUT(out, ",\"ts\":"), start_ns, end_ns), ",\"args\":");
    if (!(out = arguments == Py_None ? PUT(out, "{}") : put_value(out, limit, arguments, 0))) Py_RETURN_NONE;
    return PyBytes_FromStringAndSize(event, PUT(out, "}") - event);
}

static bool take_pair(PyObject *pair, int64_t numbers[2]) {
    if (!pair || !PyTuple_GetItem(pair, 1)) return false;
    for (int at = 0; at < 2; at++) {
        numbers[at] = PyLong_AsLongLong(PyTuple_GET_ITEM(pair, at));
        if (numbers[at] == -1 && PyErr_Occurred()) return false;
    }
    return true;
}

typedef struct {
    PyObject *encode; /* gives the two texts of a function */
    long long zero_ns, brief_ns;
} FrameFormat;

/* Appends one slice to `block`, of which `*used` bytes are in use. */
static bool add_frame(PyObject *block, Py_ssize_t *used, const FrameFormat *format, PyObject *function,
                      const int64_t track[2], const int64_t start[2], const int64_t end[2]) {
    PyObject *texts = PyObject_CallOneArg(format->encode, function);
    if (!texts) return false;
    PyObject *before = PyTuple_GetItem(texts, 0), *after = before ? PyTuple_GetItem(texts, 1) : NULL;
    Py_ssize_t before_size = after ? PyBytes_Size(before) : -1, after_size = before_size < 0 ? -1 : PyBytes_Size(after);
    Py_ssize_t needed = *used + before_size + after_size + 8 * LONGEST_NUMBER;
    bool has_room =
        after_size >= 0 && (needed <= PyByteArray_GET_SIZE(block) || !PyByteArray_Resize(block, 2 * needed));
    if (has_room) {
        char *out = put(PyByteArray_AS_STRING(block) + *used, PyBytes_AS_STRING(before), (size_t)before_size);
        out = put_decimal(PUT(put_decimal(out, track[0], 0), ",\"tid\":"), track[1], 0);
        out = put_times(PUT(out, ",\"ts\":"), start[0], end[0]);
        if (minus(end[0], start[0]) >= format->brief_ns) {
            out = put_decimal(put(out, PyBytes_AS_STRING(after), (size_t)after_size), start[1], 0);
            out = PUT(put_decimal(PUT(out, ",\"cpu_us\":"), minus(end[1], start[1]), 0), "}");
        }
        *used = PUT(out, "}") - PyByteArray_AS_STRING(block);
    }
    Py_DECREF(texts);
    return has_room;
}

/* `ended` is an EndedFrames. */
static bool add_frames(PyObject *block, Py_ssize_t *used, const FrameFormat *format, PyObject *ended) {
    int64_t track[2], start[2], end[2];
    if (!take_pair(PyTuple_GetItem(ended, 3), end) || !take_pair(PyTuple_GetItem(ended, 0), track)) return false;
    PyObject *functions = PyTuple_GetItem(ended, 1), *starts = PyTuple_GetItem(ended, 2);
    end[0] = minus(end[0], format->zero_ns);
    Py_ssize_t count = PyTuple_Size(functions);
    for (Py_ssize_t at = 0; at < count; at++) {
        if (!take_pair(PyList_GetItem(starts, at), start)) return false;
        start[0] = minus(start[0], format->zero_ns);
        if (!add_frame(block, used, format, PyTuple_GET_ITEM(functions, at), track, start, end)) return false;
    }
    return count >= 0;
}

static PyObject *frames_as_json(PyObject *module, PyObject *args) {
    PyObject *ended;
    Py_ssize_t done, used = 0;
    FrameFormat format;
    if (!PyArg_ParseTuple(args, "O!nOLL", &PyList_Type, &ended, &done, &format.encode, &format.zero_ns,
                          &format.brief_ns))
        return NULL;
    PyObject *block = PyByteArray_FromStringAndSize(NULL, 2 * BLOCK_SIZE);
    for (; block && done < PyList_GET_SIZE(ended) && used < BLOCK_SIZE; done++) {
        PyObject *frames = Py_XNewRef(PyList_GetItem(ended, done)); /* `encode` can run Python code */
        if (!frames || !add_frames(block, &used, &format, frames)) Py_CLEAR(block);
        Py_XDECREF(frames);
    }
    PyObject *result = block ? Py_BuildValue("y#n", PyByteArray_AS_STRING(block), used, done) : NULL;
    Py_XDECREF(block);
    return result;
}

static PyObject *counter_as_json(PyObject *module, PyObject *args) {
    PyObject *start, *value;
    long long time_ns;
    if (!PyArg_ParseTuple(args, "SLO", &start, &time_ns, &value)) return NULL;
    PyObject *text = PyObject_Repr(value);
    Py_ssize_t size;
    const char *number = text ? PyUnicode_AsUTF8AndSize(text, &size) : NULL;
    PyObject *event = number ? PyBytes_FromStringAndSize(NULL, PyBytes_GET_SIZE(start) + size + ROW_ROOM) : NULL;
    if (event) {
        char *out = put(PyBytes_AS_STRING(event), PyBytes_AS_STRING(start), (size_t)PyBytes_GET_SIZE(start));
        out = put(PUT(put_decimal(out, time_ns, 3), ",\"args\":{\"value\":"), number, (size_t)size);
        _PyBytes_Resize(&event, PUT(out, "}}") - PyBytes_AS_STRING(event));
    }
    Py_XDECREF(text);
    return event;
}

static PyMethodDef functions[] = {
    {"counter_as_json", counter_as_json, METH_VARARGS, NULL},
    {"frames_as_json", frames_as_json, METH_VARARGS, NULL},
    {"calls_as_json", calls_as_json, METH_VARARGS, NULL},
    {"slice_as_json", slice_as_json, METH_VARARGS, NULL},
    {NULL},
};

int encode_json_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
