/* The stored layout of the flight recorder. docs/formats.md describes it; _spool/rings.py mirrors it. */
#ifndef FSPROF_RING_H
#define FSPROF_RING_H

#include "record/record.h"

enum { SEGMENT_RING = 2 };
enum { RECORD_RESOURCES = 20 };
enum { LANE_MARKS, LANE_SAMPLES };

#define USED_BITS 20
#define HEADER_BYTES 4096u
#define LANE_BYTES (512u << 10)
#define RING_BYTES (HEADER_BYTES + 2 * LANE_BYTES)
#define MARK_CHUNKS 8u
#define SAMPLE_CHUNKS 4u

typedef struct {
    uint64_t state; /* turn << USED_BITS | bytes of whole records: one word, so that a reader sees them agree */
    uint32_t offset, lane;
} RingChunk;

typedef struct {
    SegmentHeader segment;
    uint64_t began_ns, dropped;
    uint64_t crowded_ns; /* when a chunk last had no room for all the open spans */
    uint32_t chunk_count, reserved;
    RingChunk chunks[];
} RingHeader;

enum { RING_WHOLE, RING_BEING_MADE, RING_TRIMMED, RING_BEING_TRIMMED };

/* The ring pool is a folder with a fixed number of rings, and an index that says whose each is. */
typedef struct {
    uint64_t owner; /* place << 32 | pid; 0 if it has no ring; pid 0 once it is given back */
    uint64_t seen_ns, keep_ns;
    uint32_t state, reserved;
} RingSlot;

typedef struct {
    uint64_t evicted_ns; /* the latest moment that a replaced ring had seen */
    uint64_t refused_ns; /* when a worker last got no ring, and why */
    int32_t refusal;
    uint32_t spare;
    uint64_t swept_ns, reserved[4];
    RingSlot slots[];
} RingPoolIndex;

_Static_assert(sizeof(RingHeader) == 96 && sizeof(RingPoolIndex) == 64, "the stored layout is fixed");

/* ring_pool.c */
typedef struct {
    RingPoolIndex *index;
    size_t index_size;
    RingSlot *slot;
    uint64_t owner;
    ino_t inode;
    char *folder, *path;
    uint64_t touch_ns; /* when the file's time is next to be set */
} Lease;
uint64_t slot_owner_for(uint32_t place); /* this process */
bool slot_owner_is_gone(uint64_t owner, uint64_t seen_ns, uint32_t place, uint64_t now);
int lease_take(Lease *lease, const char *folder, uint32_t slot_count, uint32_t place, char **base);
bool lease_renew(Lease *lease, uint64_t keep_ns);
void lease_end(Lease *lease);

/* ring_sweep.c */
void lease_sweep_if_due(Lease *lease);

/* ring_file.c */
typedef struct {
    RingChunk *chunks, *current;
    char *data, *first;
    uint64_t turn;
    uint32_t count, used, limit;
} RingLane;

/* The file is only written, so damage to it cannot mislead us. */
struct RingFile {
    RingHeader *header;
    RingLane lanes[2]; /* marks are written under LOCK_STATE, and samples by the sampler thread */
    Lease lease;
    uint32_t references;
    uint64_t birth_ns;
    bool is_lost; /* it was deleted, or given to another worker */
    uint64_t renew_ns, usage_ns; /* when the sampler thread is next to do each */
};
int ring_file_open(RingFile **file, const char *folder, uint32_t slot_count, uint32_t place, SegmentHeader owner);
void ring_file_publish(RingFile *file);
void ring_lane_turn(RingLane *lane);
void *ring_lane_put(RingLane *lane, uint8_t type, uint32_t thread, const void *data, size_t size);

#endif
