/* How a capture's writers share its budget, which is --max-size or what the disk can spare. No GIL is needed.
 *
 * A spent budget never ends a capture. As it fills, details are dropped first, and then the sampler slows down. Both
 * recover when thinning has freed room. */
#include "record/record.h"

/* In hundredths of the budget */
#define GAP_ENDS_AT 65
#define DETAILS_END_AT 70
#define SLOWING_BEGINS_AT 80 /* slow writers of details go on until here, so that a flood beside them costs less */
#define NEWCOMERS_END_AT 90
#define DEFINITIONS_SHARE \
    20 /* for the frames and nodes of samplers, which thinning cannot free while they are in force */

/* The sampler's period doubles past each of these thousandths, so the last fifth lasts thousands of times as long. */
static const uint16_t DOUBLINGS[] = {
    10 * SLOWING_BEGINS_AT, 815, 830, 850, 875, 905, 940, 955, 962, 968, 973, 977, 981, 984, 987, 990};

/* Small at first, because most children are short-lived. */
#define FIRST_BYTES (8u << 10)
#define MOST_BYTES (4u << 20)
#define BLOCK_BYTES 4096u
/* Only a segment that its writer has left can be thinned, so each should hold some seconds. */
#define SHORT_LIFE_NS (5000 * MS_NS)
#define LONG_LIFE_NS (20000 * MS_NS)
/* The segments in use hold about one such part of what is left. */
#define PARTS_IN_USE 6
#define FEWEST_WRITERS 16u

static uint64_t used_bytes(const SegmentWriter *writer) { return LOAD(writer->control->header->used_bytes); }

static uint64_t share_of(const SegmentWriter *writer, unsigned hundredths) {
    return writer->budget_bytes / 100 * hundredths;
}

Need budget_need(const SegmentWriter *writer, uint8_t type, const void *body) {
    if (writer->next.writer == SAMPLE_WRITER) return NEED_ESSENTIAL;
    switch (type) {
    case RECORD_SPAN_END: return NEED_ENDING;
    case RECORD_STEP: return ((const StepBody *)body)->flags & STEP_LEFT_OUT ? NEED_ENDING : NEED_LANDMARK;
    case RECORD_PROCESS:
    case RECORD_OPEN_CALLS: return NEED_ESSENTIAL;
    case RECORD_THREAD:
    case RECORD_FORK:
    case RECORD_FUNCTION:
    case RECORD_GPU_NAME: return NEED_LANDMARK;
    default: return NEED_DETAIL;
    }
}

uint64_t budget_limit(const SegmentWriter *writer, Need need, uint64_t time_ns) {
    bool is_first = writer->next.sequence == 0, is_slow = is_first || time_ns >= writer->opened_ns + SHORT_LIFE_NS;
    if (need == NEED_DETAIL) return share_of(writer, is_slow ? SLOWING_BEGINS_AT : DETAILS_END_AT);
    if (need == NEED_ENDING) return UINT64_MAX; /* there are no more of these than beginnings that found room */
    /* The rest is for those that are recording, who could not slow down enough for an endless run of new ones. */
    return is_first ? share_of(writer, NEWCOMERS_END_AT) : writer->budget_bytes;
}

bool budget_has_room_for_details(const SegmentWriter *writer) {
    return used_bytes(writer) < share_of(writer, GAP_ENDS_AT);
}

/* A killed writer cannot say that it has gone, but thinning removes its files. */
static uint32_t writer_count(const SegmentWriter *writer) {
    uint32_t made = LOAD(writer->control->header->writer_count);
    return Py_MAX(Py_MIN(made, control_file_count(writer->control)), FEWEST_WRITERS);
}

uint64_t budget_definition_bytes(const SegmentWriter *writer) {
    return share_of(writer, DEFINITIONS_SHARE) / writer_count(writer);
}

size_t budget_segment_bytes(const SegmentWriter *writer, uint64_t time_ns) {
    uint64_t size = writer->next.size;
    if (time_ns < writer->opened_ns + SHORT_LIFE_NS) size *= 2;
    else if (time_ns > writer->opened_ns + LONG_LIFE_NS) size /= 2;
    uint64_t used = used_bytes(writer), left = writer->budget_bytes - Py_MIN(used, writer->budget_bytes);
    uint64_t most = writer->gap_cause ? BLOCK_BYTES : MOST_BYTES;
    size = Py_MIN(Py_MAX(size, FIRST_BYTES), Py_MIN(left / PARTS_IN_USE / writer_count(writer), most));
    return size < BLOCK_BYTES ? LEAST_SEGMENT_BYTES : size / BLOCK_BYTES * BLOCK_BYTES;
}

uint32_t budget_slowdown(const SegmentWriter *writer) {
    uint64_t used = used_bytes(writer), thousandth = writer->budget_bytes / 1000;
    size_t count = 0;
    while (count < Py_ARRAY_LENGTH(DOUBLINGS) && used > thousandth * DOUBLINGS[count]) count++;
    return 1u << count;
}
