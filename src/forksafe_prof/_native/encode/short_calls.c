/* Leaves out short exact calls, which come faster than Python can look at them. It keeps no state. */
#include "encode/encode.h"

/* Of the calls of one function that were left out. */
typedef struct {
    uint64_t count, total_ns, longest_ns, since_ns, until_ns;
} Sums;

static void add(Sums *sums, CallRow row) {
    uint64_t length_ns = row.end_ns - row.start_ns;
    if (!sums->count++ || row.start_ns < sums->since_ns) sums->since_ns = row.start_ns;
    sums->until_ns = Py_MAX(sums->until_ns, row.end_ns);
    sums->longest_ns = Py_MAX(sums->longest_ns, length_ns);
    sums->total_ns += length_ns;
}

static PyObject *drop_short_calls(PyObject *module, PyObject *args) {
    const char *rows;
    Py_ssize_t size;
    unsigned long long least_ns;
    Py_buffer sums;
    if (!PyArg_ParseTuple(args, "y#Kw*", &rows, &size, &least_ns, &sums)) return NULL;
    size_t functions = (size_t)sums.len / sizeof(Sums);
    PyObject *kept = PyBytes_FromStringAndSize(NULL, size);
    Py_ssize_t kept_size = 0;
    for (Py_ssize_t offset = 0; kept && size - offset >= (Py_ssize_t)sizeof(CallRow); offset += sizeof(CallRow)) {
        CallRow row = row_at(rows, offset);
        bool is_sound = row.function < functions && row.start_ns <= row.end_ns && row.end_ns <= NEVER_NS;
        if (is_sound && row.end_ns - row.start_ns < least_ns) {
            add((Sums *)sums.buf + row.function, row);
        } else {
            memcpy(PyBytes_AS_STRING(kept) + kept_size, &row, sizeof row);
            kept_size += sizeof row;
        }
    }
    PyBuffer_Release(&sums);
    if (kept) _PyBytes_Resize(&kept, kept_size); /* it clears `kept` if it fails */
    return kept;
}

static PyMethodDef functions[] = {
    {"drop_short_calls", drop_short_calls, METH_VARARGS, NULL},
    {NULL},
};

int short_calls_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
