/* Remembers which generators and coroutines each one was last seen running under.
 *
 * They forget their callers when they are suspended, and are in no data stack. If that happens while a stack is read,
 * those between the innermost and the next ordinary frame cannot be found. The last whole stack that had the same two
 * functions stands in. Where there are several ways between the two, each is then used as often as it is seen. */
#include "cpython/reader_parts.h"

static size_t slot_of(const Code *generator, const Code *base) {
    return (generator->serial * 31 + base->serial) % REMEMBERED_CHAINS;
}

void callers_remember(Reader *reader, const Code *generator, const Code *base, uint32_t base_line,
                      const ReadFrame *between, size_t count) {
    Callers *callers = &reader->callers[slot_of(generator, base)];
    callers->generator = generator->serial, callers->base = base->serial, callers->count = (uint32_t)count;
    callers->base_line = base_line;
    memcpy(callers->frames, between, count * sizeof *between);
}

/* A serial is never used again, so nothing is recalled from before the cache of code objects was emptied. */
const Callers *callers_recall(const Reader *reader, const Code *generator, const Code *base) {
    const Callers *callers = &reader->callers[slot_of(generator, base)];
    return callers->generator == generator->serial && callers->base == base->serial ? callers : NULL;
}
