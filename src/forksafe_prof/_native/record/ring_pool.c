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
#define TRIES 8

/* A pid means nothing in another namespace or boot. There, only a long silence tells. */
static bool is_gone(uint64_t owner, uint64_t seen_ns, uint32_t place, uint64_t now) {
    pid_t pid = (pid_t)(uint32_t)owner;
    if (pid <= 0) return true;
    if (owner >> 32 != place) return (seen_ns > now ? seen_ns - now : now - seen_ns) > SILENCE_NS;
    return kill(pid, 0) < 0;
}

/* An unused slot, or else the one of a dead worker that is least worth keeping. */
static RingSlot *choose(RingPoolIndex *index, uint32_t slot_count, uint32_t place, uint64_t *chosen_owner) {
    RingSlot *best = NULL;
    uint64_t now = now_ns(), best_ns = UINT64_MAX;
    for (RingSlot *slot = index->slots; slot < index->slots + slot_count; slot++) {
        if (!LOAD(slot->owner)) return *chosen_owner = 0, slot;
    }
    for (RingSlot *slot = index->slots; slot < index->slots + slot_count; slot++) {
        uint64_t owner = LOAD(slot->owner), seen_ns = LOAD(slot->seen_ns);
        uint64_t keep_ns = seen_ns > now + SILENCE_NS ? 0 : LOAD(slot->keep_ns); /* of an earlier boot */
        if (keep_ns < best_ns && is_gone(owner, seen_ns, place, now))
            best = slot, best_ns = keep_ns, *chosen_owner = owner;
    }
    return best;
}

static RingSlot *claim(Lease *lease, uint32_t slot_count, uint32_t place) {
    RingPoolIndex *index = lease->index;
    for (int tries = 0; tries < TRIES; tries++) {
        uint64_t owner = 0, now = now_ns();
        RingSlot *slot = choose(index, slot_count, place, &owner);
        if (!slot) break;
        /* The time first, or a worker in another namespace would take the new owner for dead. */
        uint64_t seen_ns = __atomic_exchange_n(&slot->seen_ns, now, __ATOMIC_SEQ_CST);
        if (!SWAP_IF(slot->owner, owner, lease->owner)) continue;
        STORE(slot->keep_ns, now);
        uint64_t evicted_ns = LOAD(index->evicted_ns);
        if (owner && seen_ns <= now && (seen_ns > evicted_ns || evicted_ns > now)) STORE(index->evicted_ns, seen_ns);
        return slot;
    }
    return NULL;
}

static int open_index(Lease *lease, const char *folder, uint32_t slot_count) {
    char path[PATH_MAX], *base = NULL;
    if ((size_t)snprintf(path, sizeof path, "%s/index", folder) >= sizeof path) return ENAMETOOLONG;
    /* Zeros are a valid index, so any number of workers may create it at once. */
    size_t size = sizeof(RingPoolIndex) + slot_count * sizeof(RingSlot);
    int code = map_file_blocks(path, O_NOFOLLOW, size, &base);
    if (code == ENOENT && (mkdir(folder, 0700) == 0 || errno == EEXIST))
        code = map_file_blocks(path, O_NOFOLLOW, size, &base);
    if (!code) lease->index = (RingPoolIndex *)base, lease->index_size = size;
    return code;
}

static int replace_file(Lease *lease, const char *folder, size_t size, char **base) {
    if (asprintf(&lease->path, "%s/%td.ring", folder, lease->slot - lease->index->slots) < 0)
        return lease->path = NULL, ENOMEM;
    unlink(lease->path);
    int code = map_file_blocks(lease->path, O_EXCL, size, base);
    struct stat status;
    if (!code && stat(lease->path, &status) == 0) lease->inode = status.st_ino;
    if (!code) madvise(*base, size, MADV_RANDOM); /* or its first write would read in pages that it may never use */
    return code;
}

/* Returns 0, or an errno value. */
int lease_take(Lease *lease, const char *folder, uint32_t slot_count, uint32_t place, size_t size, char **base) {
    *lease = (Lease){.owner = (uint64_t)place << 32 | (uint32_t)getpid()};
    int code = open_index(lease, folder, slot_count);
    if (code) return code;
    lease->slot = claim(lease, slot_count, place);
    code = lease->slot ? replace_file(lease, folder, size, base) : EBUSY;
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
    return stat(lease->path, &status) == 0 ? status.st_ino == lease->inode : errno != ENOENT;
}

void lease_end(Lease *lease) {
    if (lease->slot) SWAP_IF(lease->slot->owner, lease->owner, 1ULL << 32);
    if (lease->index) munmap(lease->index, lease->index_size);
    free(lease->path);
    *lease = (Lease){0};
}
