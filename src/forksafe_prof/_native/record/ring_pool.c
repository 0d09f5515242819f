/* Shares a fixed number of ring files among all the workers of an FSPROF_DIR, which bounds their disk space.
 *
 * There is no lock for a killed worker to strand: a slot changes hands by one compare-and-swap. Its file is
 * then replaced, never written over, so a reader, or an owner wrongly taken for dead, comes to no harm. */
#include "record/ring.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define SILENCE_NS (60000 * MS_NS)
#define TOUCH_NS (60000 * MS_NS)
#define TRIES 8

uint64_t slot_owner_for(uint32_t place) { return (uint64_t)place << 32 | (uint32_t)getpid(); }

/* A pid means nothing in another namespace or boot. There, only a long silence tells. */
bool slot_owner_is_gone(uint64_t owner, uint64_t seen_ns, uint32_t place, uint64_t now) {
    pid_t pid = (pid_t)(uint32_t)owner;
    if (pid <= 0) return true;
    if (owner >> 32 != place) return (seen_ns > now ? seen_ns - now : now - seen_ns) > SILENCE_NS;
    return kill(pid, 0) < 0;
}

/* Whether the disk can spare one more ring, beside those that other workers are making at this moment. */
static bool has_room(const Lease *lease, uint32_t slot_count) {
    uint64_t held = 0, being_made = 0, now = now_ns();
    for (RingSlot *slot = lease->index->slots; slot < lease->index->slots + slot_count; slot++) {
        if (slot == lease->slot || !LOAD(slot->owner)) continue;
        uint32_t state = LOAD(slot->state);
        held += state == RING_WHOLE;
        being_made += state == RING_BEING_MADE && LOAD(slot->seen_ns) + SILENCE_NS > now; /* or its maker was killed */
    }
    return disk_room(lease->folder, held * RING_BYTES, held, being_made * RING_BYTES) >= RING_BYTES;
}

/* An unused slot, or else the one of a dead worker that is least worth keeping. Unless the pool `may_grow`, it must
 * have a whole ring, whose space the new one takes. */
static RingSlot *choose(RingPoolIndex *index, uint32_t slot_count, uint32_t place, bool may_grow,
                        uint64_t *chosen_owner) {
    RingSlot *best = NULL;
    uint64_t now = now_ns(), best_ns = UINT64_MAX;
    for (RingSlot *slot = index->slots; may_grow && slot < index->slots + slot_count; slot++) {
        if (!LOAD(slot->owner)) return *chosen_owner = 0, slot;
    }
    for (RingSlot *slot = index->slots; slot < index->slots + slot_count; slot++) {
        uint64_t owner = LOAD(slot->owner), seen_ns = LOAD(slot->seen_ns);
        uint64_t keep_ns = seen_ns > now + SILENCE_NS ? 0 : LOAD(slot->keep_ns); /* of an earlier boot */
        if (!may_grow && (!owner || LOAD(slot->state) != RING_WHOLE)) continue;
        if (keep_ns < best_ns && slot_owner_is_gone(owner, seen_ns, place, now))
            best = slot, best_ns = keep_ns, *chosen_owner = owner;
    }
    return best;
}

static RingSlot *claim(Lease *lease, uint32_t slot_count, uint32_t place, bool may_grow) {
    RingPoolIndex *index = lease->index;
    for (int tries = 0; tries < TRIES; tries++) {
        uint64_t owner = 0, now = now_ns();
        RingSlot *slot = choose(index, slot_count, place, may_grow, &owner);
        if (!slot) break;
        /* The time first, or a worker in another namespace would take the new owner for dead. */
        uint64_t seen_ns = __atomic_exchange_n(&slot->seen_ns, now, __ATOMIC_SEQ_CST);
        if (!SWAP_IF(slot->owner, owner, lease->owner)) continue;
        STORE(slot->keep_ns, now);
        STORE(slot->state, RING_BEING_MADE);
        uint64_t evicted_ns = LOAD(index->evicted_ns);
        if (owner && seen_ns <= now && (seen_ns > evicted_ns || evicted_ns > now)) STORE(index->evicted_ns, seen_ns);
        return slot;
    }
    return NULL;
}

