/* The export's inner loops that no one format owns. For exact calls, Python encodes each function once, and only
 * times are added here. */
#include "encode/encode.h"

#define SPLIT_BYTES 8192
#define ROW_SIZE ((Py_ssize_t)sizeof(CallRow))

static PyObject *sift_calls(PyObject *module, PyObject *args) {
    Py_buffer rows;
    Py_ssize_t functions;
    long long start_ns, end_ns;
    if (!PyArg_ParseTuple(args, "y*nLL", &rows, &functions, &start_ns, &end_ns)) return NULL;
    PyObject *result = NULL;
    char *plain = NULL;
    if (rows.len % ROW_SIZE) {
        PyErr_Format(PyExc_ValueError, "%zd bytes are not whole rows of calls", rows.len);
    } else if (!(plain = PyMem_Malloc(2 * (size_t)rows.len))) {
        PyErr_NoMemory();
    } else {
        char *odd = plain + rows.len, *plain_end = plain, *odd_end = odd;
        for (Py_ssize_t offset = 0; offset < rows.len; offset += ROW_SIZE) {
            CallRow row = row_at(rows.buf, offset);
            bool is_sound = row.function < functions && row.start_ns <= row.end_ns && row.end_ns <= NEVER_NS;
            int64_t first_ns = (int64_t)row.start_ns, last_ns = (int64_t)row.end_ns;
            if (is_sound && (last_ns < start_ns || first_ns > end_ns)) continue;
            bool is_plain = is_sound && !row.flags && start_ns < first_ns && last_ns < end_ns;
            char **end = is_plain ? &plain_end : &odd_end;
            *end = put(*end, (char *)&row, sizeof row);
        }
        result = Py_BuildValue("y#y#", plain, (Py_ssize_t)(plain_end - plain), odd, (Py_ssize_t)(odd_end - odd));
    }
    PyMem_Free(plain);
    PyBuffer_Release(&rows);
    return result;
}

/* One block a call: that bounds both memory and how long the program's threads wait for the GIL. */
PyObject *encode_calls(PyObject *args, PutCall put_call) {
    const char *rows;
    Py_ssize_t size, offset;
    PyObject *functions, *track;
    long long zero_ns;
    if (!PyArg_ParseTuple(args, "y#nO!SL", &rows, &size, &offset, &PyList_Type, &functions, &track, &zero_ns))
        return NULL;
    if (offset < 0 || size % ROW_SIZE || offset % ROW_SIZE) return PyErr_Format(PyExc_ValueError, "not whole rows");

    Py_ssize_t room = 0, stop = offset;
    for (; stop < size && room < BLOCK_SIZE; stop += ROW_SIZE) {
        uint32_t index = row_at(rows, stop).function;
        if (index >= PyList_GET_SIZE(functions) || !PyBytes_Check(PyList_GET_ITEM(functions, index))) {
            return PyErr_Format(PyExc_ValueError, "function %u has not been encoded", index);
        }
        room += PyBytes_GET_SIZE(PyList_GET_ITEM(functions, index)) + 2 * PyBytes_GET_SIZE(track) + ROW_ROOM;
    }
    PyObject *block = PyBytes_FromStringAndSize(NULL, room);
    if (!block) return NULL;
    char *out = PyBytes_AS_STRING(block);
    for (; offset < stop; offset += ROW_SIZE) {
        CallRow row = row_at(rows, offset);
        int64_t start_ns = (int64_t)(row.start_ns - (uint64_t)zero_ns),
                end_ns = (int64_t)(row.end_ns - (uint64_t)zero_ns);
        out = put_call(out, start_ns, end_ns, PyList_GET_ITEM(functions, row.function), track);
    }
    if (_PyBytes_Resize(&block, out - PyBytes_AS_STRING(block)) < 0) return NULL;
    return Py_BuildValue("Nn", block, stop);
}

static PyObject *record_tuple(RecordHeader header, const char *body, Py_ssize_t body_size) {
    PyObject *items[] = {PyLong_FromLong(header.size_and_type & 0xFF), PyLong_FromUnsignedLong(header.thread),
                         PyLong_FromUnsignedLongLong(header.time_ns), PyBytes_FromStringAndSize(body, body_size)};
    PyObject *record = items[0] && items[1] && items[2] && items[3] ? PyTuple_New(4) : NULL;
    for (int at = 0; at < 4; at++) {
        if (record) PyTuple_SET_ITEM(record, at, items[at]);
        else Py_XDECREF(items[at]);
    }
    return record;
}

static PyObject *split_records(PyObject *module, PyObject *args) {
    const char *data;
    Py_ssize_t length, offset, end;
    if (!PyArg_ParseTuple(args, "y#nn", &data, &length, &offset, &end)) return NULL;
    if (offset < 0 || offset > end || end > length) return PyErr_Format(PyExc_ValueError, "not within the data");
    PyObject *records = PyList_New(0);
    RecordHeader header;
    const Py_ssize_t least = sizeof header;
    for (Py_ssize_t first = offset; records && offset - first < SPLIT_BYTES && end - offset >= least;) {
        memcpy(&header, data + offset, sizeof header);
        Py_ssize_t size = header.size_and_type >> 8;
        if (size < least || size % 8 || size > end - offset) break;
        PyObject *record = record_tuple(header, data + offset + least, size - least);
        if (!record || PyList_Append(records, record) < 0) Py_CLEAR(records);
        Py_XDECREF(record);
        offset += size;
    }
    return records ? Py_BuildValue("Nn", records, offset) : NULL;
}

static PyObject *common_length(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(args[0]) || !PyTuple_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "expected two tuples");
    Py_ssize_t length = 0;
    for (; length < PyTuple_GET_SIZE(args[0]) && length < PyTuple_GET_SIZE(args[1]); length++) {
        int is_equal =
            PyObject_RichCompareBool(PyTuple_GET_ITEM(args[0], length), PyTuple_GET_ITEM(args[1], length), Py_EQ);
        if (is_equal < 0) return NULL;
        if (!is_equal) break;
    }
    return PyLong_FromSsize_t(length);
}

static PyMethodDef functions[] = {
    {"split_records", split_records, METH_VARARGS, NULL},
    {"common_length", METHOD(common_length), METH_FASTCALL, NULL},
    {"sift_calls", sift_calls, METH_VARARGS, NULL},
    {NULL},
};

int encode_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
