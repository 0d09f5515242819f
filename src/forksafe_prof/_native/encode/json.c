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

static char *put_times(char *out, int64_t start_ns, int64_t end_ns) {
    out = PUT(put_decimal(out, start_ns, 3), ",\"dur\":");
    return put_decimal(out, (int64_t)((uint64_t)end_ns - (uint64_t)start_ns), 3);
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

static PyMethodDef functions[] = {
    {"calls_as_json", calls_as_json, METH_VARARGS, NULL},
    {"slice_as_json", slice_as_json, METH_VARARGS, NULL},
    {NULL},
};

int encode_json_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
