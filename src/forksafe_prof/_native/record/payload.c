/* Turns the program's values into record bytes. A value's own failure is never raised from here. */
#include "record/record.h"

#define MAX_CHARACTERS 65536

static PyObject *find_interruption;

void payload_put_slowly(Payload *payload, const void *data, size_t size) {
    size_t capacity = 2 * (payload->size + size);
    char *grown = payload->failed ? NULL : malloc(capacity);
    if (!grown) {
        payload->failed = true;
        return;
    }
    memcpy(grown, payload->data, payload->size);
    memcpy(grown + payload->size, data, size);
    payload_free(payload);
    payload->data = grown;
    payload->size += size;
    payload->capacity = capacity;
}

static void put_bytes(Payload *payload, const char *data, size_t size) {
    payload_put_u32(payload, (uint32_t)size);
    payload_put(payload, data, size);
}

void payload_put_text(Payload *payload, PyObject *text) {
    Py_ssize_t length = PyUnicode_GET_LENGTH(text);
    if (length <= MAX_CHARACTERS && PyUnicode_IS_COMPACT_ASCII(text)) {
        put_bytes(payload, PyUnicode_DATA(text), (size_t)length);
        return;
    }
    PyObject *kept = length <= MAX_CHARACTERS ? Py_NewRef(text) : PyUnicode_Substring(text, 0, MAX_CHARACTERS);
    if (kept && length > MAX_CHARACTERS)
        Py_SETREF(kept, PyUnicode_FromFormat("%U... (%zd more characters)", kept, length - MAX_CHARACTERS));
    PyObject *encoded = kept ? PyUnicode_AsEncodedString(kept, "utf-8", "backslashreplace") : NULL;
    if (encoded) {
        put_bytes(payload, PyBytes_AS_STRING(encoded), (size_t)PyBytes_GET_SIZE(encoded));
    } else {
        PyErr_Clear();
        payload->failed = true;
    }
    Py_XDECREF(encoded);
    Py_XDECREF(kept);
}

/* Each import sets it. The last one is not released, since it may belong to an interpreter that has ended. */
void payload_set_interruption_finder(PyObject *finder) { STORE(find_interruption, Py_NewRef(finder)); }

/* After a value's own method has failed. Signal handlers run inside it, as they do in any of the program's code, so the
 * exception may be meant for the program. If so, that is left raised, and this returns -1. */
int payload_discard_failure(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    PyObject *found = find_interruption ? ask_quietly(find_interruption, &error, 1) : NULL;
    Py_XDECREF(type), Py_XDECREF(error), Py_XDECREF(traceback);
    if (!found || found == Py_None) return Py_XDECREF(found), 0;
    PyErr_Restore(Py_NewRef(Py_TYPE(found)), found, PyException_GetTraceback(found));
    return -1;
}

static int put_rendered(Payload *payload, PyObject *object, PyObject *(*render)(PyObject *)) {
    PyObject *text = render ? render(object) : NULL;
    if (text) {
        payload_put_text(payload, text);
        Py_DECREF(text);
        return 0;
    }
    if (render && payload_discard_failure() < 0) return -1;
    const char *type = Py_TYPE(object)->tp_name;
    payload_put_u32(payload, (uint32_t)(strlen(type) + sizeof "< object>" - 1));
    payload_put(payload, "<", 1);
    payload_put(payload, type, strlen(type));
    payload_put(payload, " object>", sizeof " object>" - 1);
    return 0;
}

int payload_put_name(Payload *payload, PyObject *name, bool may_run_python) {
    if (!PyUnicode_Check(name)) return put_rendered(payload, name, may_run_python ? PyObject_Str : NULL);
    payload_put_text(payload, name);
    return 0;
}

static void put_tagged(Payload *payload, uint8_t tag, const void *data, size_t size) {
    payload_put(payload, &tag, 1);
    payload_put(payload, data, size);
}

int payload_put_value(Payload *payload, PyObject *value, bool may_run_python) {
    if (value == Py_None || PyBool_Check(value)) {
        put_tagged(payload, value == Py_None ? VALUE_NONE : value == Py_True ? VALUE_TRUE : VALUE_FALSE, "", 0);
        return 0;
    }
    if (PyFloat_Check(value)) {
        double number = PyFloat_AS_DOUBLE(value);
        put_tagged(payload, VALUE_FLOAT, &number, sizeof number);
        return 0;
    }
    if (PyLong_CheckExact(value)) {
        int overflow;
        int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (!overflow) {
            put_tagged(payload, VALUE_INT, &number, sizeof number);
            return 0;
        }
    }
    put_tagged(payload, VALUE_TEXT, "", 0);
    if (!PyUnicode_Check(value)) return put_rendered(payload, value, may_run_python ? PyObject_Repr : NULL);
    payload_put_text(payload, value);
    return 0;
}
