/* Copies a str of any kind as UTF-8, or a C string, and compares the copies. */
#include "cpython/reader_parts.h"

static char *put_character(char *to, Py_UCS4 c) {
    if (c > 0x10FFFF) c = 0xFFFD;
    if (Py_UNICODE_IS_SURROGATE(c)) { /* UTF-8 has none, so it is written as `backslashreplace` would */
        *to++ = '\\', *to++ = 'u';
        for (int shift = 12; shift >= 0; shift -= 4) *to++ = "0123456789abcdef"[c >> shift & 15];
        return to;
    }
    int more = (c >= 0x80) + (c >= 0x800) + (c >= 0x10000);
    *to++ = (char)(more ? 0xFF80 >> more | c >> 6 * more : c);
    while (more--) *to++ = (char)(0x80 | (c >> 6 * more & 0x3F));
    return to;
}

static uintptr_t find_characters(Copier *copier, uintptr_t string, const PyASCIIObject *head) {
    if (!head->state.compact) return copy_pointer(copier, string + offsetof(PyUnicodeObject, data)); /* a subclass */
    return string + (head->state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject));
}

static bool is_str(Reader *reader, uintptr_t object) {
    uintptr_t type = copy_pointer(&reader->copier, object + offsetof(PyObject, ob_type));
    return type == reader->addresses.str_type ||
           copy_pointer(&reader->copier, type + offsetof(PyTypeObject, tp_flags)) & Py_TPFLAGS_UNICODE_SUBCLASS;
}

/* A long one keeps its end, where a path has its file name. */
int copy_text(Reader *reader, uintptr_t string, char to[MAX_TEXT_BYTES], Extent *source) {
    Copier *copier = &reader->copier;
    PyASCIIObject head;
    if (!is_str(reader, string) || !copy_bytes(copier, &head, string, sizeof head)) return -1;
    size_t width = head.state.kind;
    if (head.length < 0 || (width != 1 && width != 2 && width != 4)) return -1;

    size_t length = Py_MIN((size_t)head.length, MAX_CHARACTERS), skipped = (size_t)head.length - length;
    Py_UCS4 characters[MAX_CHARACTERS];
    *source = (Extent){find_characters(copier, string, &head) + skipped * width, (uint32_t)(length * width)};
    if (!copy_bytes(copier, characters, source->from, source->size)) return -1;
    char *end = skipped ? mempcpy(to, "...", 3) : to;
    for (size_t i = 0; i < length; i++) {
        Py_UCS4 c = width == 1   ? FIELD(Py_UCS1, characters, i)
                    : width == 2 ? FIELD(Py_UCS2, characters, 2 * i)
                                 : characters[i];
        end = put_character(end, c);
    }
    return (int)(end - to);
}

/* It stops at the end of each page, since the next may not be mapped. */
ReadText copy_c_text(Reader *reader, uintptr_t string, char to[MAX_C_TEXT_BYTES]) {
    size_t size = 0;
    while (size < MAX_C_TEXT_BYTES && !memchr(to, 0, size)) {
        size_t more = Py_MIN(MAX_C_TEXT_BYTES - size, PAGE_BYTES - (string + size) % PAGE_BYTES);
        if (!copy_bytes(&reader->copier, to + size, string + size, more)) break;
        size += more;
    }
    return (ReadText){to, (uint32_t)strnlen(to, size)};
}

bool text_ends_with(ReadText text, const char *ending) {
    size_t size = strlen(ending);
    return text.size >= size && !memcmp(text.data + text.size - size, ending, size);
}

bool function_is(const ReadFunction *function, const char *file_ending, const char *name_ending) {
    return text_ends_with(function->name, name_ending) && text_ends_with(function->file, file_ending);
}
