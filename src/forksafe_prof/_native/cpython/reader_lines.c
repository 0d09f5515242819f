/* Finds an instruction's line in co_linetable. CPython describes the format in InternalDocs/code_objects.md.
 *
 * Each entry covers one to eight instructions. Its first byte, alone in having the top bit set, holds that number and
 * the entry's form. The form says how the line differs from the last entry's. The columns that follow are skipped. */
#include "cpython/reader_parts.h"

#define MAX_TABLE_BYTES (16u << 20)

enum { SAME_LINE_FORM = 10, NO_COLUMNS_FORM = 13, LONG_FORM = 14 };

/* A table can have megabytes, so it is read a block at a time. */
typedef struct {
    Copier *copier;
    Extent rest;
    size_t at, size;
    uint8_t block[1024];
} Bytes;

/* -1 at the end */
static int next_byte(Bytes *bytes) {
    if (bytes->at == bytes->size) {
        uint32_t size = Py_MIN(bytes->rest.size, (uint32_t)sizeof bytes->block);
        if (!size || !copy_bytes(bytes->copier, bytes->block, bytes->rest.from, size)) return -1;
        bytes->rest = (Extent){bytes->rest.from + size, bytes->rest.size - size};
        bytes->at = 0, bytes->size = size;
    }
    return bytes->block[bytes->at++];
}

/* Six bits a byte, lowest first, with the sign in the lowest of all. */
static int64_t next_signed(Bytes *bytes) {
    int64_t value = 0;
    for (int shift = 0, byte = 64; byte & 64 && shift < 36; shift += 6) {
        if ((byte = next_byte(bytes)) < 0) break;
        value |= (int64_t)(byte & 63) << shift;
    }
    return value & 1 ? -(value >> 1) : value >> 1;
}

/* An instruction that the compiler added has no line of its own, and gets that of the one before. */
int line_in_table(Copier *copier, Extent table, int first_line, int index) {
    if (table.size > MAX_TABLE_BYTES) return 0;
    Bytes bytes;
    bytes.copier = copier, bytes.rest = table, bytes.at = bytes.size = 0;
    int64_t line = first_line;
    for (int byte; (byte = next_byte(&bytes)) >= 0;) {
        if (!(byte & 128)) continue;
        int form = byte >> 3 & 15;
        if (form == NO_COLUMNS_FORM || form == LONG_FORM) line += next_signed(&bytes);
        else if (form > SAME_LINE_FORM && form < NO_COLUMNS_FORM) line += form - SAME_LINE_FORM;
        if ((index -= (byte & 7) + 1) < 0) return line > 0 && line <= INT_MAX ? (int)line : 0;
    }
    return bytes.rest.size ? -1 : 0;
}
