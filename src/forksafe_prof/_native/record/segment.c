/* Appends records to shared file mappings. Once published, a record is the kernel's to keep: it survives
 * the process however that ends. */
#include "record/record.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_RECORD_SIZE ((1u << 24) - 8)
#define RETRY_NS (50 * MS_NS)
#define MOST_COUNTED_WRITERS 60000
/* In a gap, landmarks get one small segment in this time, which lengthens with the sampler's period. They leave its
 * last bytes to the endings, or each ending would bring them another. */
#define LANDMARKS_PERIOD_NS (1000 * MS_NS)
#define ENDINGS_BYTES 256u

void writer_init(SegmentWriter *writer, Control *control, const char *path_prefix, SegmentHeader owner) {
    owner.version = FORMAT_VERSION;
    owner.kind = SEGMENT_APPEND;
    owner.header_size = sizeof owner;
    owner.generation = control->header->generation;
    *writer = (SegmentWriter){.control = control, .path_prefix = path_prefix, .next = owner};
}

void writer_count_drop(SegmentWriter *writer, int32_t cause) {
    const SegmentHeader *owner = &writer->next;
    if (!writer->loss)
        writer->loss = control_claim_slot(writer->control, owner->pid, owner->ppid, owner->birth_ns, cause);
    ADD(writer->loss->dropped, 1);
}

void writer_close(SegmentWriter *writer) {
    if (writer->base) munmap(writer->base, writer->next.size);
    writer->base = writer->cursor = writer->limit = NULL;
}

static uint64_t room_on_disk(const SegmentWriter *writer, uint64_t pending_bytes) {
    char spool[PATH_MAX];
    const char *prefix = writer->path_prefix;
    snprintf(spool, sizeof spool, "%.*s", (int)(strrchr(prefix, '/') - prefix), prefix);
    return control_disk_room(writer->control, spool, pending_bytes);
}

/* Returns what sets the budget, as the cause of a loss. Ends the capture if the disk is at its margin. */
static int32_t measure_budget(SegmentWriter *writer) {
    const ControlHeader *header = writer->control->header;
    uint64_t room = room_on_disk(writer, 0);
    if (room < LEAST_SEGMENT_BYTES) control_stop(writer->control, STOP_DISK, now_ns());
    writer->budget_bytes = Py_MIN(header->max_bytes, LOAD(header->used_bytes) + room);
    return writer->budget_bytes < header->max_bytes ? CAUSE_DISK : CAUSE_SIZE;
}

/* Cuts `size` down to what the disk can spare. Returns 0, or the cause of the failure. */
static int32_t create_within_margin(SegmentWriter *writer, const char *path, size_t least, size_t *size, char **base) {
    Control *control = writer->control;
    /* Said before we look, so that workers who look at the same moment do not all count on the same free space. */
    size_t announced = *size;
    uint64_t room = room_on_disk(writer, ADD(control->header->pending_bytes, announced) - announced);
    *size = (size_t)Py_MIN(Py_MAX(room / 2, least), announced); /* half, so that other writers can go on too */
    int code = room < least ? ENOSPC : mapped_file_create(path, O_EXCL, *size, base);
    uint64_t pending; /* a round of thinning may have cleared it meanwhile */
    do pending = LOAD(control->header->pending_bytes);
    while (!SWAP_IF(control->header->pending_bytes, pending, pending - Py_MIN(pending, announced)));
    if (code != ENOSPC && code != EDQUOT) return code;
    control_stop(control, STOP_DISK, now_ns());
    return CAUSE_DISK;
}

static bool name_segment(const SegmentWriter *writer, char path[PATH_MAX]) {
    const SegmentHeader *next = &writer->next;
    char generation[16] = "";
    if (next->generation) snprintf(generation, sizeof generation, "-%u", next->generation);
    return snprintf(path, PATH_MAX, "%s-%u-%u%s.seg", writer->path_prefix, next->writer, next->sequence, generation) <
           PATH_MAX;
}

/* `reserved` bytes have been taken from the budget. Returns 0, or the cause of the failure. */
static int32_t open_segment(SegmentWriter *writer, size_t least, size_t reserved) {
    SegmentHeader *next = &writer->next;
    ControlHeader *header = writer->control->header;
    char path[PATH_MAX], *base = NULL;
    size_t size = reserved;
    int32_t cause = name_segment(writer, path) ? create_within_margin(writer, path, least, &size, &base) : ENAMETOOLONG;
    ADD(header->used_bytes, (uint64_t)(cause ? 0 : size) - reserved);
    if (cause) return cause;
    ADD(header->segment_count, 1);
    if (!next->sequence && LOAD(header->writer_count) < MOST_COUNTED_WRITERS) ADD(header->writer_count, 1);
    writer_close(writer);
    next->size = size;
    memcpy(base, next, sizeof *next);
    uint64_t magic;
    memcpy(&magic, SEGMENT_MAGIC, sizeof magic);
    __atomic_store_n((uint64_t *)base, magic, __ATOMIC_RELEASE);
    next->sequence++;
    writer->base = base;
    writer->cursor = base + sizeof *next;
    writer->limit = base + size;
    return 0;
}

