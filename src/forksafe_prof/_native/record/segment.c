/* Appends records to shared file mappings. Once published, a record is the kernel's to keep: it survives
 * the process however that ends. */
#include "record/record.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

/* Small at first, because most children are short-lived, and doubling from there. */
#define FIRST_SIZE (8u << 10)
#define DOUBLINGS 9
#define MAX_RECORD_SIZE ((1u << 24) - 8)
#define RETRY_NS (50 * MS_NS)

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
    if (writer->base) munmap(writer->base, (size_t)(writer->limit - writer->base));
    writer->base = writer->cursor = writer->limit = NULL;
}

/* Cuts `size` down to what the disk can spare. Returns 0, or the cause of the failure. */
static int32_t create_within_margin(Control *control, char *path, size_t least, size_t *size, char **base) {
    /* Said before we look, so that workers who look at the same moment do not all count on the same free space. */
    size_t announced = *size;
    uint64_t others_bytes = ADD(control->header->pending_bytes, announced) - announced;
    char *slash = strrchr(path, '/');
    *slash = '\0';
    uint64_t room = control_disk_room(control, path, others_bytes);
    *slash = '/';
    *size = (size_t)Py_MIN(Py_MAX(room / 2, least), announced); /* half, so that other writers can go on too */
    int code = room < least ? ENOSPC : mapped_file_create(path, O_EXCL, *size, base);
    ADD(control->header->pending_bytes, -(uint64_t)announced);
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

/* Returns 0, or the cause of the failure. */
static int32_t open_segment(SegmentWriter *writer, size_t record_size) {
    SegmentHeader *next = &writer->next;
    Control *control = writer->control;
    char path[PATH_MAX], *base = NULL;
    if (!name_segment(writer, path)) return ENAMETOOLONG;
    size_t least = sizeof *next + record_size;
    size_t wanted = (size_t)FIRST_SIZE << (next->sequence < DOUBLINGS ? next->sequence : DOUBLINGS);
    size_t reserved = control_reserve(control, least, wanted > least ? wanted : least), size = reserved;
    if (!reserved) return CAUSE_SIZE;
    int32_t cause = create_within_margin(control, path, least, &size, &base);
    ADD(control->header->used_bytes, (uint64_t)(cause ? 0 : size) - reserved);
    if (cause) return cause;
    ADD(control->header->segment_count, 1);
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

static bool make_room(SegmentWriter *writer, size_t record_size, uint64_t time_ns) {
    int saved_errno = errno;
    int32_t cause = EAGAIN;
    if (record_size > MAX_RECORD_SIZE) cause = EMSGSIZE;
    else if (time_ns >= writer->retry_ns && (cause = open_segment(writer, record_size)))
        writer->retry_ns = time_ns + RETRY_NS;
    if (cause) writer_count_drop(writer, cause);
    errno = saved_errno;
    return cause == 0;
}

void *writer_append(SegmentWriter *writer, uint8_t type, uint32_t thread, uint64_t time_ns, const void *data,
                    size_t size) {
    size_t record_size = (sizeof(RecordHeader) + size + 7) & ~(size_t)7;
    if (record_size > (size_t)(writer->limit - writer->cursor) && !make_room(writer, record_size, time_ns)) return NULL;
    RecordHeader *record = (RecordHeader *)writer->cursor;
    record->thread = thread;
    record->time_ns = time_ns;
    memcpy(record + 1, data, size);
    __atomic_store_n(&record->size_and_type, (uint32_t)record_size << 8 | type, __ATOMIC_RELEASE);
    writer->cursor += record_size;
    return record + 1;
}
