/* Reads and writes fields: a u32 count, and then that many names and values, each a u32 size and its bytes. */
#include "monitor/monitor.h"

static bool take(Bytes *rest, void *to, size_t size) {
    if (size > rest->size) return false;
    if (to) memcpy(to, rest->data, size);
    rest->data += size;
    rest->size -= size;
    return true;
}

static bool take_text(Bytes *rest, Bytes *text) {
    uint32_t size;
    if (!take(rest, &size, sizeof size)) return false;
    *text = (Bytes){rest->data, size};
    return take(rest, NULL, size);
}

/* False if they are cut short. */
static bool search(Bytes fields, const char *wanted, Bytes *found) {
    uint32_t count;
    if (!take(&fields, &count, sizeof count)) return false;
    for (Bytes name, value; count > 0; count--) {
        if (!take_text(&fields, &name) || !take_text(&fields, &value)) return false;
        if (bytes_are(name, wanted)) *found = value;
    }
    return true;
}

bool fields_are_whole(Bytes fields) { return search(fields, "", &(Bytes){0}); }

Bytes fields_get(Bytes fields, const char *name) {
    Bytes found = {0};
    search(fields, name, &found);
    return found;
}

uint64_t fields_number(Bytes fields, const char *name) {
    Bytes text = fields_get(fields, name);
    return bytes_take_number(&text);
}

bool bytes_equal(Bytes one, Bytes other) {
    return one.size == other.size && (!one.size || memcmp(one.data, other.data, one.size) == 0);
}

bool bytes_are(Bytes bytes, const char *text) { return bytes_equal(bytes, (Bytes){text, strlen(text)}); }

/* A negative number, which only a time before the clock's zero can be, reads as 0. */
uint64_t bytes_take_number(Bytes *bytes) {
    uint64_t number = 0;
    bool is_negative = bytes->size && bytes->data[0] == '-' && take(bytes, NULL, 1);
    for (char c; take(bytes, &c, 1) && c >= '0' && c <= '9';) number = 10 * number + (uint64_t)(c - '0');
    return is_negative ? 0 : number;
}

void fields_begin(Payload *payload) {
    payload_init(payload);
    payload_put_u32(payload, 0);
}

static void add_to_count(Payload *payload, uint32_t added) { *(uint32_t *)payload->data += added; }

static void put_text(Payload *payload, Bytes text) {
    payload_put_u32(payload, (uint32_t)text.size);
    if (text.size) payload_put(payload, text.data, text.size);
}

void fields_add(Payload *payload, const char *name, Bytes value) {
    add_to_count(payload, 1);
    put_text(payload, (Bytes){name, strlen(name)});
    put_text(payload, value);
}

void fields_add_text(Payload *payload, const char *name, const char *text) {
    fields_add(payload, name, (Bytes){text, strlen(text)});
}

void fields_add_number(Payload *payload, const char *name, uint64_t number) {
    char digits[24];
    snprintf(digits, sizeof digits, "%llu", (unsigned long long)number);
    fields_add_text(payload, name, digits);
}

/* They must be whole, with no padding. */
void fields_add_all(Payload *payload, Bytes fields) {
    uint32_t count;
    if (!take(&fields, &count, sizeof count)) return;
    add_to_count(payload, count);
    payload_put(payload, fields.data, fields.size);
}