static size_t reserve(SegmentWriter *writer, Need need, size_t least, uint64_t time_ns) {
    size_t wanted = Py_MAX(budget_segment_bytes(writer, time_ns), least);
    return control_reserve(writer->control, budget_limit(writer, need, time_ns), Py_MAX(least, LEAST_SEGMENT_BYTES),
                           wanted);
}

/* Details would fill any segment that their writer got. So it asks as for a detail first, and if that is refused, a gap
 * begins before it asks again. Returns 0, or the cause of the failure. */
static int32_t begin_segment(SegmentWriter *writer, Need need, size_t record_size, uint64_t time_ns) {
    size_t least = sizeof(SegmentHeader) + record_size, reserved = 0;
    int32_t cause = measure_budget(writer);
    if (writer->next.writer != SAMPLE_WRITER && !writer->gap_cause) {
        reserved = reserve(writer, NEED_DETAIL, least, time_ns);
        if (!reserved && !budget_has_room_for_details(writer)) writer->gap_cause = cause; /* else it is one large one */
        if (!reserved && need == NEED_DETAIL) return cause;
    }
    if (reserved || (reserved = reserve(writer, need, least, time_ns))) cause = open_segment(writer, least, reserved);
    if (cause) writer->retry_ns = time_ns + RETRY_NS;
    else writer->opened_ns = time_ns;
    return cause;
}

static char *end_of_segment(const SegmentWriter *writer) {
    return writer->base ? writer->base + writer->next.size : NULL;
}

bool writer_ends_gap(SegmentWriter *writer, uint64_t time_ns) {
    if (time_ns < writer->check_ns) return false;
    writer->check_ns = time_ns + RETRY_NS;
    int saved_errno = errno;
    measure_budget(writer);
    errno = saved_errno;
    if (!budget_has_room_for_details(writer)) return false;
    writer->gap_cause = 0;
    writer->limit = end_of_segment(writer);
    return true;
}

uint32_t writer_slowdown(SegmentWriter *writer, uint64_t time_ns) {
    /* The disk may have more room by now, and a slow sampler's next segment is far off. */
    if (budget_slowdown(writer) > 1 && time_ns >= writer->check_ns) {
        writer->check_ns = time_ns + RETRY_NS;
        measure_budget(writer);
    }
    return budget_slowdown(writer);
}

/* Returns 0, or the cause of the failure. */
static int32_t make_room(SegmentWriter *writer, Need need, size_t record_size, uint64_t time_ns) {
    if (record_size > MAX_RECORD_SIZE) return EMSGSIZE;
    if (writer->gap_cause && need == NEED_DETAIL && !writer_ends_gap(writer, time_ns)) return writer->gap_cause;
    bool is_rationed = writer->gap_cause && need == NEED_LANDMARK;
    size_t wanted = record_size + (is_rationed ? ENDINGS_BYTES : 0);
    if (wanted <= (size_t)(end_of_segment(writer) - writer->cursor)) return 0;
    if (is_rationed && time_ns < writer->landmarks_due_ns) return writer->gap_cause;
    if (need != NEED_ENDING && time_ns < writer->retry_ns) return EAGAIN;
    if (is_rationed) writer->landmarks_due_ns = time_ns + LANDMARKS_PERIOD_NS * budget_slowdown(writer);
    int saved_errno = errno;
    int32_t cause = begin_segment(writer, need, wanted, time_ns);
    errno = saved_errno;
    return cause;
}

static size_t record_size_for(size_t size) { return (sizeof(RecordHeader) + size + 7) & ~(size_t)7; }

static inline void *store(SegmentWriter *writer, uint8_t type, uint32_t thread, uint64_t time_ns, const void *data,
                          size_t size) {
    RecordHeader *record = (RecordHeader *)writer->cursor;
    record->thread = thread;
    record->time_ns = time_ns;
    memcpy(record + 1, data, size);
    __atomic_store_n(&record->size_and_type, (uint32_t)record_size_for(size) << 8 | type, __ATOMIC_RELEASE);
    writer->cursor += record_size_for(size);
    return record + 1;
}

static __attribute__((noinline)) void *append_slowly(SegmentWriter *writer, uint8_t type, uint32_t thread,
                                                     uint64_t time_ns, const void *data, size_t size) {
    int32_t cause = make_room(writer, budget_need(writer, type, data), record_size_for(size), time_ns);
    void *stored = cause ? NULL : store(writer, type, thread, time_ns, data, size);
    if (writer->gap_cause) writer->limit = writer->cursor;
    if (cause) writer_count_drop(writer, cause);
    if (cause && cause == writer->gap_cause) control_note_shortage(writer->control, SHORTAGE_OF_DETAILS);
    return stored;
}

void *writer_append(SegmentWriter *writer, uint8_t type, uint32_t thread, uint64_t time_ns, const void *data,
                    size_t size) {
    bool fits = record_size_for(size) <= (size_t)(writer->limit - writer->cursor);
    return fits ? store(writer, type, thread, time_ns, data, size)
                : append_slowly(writer, type, thread, time_ns, data, size);
}
