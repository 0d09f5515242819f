/* One thread's open calls, and the slow paths of keeping them. */
#include "calls/calls.h"

#define FIRST_CAPACITY 500 /* their table fits a writer's first segment */
#define GENERATORS (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR)

static SegmentWriter writer_like(const SegmentWriter *model, uint32_t number, uint16_t kind) {
    SegmentWriter writer = {.control = model->control, .path_prefix = model->path_prefix, .next = model->next};
    writer.next.writer = number;
    writer.next.kind = kind;
    writer.next.sequence = 0;
    writer.next.size = 0;
    return writer;
}

CallLane *lane_new(const SegmentWriter *model, uint32_t number, PyObject *own_folder) {
    CallLane *lane = calloc(1, sizeof *lane);
    if (!lane) return NULL;
    lane->writer = writer_like(model, FIRST_CALL_WRITER + 2 * number + 1, SEGMENT_APPEND);
    /* Read first, so that a call which returns during the export is in one of the two. */
    lane->table_writer = writer_like(model, FIRST_CALL_WRITER + 2 * number, SEGMENT_OPEN_CALLS);
    lane->entries = calloc(1, sizeof(StackEntry));
    if (lane->entries && names_init(&lane->names, &lane->writer, &lane->batch, own_folder)) return lane;
    lane_free(lane);
    return NULL;
}

void lane_free(CallLane *lane) {
    writer_close(&lane->writer);
    writer_close(&lane->table_writer);
    names_free(&lane->names);
    free(lane->entries);
    free(lane);
}

void lane_give(CallLane *lane, uint32_t thread) {
    STORE(lane->thread, thread);
    if (lane->table) lane->table->thread = thread;
    if (lane->batch_size && lane->batch_thread != thread) lane->batch_size = MAX_BATCH_SIZE;
}

/* A whole new table replaces the old one at once. With no room on disk, deeper calls are only kept in memory. */
static void replace_table(CallLane *lane) {
    size_t size = sizeof(OpenCalls) + lane->capacity * sizeof(OpenCall);
    OpenCalls *copy = calloc(1, size);
    if (!copy) return writer_count_drop(&lane->writer, ENOMEM);
    *copy = (OpenCalls){lane->thread, lane->depth};
    for (uint32_t i = 0; i < lane->depth; i++) copy->calls[i] = lane->entries[i + 1].stored;
    if (writer_append(&lane->table_writer, RECORD_OPEN_CALLS, 0, now_ns(), copy, size)) {
        lane->table = (OpenCalls *)(lane->table_writer.cursor - size);
        lane->table_capacity = lane->capacity;
    }
    free(copy);
}

bool lane_grow(CallLane *lane) {
    uint32_t capacity = lane->capacity ? 2 * lane->capacity : FIRST_CAPACITY;
    StackEntry *grown = realloc(lane->entries, ((size_t)capacity + 1) * sizeof(StackEntry));
    if (!grown) {
        writer_count_drop(&lane->writer, ENOMEM);
        return false;
    }
    lane->entries = grown;
    lane->capacity = capacity;
    replace_table(lane);
    return true;
}

void lane_start_batch(CallLane *lane, const CallRow *row) {
    if (!writer_append(&lane->writer, RECORD_CALLS, lane->thread, row->end_ns, row, sizeof *row)) return;
    lane->batch_thread = lane->thread;
    lane->batch_size = sizeof(RecordHeader) + sizeof *row;
    lane->batch = (RecordHeader *)(lane->writer.cursor - lane->batch_size);
}

/* Makes the lane agree with the real stack, whose innermost frame is given. They differ at the start, after a
 * switch between greenlets, and when throw() passes through generators that delegate, which sends no event. */
void lane_follow(CallLane *lane, void *frame, bool may_be_in_c) {
    Payload real;
    payload_init(&real);
    for (; frame; frame = frame_caller(frame)) payload_put(&real, &frame, sizeof frame);
    void **frames = (void **)real.data;
    size_t left = real.failed ? 0 : real.size / sizeof frame;
    bool is_first = lane->depth == 0;
    uint32_t kept = 0;
    for (uint32_t i = 1; i <= lane->depth && left; i++) {
        const StackEntry *entry = &lane->entries[i];
        if (entry->is_builtin) continue;
        if (entry->frame != frames[left - 1] || entry->what != frame_code(entry->frame)) break;
        kept = i;
        left--;
    }
    if (kept < lane->depth && lane->entries[kept + 1].is_builtin && (left || may_be_in_c)) kept++;
    /* A generator that is no longer there has merely yielded. */
    while (lane->depth > kept) lane_pop(lane, clock_read(&lane->clock), lane_top(lane)->is_generator ? 0 : UNFINISHED);
    while (left--) {
        PyCodeObject *code = frame_code(frames[left]);
        bool is_generator = code->co_flags & GENERATORS;
        uint32_t function = names_of_code(&lane->names, code), flags = is_generator && !is_first ? 0 : BEGAN_EARLIER;
        lane_push(lane,
                  (StackEntry){frames[left], code, {clock_read(&lane->clock), function, flags}, false, is_generator});
    }
    payload_free(&real);
}

/* Its thread is no longer followed: ends its calls where they were last seen. */
void lane_cut_off(CallLane *lane) {
    while (lane->depth) lane_pop(lane, ++lane->clock.last_ns, UNFINISHED);
}
