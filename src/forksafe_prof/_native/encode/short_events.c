/* Leaves out short exact calls and GPU records, which come faster than Python can look at them. */
#include "encode/encode.h"

/* Of the events of one name that were left out. */
typedef struct {
    uint64_t count, total_ns, longest_ns, since_ns, until_ns;
} Sums;

static void add(Sums *sums, uint64_t start_ns, uint64_t length_ns) {
    if (!sums->count++ || start_ns < sums->since_ns) sums->since_ns = start_ns;
    sums->until_ns = Py_MAX(sums->until_ns, start_ns + length_ns);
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
            add((Sums *)sums.buf + row.function, row.start_ns, row.end_ns - row.start_ns);
        } else {
            memcpy(PyBytes_AS_STRING(kept) + kept_size, &row, sizeof row);
            kept_size += sizeof row;
        }
    }
    PyBuffer_Release(&sums);
    if (kept) _PyBytes_Resize(&kept, kept_size); /* it clears `kept` if it fails */
    return kept;
}

/* Where the bodies of GPU records have what we need. Each begins with its start and its end. */
typedef struct {
    Py_ssize_t size, correlation_at, name_at;
} GpuBody;

static const GpuBody KERNEL = {88, 36, 48}, TRANSFER = {80, 36, 56}, CALL = {32, 24, 16};

typedef struct {
    Sums sums;
    uint64_t least_ns, is_launch;
} GpuName;

/* What is known of a correlation id, by its low bits. Those in one list of records are much closer than this. */
#define CORRELATIONS (1u << 22)
enum { WORK_WENT = 1, WORK_STAYS = 2 };

typedef struct {
    PyObject *names;
    uint8_t *correlations;
    uint64_t latest_end_ns; /* of the calls after this one */
} GpuSieve;

/* Whether the record goes; -1 with an exception. Calls are judged only after all the work. */
static int is_dropped(GpuSieve *sieve, PyObject *record, bool judges_calls) {
    if (!PyTuple_Check(record) || PyTuple_GET_SIZE(record) != 4 || !PyBytes_Check(PyTuple_GET_ITEM(record, 3)))
        return PyErr_SetString(PyExc_TypeError, "not a record"), -1;
    long type = PyLong_AsLong(PyTuple_GET_ITEM(record, 0));
    if (type == -1 && PyErr_Occurred()) return -1;
    const GpuBody *places = judges_calls                  ? (type == RECORD_GPU_CALL ? &CALL : NULL)
                            : type == RECORD_GPU_KERNEL   ? &KERNEL
                            : type == RECORD_GPU_TRANSFER ? &TRANSFER
                                                          : NULL;
    if (!places || PyBytes_GET_SIZE(PyTuple_GET_ITEM(record, 3)) < places->size) return 0;
    const char *body = PyBytes_AS_STRING(PyTuple_GET_ITEM(record, 3));
    uint64_t times_ns[2];
    uint32_t correlation;
    memcpy(times_ns, body, sizeof times_ns);
    memcpy(&correlation, body + places->correlation_at, sizeof correlation);
    uint64_t length_ns = times_ns[1] > times_ns[0] ? times_ns[1] - times_ns[0] : 0;
    uint8_t *known = &sieve->correlations[correlation % CORRELATIONS];

    char key[13] = {(char)type};
    memcpy(key + 1, body + places->name_at, 8);
    if (judges_calls) memcpy(key + 9, body + CALL.size - 4, 4);
    PyObject *boxed = PyBytes_FromStringAndSize(key, sizeof key);
    PyObject *found = boxed ? PyObject_GetItem(sieve->names, boxed) : NULL;
    Py_XDECREF(boxed);
    if (!found) return -1;
    if (!PyByteArray_Check(found) || PyByteArray_GET_SIZE(found) != sizeof(GpuName)) {
        Py_DECREF(found);
        return PyErr_SetString(PyExc_TypeError, "not a name's figures"), -1;
    }
    GpuName *name = (GpuName *)PyByteArray_AS_STRING(found);
    bool goes = length_ns < name->least_ns;
    if (judges_calls) {
        goes = goes && times_ns[1] <= sieve->latest_end_ns && (!name->is_launch || *known == WORK_WENT);
        sieve->latest_end_ns = Py_MAX(sieve->latest_end_ns, times_ns[1]);
    } else {
        *known |= goes ? WORK_WENT : WORK_STAYS;
    }
    if (goes) add(&name->sums, times_ns[0], length_ns);
    Py_DECREF(found);
    return goes;
}

static PyObject *drop_short_gpu_records(PyObject *module, PyObject *args) {
    PyObject *records;
    GpuSieve sieve = {0};
    if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &records, &sieve.names)) return NULL;
    if (!(sieve.correlations = PyMem_Calloc(CORRELATIONS, 1))) return PyErr_NoMemory();
    PyObject *stays = PyBytes_FromStringAndSize(NULL, PyTuple_GET_SIZE(records));
    for (int judges_calls = 0; judges_calls < 2; judges_calls++) {
        for (Py_ssize_t i = PyTuple_GET_SIZE(records); stays && i--;) {
            int goes = is_dropped(&sieve, PyTuple_GET_ITEM(records, i), judges_calls);
            if (goes < 0) Py_CLEAR(stays);
            else if (goes || !judges_calls) PyBytes_AS_STRING(stays)[i] = !goes;
        }
    }
    PyMem_Free(sieve.correlations);
    return stays;
}

static PyMethodDef functions[] = {
    {"drop_short_gpu_records", drop_short_gpu_records, METH_VARARGS, NULL},
    {"drop_short_calls", drop_short_calls, METH_VARARGS, NULL},
    {NULL},
};

int short_events_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
