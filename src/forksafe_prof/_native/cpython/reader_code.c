/* The cache of code objects, and of the lines of their instructions.
 *
 * A code object's address can be reused. To check each as it is looked up would take a system call a frame, so
 * lookups trust the cache, and `codes_confirm` then checks all that a stack used in one copy. */
#include "cpython/reader_parts.h"

#include "opcode.h"

#define UNIT_BYTES 2

static uint64_t mix(uint64_t hash, const void *data, size_t size) {
    for (size_t at = 0; at < size; at += sizeof hash) {
        uint64_t word = 0;
        if (size - at >= sizeof word) word = FIELD(uint64_t, data, at);
        else memcpy(&word, (const char *)data + at, size - at);
        hash = (hash ^ word) * 0x9E3779B97F4A7C15ULL;
        hash ^= hash >> 29;
    }
    return (hash + size) * 0xD6E8FEB86659FD93ULL;
}

static size_t slot_of(uintptr_t address, size_t slots) { return (address * 0x9E3779B97F4A7C15ULL >> 40) % slots; }

static void next_round(Codes *codes) { codes->round++, codes->used_count = 0; }

/* Entries are only dropped here, all at once, so that the last stack's stay valid and the next one has room. */
void codes_begin(Reader *reader) {
    Codes *codes = &reader->codes;
    next_round(codes);
    if (codes->count < MAX_CODES / 2 && codes->text_size < CODE_TEXT_BYTES / 4) return;
    codes->count = codes->text_size = 0;
    memset(codes->buckets, 0, sizeof codes->buckets);
}

static bool parse_fields(const Reader *reader, const char *bytes, CodeFields *fields) {
    size_t units = FIELD(size_t, bytes, offsetof(PyVarObject, ob_size));
    uint32_t slots = FIELD(uint32_t, bytes, layout.code.locals) + FIELD(uint32_t, bytes, layout.code.stack);
    memset(fields, 0, sizeof *fields); /* its padding is compared too */
    fields->name = POINTER(bytes, layout.code.name);
    fields->file = POINTER(bytes, layout.code.file);
    fields->line_table = POINTER(bytes, layout.code.line_table);
    fields->first_line = (uint32_t)Py_MAX(FIELD(int, bytes, layout.code.first_line), 0);
    fields->version = layout.code.version ? FIELD(uint32_t, bytes, layout.code.version) : 0;
    fields->units = (uint32_t)units;
    fields->locals = FIELD(uint32_t, bytes, layout.code.locals);
    fields->frame_bytes = (uint32_t)(layout.frame.locals + slots * sizeof(void *));
    fields->first_traceable = FIELD(int32_t, bytes, layout.code.first_traceable);
    return POINTER(bytes, offsetof(PyObject, ob_type)) == reader->addresses.code_type && units <= INT_MAX &&
           slots < 1u << 28;
}

/* 3.11 gives code objects no version, and a new one's names often land where the old one's were. So there the ends of
 * the names, and of the line table, are compared as well. */
#define CONTENT_PIECES 3

static void list_contents(const Code *code, char *to, Piece *pieces) {
    const Extent extents[CONTENT_PIECES] = {code->name, code->file, code->line_table};
    for (size_t i = 0; i < CONTENT_PIECES; i++) {
        size_t size = Py_MIN(extents[i].size + 1, COMPARED_BYTES); /* each has a terminator, which marks its length */
        pieces[i] = (Piece){to + i * COMPARED_BYTES, extents[i].from + extents[i].size + 1 - size, size};
    }
}

static uint64_t digest_contents(const Piece *pieces) {
    uint64_t digest = 0;
    for (size_t i = 0; i < CONTENT_PIECES; i++)
        digest = mix(digest, pieces[i].to, pieces[i].is_copied ? pieces[i].size : 0);
    return digest;
}

static bool load_text(Reader *reader, uintptr_t string, ReadText *text, Extent *source) {
    Codes *codes = &reader->codes;
    if (codes->text_size + MAX_TEXT_BYTES > CODE_TEXT_BYTES) return false;
    int size = copy_text(reader, string, codes->text + codes->text_size, source);
    if (size < 0) return false;
    *text = (ReadText){codes->text + codes->text_size, (uint32_t)size};
    codes->text_size += text->size;
    return true;
}