static int open_index(Lease *lease, uint32_t slot_count) {
    char path[PATH_MAX], *base = NULL;
    if ((size_t)snprintf(path, sizeof path, "%s/index", lease->folder) >= sizeof path) return ENAMETOOLONG;
    /* Zeros are a valid index, so any number of workers may create it at once. */
    size_t size = sizeof(RingPoolIndex) + slot_count * sizeof(RingSlot);
    if (access(path, F_OK) < 0) {
        if (mkdir(lease->folder, 0700) < 0 && errno != EEXIST) return errno;
        if (disk_room(lease->folder, 0, 0, 0) < size) return ENOSPC;
    }
    int code = mapped_file_create(path, 0, size, &base);
    if (!code) lease->index = (RingPoolIndex *)base, lease->index_size = size;
    return code;
}

static int replace_file(Lease *lease, uint32_t slot_count, char **base) {
    if (asprintf(&lease->path, "%s/%td.ring", lease->folder, lease->slot - lease->index->slots) < 0)
        return lease->path = NULL, ENOMEM;
    struct stat status;
    bool frees_enough = stat(lease->path, &status) == 0 && (uint64_t)status.st_blocks * 512 >= RING_BYTES;
    unlink(lease->path);
    /* Asked again now that our slot is marked, or a crowd of new workers would all count on the same free space. */
    if (!frees_enough && !has_room(lease, slot_count)) return ENOSPC;
    int code = mapped_file_create(lease->path, O_EXCL, RING_BYTES, base);
    if (code) return code;
    STORE(lease->slot->state, RING_WHOLE);
    if (stat(lease->path, &status) == 0) lease->inode = status.st_ino;
    madvise(*base, RING_BYTES, MADV_RANDOM); /* or its first write would read in pages that it may never use */
    return 0;
}

/* Returns 0, or an errno value. */
int lease_take(Lease *lease, const char *folder, uint32_t slot_count, uint32_t place, char **base) {
    *lease = (Lease){.owner = slot_owner_for(place), .folder = strdup(folder), .touch_ns = now_ns() + TOUCH_NS};
    int code = lease->folder ? open_index(lease, slot_count) : ENOMEM;
    if (code) return lease_end(lease), code;
    bool may_grow = has_room(lease, slot_count);
    lease->slot = claim(lease, slot_count, place, may_grow);
    code = lease->slot ? replace_file(lease, slot_count, base) : may_grow ? EBUSY : ENOSPC;
    if (!code) return 0;
    STORE(lease->index->refusal, code);
    STORE(lease->index->refused_ns, now_ns());
    if (lease->slot) SWAP_IF(lease->slot->owner, lease->owner, 0);
    lease_end(lease);
    return code;
}

bool lease_renew(Lease *lease, uint64_t keep_ns) {
    struct stat status;
    if (LOAD(lease->slot->owner) != lease->owner) return false;
    STORE(lease->slot->seen_ns, now_ns());
    STORE(lease->slot->keep_ns, keep_ns);
    if (now_ns() >= lease->touch_ns) { /* a ring expires by its file's time, which writes to a mapping need not set */
        lease->touch_ns = now_ns() + TOUCH_NS;
        utimensat(AT_FDCWD, lease->path, NULL, 0);
    }
    return stat(lease->path, &status) == 0 ? status.st_ino == lease->inode : errno != ENOENT;
}

void lease_end(Lease *lease) {
    if (lease->slot) SWAP_IF(lease->slot->owner, lease->owner, 1ULL << 32);
    if (lease->index) munmap(lease->index, lease->index_size);
    free(lease->folder);
    free(lease->path);
    *lease = (Lease){0};
}
