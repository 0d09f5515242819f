/* Appends records to shared file mappings. Once published, a record is the kernel's to keep: it survives
 * the process however that ends. */
#include "record/record.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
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

int map_file_blocks(const char *path, int flags, size_t size, char **base) {
    struct rlimit limit; /* past it, the kernel would send the program SIGXFSZ */
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) return EFBIG;
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | flags, 0600);
    if (fd < 0) return errno;
    /* Blocks first: touching a mapped hole on a full disk is SIGBUS. */
    int code, tries = 0;
    do code = posix_fallocate(fd, 0, (off_t)size);
    while (code == EINTR && ++tries < 100);
    if (!code && (*base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED) code = errno;
    close(fd);
    if (!code) madvise(*base, size, MADV_DONTFORK);
    else if (flags & O_EXCL) unlink(path);
    return code;
}

/* Returns 0, or the cause of the failure. */
static int32_t open_segment(SegmentWriter *writer, size_t record_size) {
    SegmentHeader *next = &writer->next;
    size_t least = sizeof *next + record_size;
    size_t wanted = (size_t)FIRST_SIZE << (next->sequence < DOUBLINGS ? next->sequence : DOUBLINGS);
    size_t size = control_reserve(writer->control, least, wanted > least ? wanted : least);
    if (!size) return CAUSE_SIZE;
    char path[PATH_MAX], *base = NULL;
    int length = snprintf(path, sizeof path, "%s-%u-%u.seg", writer->path_prefix, next->writer, next->sequence);
    int code = (size_t)length < sizeof path ? map_file_blocks(path, O_EXCL, size, &base) : ENAMETOOLONG;
    if (code) {
        ADD(writer->control->header->used_bytes, -(uint64_t)size);
        return code;
    }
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
