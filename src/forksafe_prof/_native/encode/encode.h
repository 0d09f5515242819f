/* What the encoders share. They keep no state, so a fork or another thread cannot disturb them. */
#ifndef FSPROF_ENCODE_H
#define FSPROF_ENCODE_H

#include "native.h"

#include "record/format.h"

#include <string.h>

/* Sink.calls takes the same rows as the spool holds. */
static inline CallRow row_at(const char *rows, Py_ssize_t offset) {
    CallRow row;
    memcpy(&row, rows + offset, sizeof row); /* the buffer may not be aligned */
    return row;
}

static inline char *put(char *out, const char *data, size_t size) { return (char *)memcpy(out, data, size) + size; }

/* What a format writes for each row. It adds at most ROW_ROOM bytes to its two texts. */
typedef char *(*PutCall)(char *out, int64_t start_ns, int64_t end_ns, PyObject *function, PyObject *track);
#define ROW_ROOM 128
#define BLOCK_SIZE (256 * 1024)

PyObject *encode_calls(PyObject *args, PutCall put_call);
int short_events_setup(PyObject *module);
int encode_setup(PyObject *module);
int encode_json_setup(PyObject *module);
int encode_proto_setup(PyObject *module);

#endif
