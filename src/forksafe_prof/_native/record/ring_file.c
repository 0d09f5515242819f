/* The flight recorder's ring: a mapped file of fixed size that always holds this process's latest events.
 *
 * Marks and samples have a lane each, so that a flood of spans cannot push out the last stack. A lane turns
 * through its chunks, and each chunk can be read alone. The writer never waits for a reader, who discards a chunk whose
 * turn changed while it was being copied. */
#include "record/ring.h"

#include <sys/mman.h>
#include <unistd.h>

#define RENEW_NS (500 * MS_NS)
#define USAGE_NS (100 * MS_NS)
#define USAGES_KEPT 1500 /* a sixth of the lane */

void *ring_lane_put(RingLane *lane, uint8_t type, uint32_t thread, const void *data, size_t size) {
    size_t record_size = (sizeof(RecordHeader) + size + 7) & ~(size_t)7;
    if (record_size > lane->limit - lane->used) return NULL;
    RecordHeader *record = (RecordHeader *)(lane->data + lane->used);
    memset((char *)record + record_size - 8, 0, 8); /* the padding */
    *record = (RecordHeader){(uint32_t)record_size << 8 | type, thread, now_ns()};
    memcpy(record + 1, data, size);
    lane->used += (uint32_t)record_size;
    __atomic_store_n(&lane->current->state, lane->turn << USED_BITS | lane->used, __ATOMIC_RELEASE);
    return record + 1;
}

void ring_lane_turn(RingLane *lane) {
    uint32_t position = (uint32_t)(lane->turn++ % lane->count);
    lane->limit = LANE_BYTES / lane->count;
    lane->current = lane->chunks + position;
    lane->data = lane->first + position * lane->limit;
    lane->used = 0;
    STORE(lane->current->state, lane->turn << USED_BITS);
    __atomic_thread_fence(__ATOMIC_SEQ_CST); /* before any of the old records is written over */
}

static void lay_out(RingFile *file, SegmentHeader owner) {
    RingHeader *header = file->header;
    owner.version = FORMAT_VERSION;
    owner.kind = SEGMENT_RING;
    owner.header_size = HEADER_BYTES;
    owner.size = RING_BYTES;
    header->segment = owner;
    header->began_ns = now_ns();
    for (uint32_t number = LANE_MARKS; number <= LANE_SAMPLES; number++) {
        uint32_t count = number == LANE_MARKS ? MARK_CHUNKS : SAMPLE_CHUNKS,
                 offset = HEADER_BYTES + number * LANE_BYTES;
        RingChunk *chunks = header->chunks + number * MARK_CHUNKS;
        file->lanes[number] = (RingLane){.chunks = chunks, .first = (char *)header + offset, .count = count};
        for (uint32_t i = 0; i < count; i++) chunks[i] = (RingChunk){0, offset + i * (LANE_BYTES / count), number};
    }
    header->chunk_count = MARK_CHUNKS + SAMPLE_CHUNKS;
    ring_lane_turn(&file->lanes[LANE_SAMPLES]);
}

/* Returns 0, or an errno value. */
int ring_file_open(RingFile **file, const char *folder, uint32_t slot_count, uint32_t place, SegmentHeader owner) {
    RingFile *opened = malloc(sizeof *opened);
    if (!opened) return ENOMEM;
    *opened = (RingFile){.references = 1, .birth_ns = owner.birth_ns};
    char *base = NULL;
    int code = lease_take(&opened->lease, folder, slot_count, place, &base);
    if (code) return free(opened), code;
    opened->header = (RingHeader *)base;
    lay_out(opened, owner);
    *file = opened;
    return 0;
}

/* Once it says whose it is. */
void ring_file_publish(RingFile *file) {
    uint64_t magic;
    memcpy(&magic, SEGMENT_MAGIC, sizeof magic);
    __atomic_store_n((uint64_t *)file->header, magic, __ATOMIC_RELEASE);
}

void ring_file_release(RingFile *file) {
    if (ADD(file->references, -1)) return;
    munmap(file->header, RING_BYTES);
    lease_end(&file->lease);
    free(file);
}

void *ring_file_append(void *file, uint8_t type, uint32_t thread, const void *body, size_t size) {
    return ring_lane_put(&((RingFile *)file)->lanes[LANE_SAMPLES], type, thread, body, size);
}

void ring_file_begin_chunk(void *file) { ring_lane_turn(&((RingFile *)file)->lanes[LANE_SAMPLES]); }

/* It is left out if the chunk is full: only the sampler may turn the lane, since it has to define its stacks again. */
static void note_usage(RingFile *file) {
    char text[256];
    unsigned long long pages, read = 0, written = 0; /* not every kernel counts the last two */
    if (read_small_file("/proc/self/statm", text, sizeof text) <= 0 || sscanf(text, "%*u %llu", &pages) != 1) return;
    if (read_small_file("/proc/self/io", text, sizeof text) > 0)
        sscanf(text, "rchar: %llu wchar: %llu", &read, &written);
    uint64_t usage[] = {clock_ns(CLOCK_PROCESS_CPUTIME_ID), pages * (uint64_t)sysconf(_SC_PAGESIZE), read, written};
    ring_file_append(file, RECORD_RESOURCES, 0, usage, sizeof usage);
}

/* On the sampler thread, each time that it wakes. `keep_ns` is how much of the past the ring is to hold. */
void ring_file_tend(RingFile *file, uint64_t keep_ns) {
    uint64_t now = now_ns();
    if (now >= file->usage_ns) {
        file->usage_ns = now + Py_MAX(USAGE_NS / 2, keep_ns / USAGES_KEPT);
        note_usage(file);
    }
    if (now < file->renew_ns) return;
    file->renew_ns = now + RENEW_NS;
    /* A dead process's ring is reused in order of this time. It grows with our age, so that a crowd of short-lived
     * children cannot push out a worker that ran for a while and was killed. */
    bool is_lost = !lease_renew(&file->lease, now + Py_MIN(10 * (now - file->birth_ns), keep_ns));
    if (is_lost && SWAP_IF(file->is_lost, false, true)) work_ask(true); /* which makes a new one */
    if (!is_lost) lease_sweep_if_due(&file->lease);
}