static bool load(Reader *reader, uintptr_t address, Code *code) {
    char bytes[MAX_CODE_BYTES + CONTENT_PIECES * COMPARED_BYTES];
    ReadFunction *function = &code->function;
    *code = (Code){.address = address, .serial = ++reader->codes.serial};
    if (!copy_bytes(&reader->copier, bytes, address, layout.code.size) || !parse_fields(reader, bytes, &code->fields) ||
        !load_text(reader, code->fields.name, &function->name, &code->name) ||
        !load_text(reader, code->fields.file, &function->file, &code->file))
        return false;
    size_t table_size = copy_pointer(&reader->copier, code->fields.line_table + offsetof(PyVarObject, ob_size));
    code->line_table = (Extent){code->fields.line_table + offsetof(PyBytesObject, ob_sval), (uint32_t)table_size};
    function->first_line = code->fields.first_line;
    function->key =
        mix(mix(mix(0, &function->first_line, sizeof function->first_line), function->name.data, function->name.size),
            function->file.data, function->file.size);
    if (!code->fields.version) {
        Piece pieces[CONTENT_PIECES];
        list_contents(code, bytes, pieces);
        copy_pieces(&reader->copier, pieces, CONTENT_PIECES);
        code->digest = digest_contents(pieces);
    }
    return true;
}

static Code *use(Codes *codes, Code *code) {
    if (code->used_in != codes->round) codes->used[codes->used_count++] = (uint16_t)(code - codes->all);
    code->used_in = codes->round;
    return code;
}

/* Checks the fields, or the contents, of the used entries from `first` on. Returns how many it took. */
static size_t confirm_some(Reader *reader, size_t first, bool by_contents, bool *all_hold) {
    Codes *codes = &reader->codes;
    Piece pieces[MAX_PIECES];
    Code *asked[MAX_PIECES];
    size_t each = by_contents ? CONTENT_PIECES : 1, count = 0, next = first;
    for (; next < codes->used_count && (count + 1) * each <= MAX_PIECES; next++) {
        Code *code = &codes->all[codes->used[next]];
        if (!code->address || (by_contents && code->fields.version)) continue;
        if (by_contents) list_contents(code, codes->scratch + count * each * COMPARED_BYTES, &pieces[count * each]);
        else pieces[count] = (Piece){codes->scratch + count * layout.code.size, code->address, layout.code.size};
        asked[count++] = code;
    }
    copy_pieces(&reader->copier, pieces, count * each);
    for (size_t i = 0; i < count; i++) {
        CodeFields now;
        bool holds = by_contents ? digest_contents(&pieces[i * each]) == asked[i]->digest
                                 : pieces[i].is_copied && parse_fields(reader, pieces[i].to, &now) &&
                                       !memcmp(&now, &asked[i]->fields, sizeof now);
        if (!holds) asked[i]->address = 0, *all_hold = false;
    }
    return next - first;
}

/* False if a code object that was looked up since the last call is no longer what the cache said. It is forgotten. */
bool codes_confirm(Reader *reader) {
    Codes *codes = &reader->codes;
    bool all_hold = true;
    for (int by_contents = 0; by_contents <= 1 && reader->copier.way != DIRECTLY; by_contents++) {
        for (size_t done = 0; done < codes->used_count;) done += confirm_some(reader, done, by_contents, &all_hold);
    }
    next_round(codes);
    return all_hold;
}

/* A direct copy would crash on what a stale entry points to, so there each is checked before its first use. */
static bool may_use(Reader *reader, Code *code) {
    Codes *codes = &reader->codes;
    if (reader->copier.way != DIRECTLY || code->used_in == codes->round) return true;
    bool holds = true;
    use(codes, code);
    for (int by_contents = 0; by_contents <= 1; by_contents++)
        confirm_some(reader, codes->used_count - 1, by_contents, &holds);
    return holds;
}

/* NULL if no code object is there. */
Code *code_at(Reader *reader, uintptr_t address) {
    Codes *codes = &reader->codes;
    if (!address) return NULL;
    uint16_t *bucket = &codes->buckets[slot_of(address, Py_ARRAY_LENGTH(codes->buckets))];
    for (uint16_t *link = bucket; *link;) {
        Code *code = &codes->all[*link - 1];
        if (!code->address) *link = code->next;
        else if (code->address != address) link = &code->next;
        else if (may_use(reader, code)) return use(codes, code);
    }
    if (codes->count == MAX_CODES || !load(reader, address, &codes->all[codes->count])) return NULL;
    Code *code = &codes->all[codes->count++];
    code->next = *bucket;
    *bucket = (uint16_t)codes->count;
    return use(codes, code);
}

