/* Looks up items of dicts and attributes of objects. A str's hash differs from process to process, so a key is found
 * by going through the entries, from where it was last time. */
#define Py_BUILD_CORE_MODULE 1
#include "cpython/reader_tasks.h"

#include "internal/pycore_dict.h"
#include "internal/pycore_moduleobject.h"
#include "internal/pycore_object.h"

#define MAX_ENTRIES (1u << 15)
#define BATCH 32
#define KEY_BYTES 96

#if PY_VERSION_HEX >= 0x030C0000
#define DIGITS_OFFSET offsetof(PyLongObject, long_value.ob_digit)
#define DIGIT_COUNT(copy) (FIELD(size_t, copy, offsetof(PyLongObject, long_value.lv_tag)) >> _PyLong_NON_SIZE_BITS)
#else
#define DIGITS_OFFSET offsetof(PyLongObject, ob_digit)
#define DIGIT_COUNT(copy) FIELD(size_t, copy, offsetof(PyVarObject, ob_size))
#endif

typedef struct {
    const char *name; /* ASCII; or NULL, and the key is the number */
    uint64_t number;
} Key;

typedef struct {
    uintptr_t first; /* the first entry */
    size_t count, entry_bytes, key_offset; /* an entry's value follows its key */
} Entries;

static bool find_entries(Reader *reader, uintptr_t keys, Entries *entries) {
    PyDictKeysObject head;
    if (!copy_bytes(&reader->copier, &head, keys, sizeof head) || head.dk_log2_index_bytes > 32) return false;
    bool has_hashes = head.dk_kind == DICT_KEYS_GENERAL;
    entries->first = keys + offsetof(PyDictKeysObject, dk_indices) + ((size_t)1 << head.dk_log2_index_bytes);
    entries->count = Py_MIN((size_t)head.dk_nentries, MAX_ENTRIES);
    entries->entry_bytes = has_hashes ? sizeof(PyDictKeyEntry) : sizeof(PyDictUnicodeEntry);
    entries->key_offset = has_hashes ? offsetof(PyDictKeyEntry, me_key) : offsetof(PyDictUnicodeEntry, me_key);
    return true;
}

/* These two read no further than the object reaches, which a direct copy depends on. */
static bool is_name(Reader *reader, uintptr_t object, const char *name) {
    PyASCIIObject head;
    char characters[KEY_BYTES];
    size_t length = strlen(name);
    return copy_bytes(&reader->copier, &head, object, sizeof head) && (size_t)head.length == length &&
           head.state.compact && head.state.ascii &&
           copy_bytes(&reader->copier, characters, object + sizeof head, length) && !memcmp(characters, name, length);
}

bool copy_number(Reader *reader, uintptr_t object, uint64_t *number) {
    char head[DIGITS_OFFSET];
    digit digits[64 / PyLong_SHIFT + 1];
    if (type_of(reader, object) != reader->addresses.int_type ||
        !copy_bytes(&reader->copier, head, object, sizeof head))
        return false;
    size_t count = DIGIT_COUNT(head);
    if (count > Py_ARRAY_LENGTH(digits) ||
        !copy_bytes(&reader->copier, digits, object + sizeof head, count * sizeof *digits))
        return false;
    for (*number = 0; count--;) *number = *number << PyLong_SHIFT | digits[count];
    return true;
}

/* Returns the index of the key among `count` entries from `first`, or -1. One copy rules out nearly all of them. */
static ssize_t search_batch(Reader *reader, const Entries *entries, size_t first, size_t count, Key key) {
    char bytes[BATCH * sizeof(PyDictKeyEntry)];
    PyVarObject heads[BATCH]; /* a str has its length where these have their size */
    Piece pieces[BATCH];
    size_t indices[BATCH], asked = 0;
    if (!copy_bytes(&reader->copier, bytes, entries->first + first * entries->entry_bytes,
                    count * entries->entry_bytes))
        return -1;
    for (size_t i = 0; i < count; i++) {
        const char *entry = bytes + i * entries->entry_bytes;
        uintptr_t object = POINTER(entry, entries->key_offset);
        /* An int's hash is the int, modulo this prime. */
        if (!object ||
            (!key.name && (!entries->key_offset || FIELD(uint64_t, entry, 0) != key.number % _PyHASH_MODULUS)))
            continue;
        pieces[asked] = (Piece){&heads[asked], object, entries->key_offset ? sizeof(PyObject) : sizeof(PyVarObject)};
        indices[asked++] = first + i;
    }
    copy_pieces(&reader->copier, pieces, asked);
    for (size_t i = 0; i < asked; i++) {
        if (!pieces[i].is_copied) continue;
        uintptr_t type = (uintptr_t)heads[i].ob_base.ob_type, object = pieces[i].from;
        uint64_t number;
        bool may_fit = key.name && (entries->key_offset || (size_t)heads[i].ob_size == strlen(key.name));
        if (key.name ? may_fit && type == reader->addresses.str_type && is_name(reader, object, key.name)
                     : copy_number(reader, object, &number) && number == key.number)
            return (ssize_t)indices[i];
    }
    return -1;
}