/* Up to 3.12, a frame that has not begun points just before its first instruction. */
static bool is_within(const Code *code, uintptr_t bytecode, uintptr_t instruction) {
    return bytecode && instruction + UNIT_BYTES - bytecode <= (uintptr_t)code->fields.units * UNIT_BYTES;
}

/* The known code object that has this instruction. A frame that has returned may have nothing else left. */
static Code *code_around(Reader *reader, uintptr_t instruction) {
    Codes *codes = &reader->codes;
    for (Code *code = codes->all + codes->count; code-- != codes->all;) {
        if (code->address && (is_within(code, code->address + layout.code.bytecode, instruction) ||
                              is_within(code, code->last_bytecode, instruction)))
            return use(codes, code);
    }
    return NULL;
}

static uintptr_t find_bytecode(Reader *reader, Code *code, uintptr_t instruction, int index) {
    uintptr_t bytecode = code->address + layout.code.bytecode;
    if (is_within(code, bytecode, instruction)) return bytecode;
    if (index <= 0) return 0;
    uintptr_t copies = copy_pointer(&reader->copier, code->address + layout.code.copies); /* a size, then pointers */
    bytecode = copy_pointer(&reader->copier, copies + (1 + (size_t)index) * sizeof(void *));
    return is_within(code, bytecode, instruction) ? code->last_bytecode = bytecode : 0;
}

static uint8_t effect_of(Reader *reader, uintptr_t instruction) {
    uint8_t opcode;
    if (!copy_bytes(&reader->copier, &opcode, instruction, sizeof opcode)) return STAYS_IN_FRAME;
    switch (opcode) {
#ifdef RETURN_CONST
    case RETURN_CONST:
    case INSTRUMENTED_RETURN_CONST:
#endif
#ifdef INSTRUMENTED_RETURN_VALUE
    case INSTRUMENTED_RETURN_VALUE:
#endif
    case RETURN_VALUE: return RETURNS;
#ifdef FOR_ITER_GEN
    case FOR_ITER_GEN:
    case SEND_GEN: return RESUMES_GENERATOR;
#endif
    default: return STAYS_IN_FRAME;
    }
}

/* False if the instruction is not one of this code's. */
static bool code_place(Reader *reader, Code *code, uintptr_t instruction, int bytecode_index, Place *place) {
    Place *known = &reader->codes.places[slot_of(instruction, MAX_PLACES)];
    if (known->instruction != instruction || known->serial != code->serial) {
        uintptr_t bytecode = find_bytecode(reader, code, instruction, bytecode_index);
        if (!bytecode) return false;
        int index = (int)((intptr_t)(instruction - bytecode) / UNIT_BYTES), first_line = (int)code->fields.first_line;
        int line = index < 0 ? 0 : line_in_table(&reader->copier, code->line_table, first_line, index);
        if (line < 0) return false;
        *known =
            (Place){instruction, code->serial, (uint32_t)(line ? line : first_line),
                    index >= code->fields.first_traceable, index < 0 ? STAYS_IN_FRAME : effect_of(reader, instruction)};
    }
    *place = *known;
    return true;
}

/* A frame that is being filled in, or has been cleared, can have one code object and another's instruction. The
 * instruction alone says both which function and which line, so it is believed. */
Code *code_of_frame(Reader *reader, const char *bytes, Place *place) {
    uintptr_t instruction = POINTER(bytes, layout.frame.instruction);
    int index = layout.frame.bytecode_index ? FIELD(int32_t, bytes, layout.frame.bytecode_index) : 0;
    Code *code = code_at(reader, POINTER(bytes, layout.frame.code) & ~REFERENCE_TAGS);
    if (code && code_place(reader, code, instruction, index, place)) return code;
    code = reader->copier.way == DIRECTLY ? NULL : code_around(reader, instruction);
    return code && code_place(reader, code, instruction, index, place) ? code : NULL;
}