static bool search(Reader *reader, const Entries *entries, Key key, size_t *position) {
    if (*position < entries->count && search_batch(reader, entries, *position, 1, key) >= 0) return true;
    for (size_t first = 0; first < entries->count; first += BATCH) {
        ssize_t index = search_batch(reader, entries, first, Py_MIN(entries->count - first, BATCH), key);
        if (index >= 0) return *position = (size_t)index, true;
    }
    return false;
}

/* Instances of a class share their keys, and each has an array of values. With no such array, the entry has it. */
static uintptr_t look_up(Reader *reader, uintptr_t keys, uintptr_t values, Key key, size_t *position) {
    Entries entries;
    if (!find_entries(reader, keys, &entries) || !search(reader, &entries, key, position)) return 0;
    uintptr_t entry = entries.first + *position * entries.entry_bytes;
    return copy_pointer(&reader->copier, values ? values + offsetof(PyDictValues, values) + *position * sizeof(void *)
                                                : entry + entries.key_offset + sizeof(void *));
}

uintptr_t type_of(Reader *reader, uintptr_t object) {
    return copy_pointer(&reader->copier, object + offsetof(PyObject, ob_type));
}

static uintptr_t dict_item(Reader *reader, uintptr_t address, Key key, size_t *position) {
    PyDictObject dict;
    if (type_of(reader, address) != reader->addresses.dict_type ||
        !copy_bytes(&reader->copier, &dict, address, sizeof dict))
        return 0;
    return look_up(reader, (uintptr_t)dict.ma_keys, (uintptr_t)dict.ma_values, key, position);
}

uintptr_t dict_item_by_name(Reader *reader, uintptr_t dict, const char *name, size_t *position) {
    return dict_item(reader, dict, (Key){name}, position);
}

uintptr_t dict_item_by_number(Reader *reader, uintptr_t dict, uint64_t number, size_t *position) {
    return dict_item(reader, dict, (Key){NULL, number}, position);
}

Items dict_values(Reader *reader, uintptr_t address) {
    uintptr_t flags = copy_pointer(&reader->copier, type_of(reader, address) + offsetof(PyTypeObject, tp_flags));
    PyDictObject dict;
    Entries entries;
    if (!(flags & Py_TPFLAGS_DICT_SUBCLASS) || !copy_bytes(&reader->copier, &dict, address, sizeof dict) ||
        !dict.ma_used || dict.ma_values || !find_entries(reader, (uintptr_t)dict.ma_keys, &entries))
        return (Items){0};
    return (Items){entries.first + entries.key_offset + sizeof(void *), 0, entries.count, entries.entry_bytes};
}

uintptr_t dict_key_address(const Items *values, size_t index) {
    return values->first + index * values->slot_bytes - sizeof(void *);
}

uintptr_t module_global(Reader *reader, uintptr_t module, const char *name, size_t *position) {
    if (type_of(reader, module) != reader->addresses.module_type) return 0;
    uintptr_t globals = copy_pointer(&reader->copier, module + offsetof(PyModuleObject, md_dict));
    return dict_item_by_name(reader, globals, name, position);
}

/* An instance of a class written in Python has an array of values until something asks for its dict. Each version
 * keeps the two elsewhere: see Objects/object_layout.md in CPython. Returns the array, or else sets `dict`. */
static uintptr_t find_values(Reader *reader, uintptr_t object, const PyTypeObject *type, uintptr_t *dict) {
#if PY_VERSION_HEX >= 0x030D0000
    *dict = copy_pointer(&reader->copier, object + (uintptr_t)MANAGED_DICT_OFFSET);
    uintptr_t values = object + (uintptr_t)type->tp_basicsize;
    PyDictValues head;
    bool has_values =
        type->tp_flags & Py_TPFLAGS_INLINE_VALUES && copy_bytes(&reader->copier, &head, values, sizeof head);
    return has_values && head.valid ? values : 0;
#elif PY_VERSION_HEX >= 0x030C0000
    *dict = copy_pointer(&reader->copier, object - 3 * sizeof(void *));
    return *dict & 1 ? *dict + 1 : 0;
#else
    *dict = copy_pointer(&reader->copier, object + (uintptr_t)MANAGED_DICT_OFFSET);
    return copy_pointer(&reader->copier, object - 4 * sizeof(void *));
#endif
}

uintptr_t object_attribute(Reader *reader, uintptr_t object, const char *name, size_t *position) {
    uintptr_t class = type_of(reader, object), dict = 0, values = 0;
    PyTypeObject type;
    if (!copy_bytes(&reader->copier, &type, class, sizeof type)) return 0;
    if (type.tp_flags & Py_TPFLAGS_MANAGED_DICT) values = find_values(reader, object, &type, &dict);
    else if (type.tp_dictoffset > 0) dict = copy_pointer(&reader->copier, object + (uintptr_t)type.tp_dictoffset);
    if (!values) return dict_item_by_name(reader, dict, name, position);
    uintptr_t keys = copy_pointer(&reader->copier, class + offsetof(PyHeapTypeObject, ht_cached_keys));
    return look_up(reader, keys, values, (Key){name}, position);
}
