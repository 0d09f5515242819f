/* Gives back the disk space of ended workers' rings: at first the blocks that hold no records, and in the end all. */
#include "record/ring.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define EXPIRY_S (7 * 24 * 3600) /* long enough for a holiday weekend */
#define SWEEP_NS (2000 * MS_NS)
#define BACKLOG_SWEEP_NS (250 * MS_NS)
/* Freeing one ring's blocks can take many milliseconds, so a sweep begins no more after this long. A fork waits for the
 * sampler thread, which has trims to do for as long as workers come and go; so those get less. */
#define LONGEST_SWEEP_NS (20 * MS_NS)
#define SAMPLER_TRIMS_NS (2 * MS_NS)

static void punch(int fd, off_t from, off_t to) {
    /* Whole pages only. To punch part of one, the kernel would first wait for it to be written to the disk. */
    off_t page = sysconf(_SC_PAGESIZE);
    from = (from + page - 1) / page * page, to = to / page * page;
    if (from < to) fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, from, to - from);
}

/* The chunks lie in the file in the order of their table. */
static void punch_unused(int fd, const RingHeader *header) {
    off_t kept_until = HEADER_BYTES;
    for (const RingChunk *chunk = header->chunks; chunk < header->chunks + MARK_CHUNKS + SAMPLE_CHUNKS; chunk++) {
        off_t used = chunk->state & ((1u << USED_BITS) - 1);
        if (!used) continue;
        punch(fd, kept_until, chunk->offset);
        kept_until = chunk->offset + used;
    }
    punch(fd, kept_until, RING_BYTES);
}

/* Unlike `slot_owner_is_gone`, it does not judge by silence. */
static bool is_surely_gone(uint64_t owner, uint32_t place) {
    pid_t pid = (pid_t)(uint32_t)owner;
    return pid <= 0 || (owner >> 32 == place && kill(pid, 0) < 0 && errno == ESRCH);
}

/* A hole in a file that is still mapped would be SIGBUS on a full disk, and a worker can be wrongly taken for dead. So
 * the file's lock decides, if it lasts. Workers of format version 1 do not take it. */
static void trim(const char *path, const struct stat *status, RingSlot *slot, uint64_t owner, uint32_t place) {
    int fd = mapped_file_open(path, O_NONBLOCK);
    if (fd < 0) return;
    _Alignas(8) char bytes[HEADER_BYTES];
    const RingHeader *header = (const RingHeader *)bytes;
    /* A ring is locked before its header is written, so the header is read first, and again once it cannot change. */
    if (pread(fd, bytes, sizeof bytes, 0) == sizeof bytes && memcmp(bytes, SEGMENT_MAGIC, 8) == 0 &&
        header->segment.version == FORMAT_VERSION && mapped_file_is_unused(fd) &&
        (mapped_file_keeps_lock(fd) || (LOAD(slot->owner) == owner && is_surely_gone(owner, place))) &&
        pread(fd, bytes, sizeof bytes, 0) == sizeof bytes) {
        punch_unused(fd, header);
        futimens(fd, (struct timespec[]){status->st_atim, status->st_mtim}); /* its age counts from its worker's end */
    }
    close(fd);
}

/* The slot is ours while its file is removed, so that the file cannot be a new worker's. */
static void expire(RingSlot *slot, uint64_t owner, const char *path, uint32_t place) {
    STORE(slot->seen_ns, now_ns());
    if (!SWAP_IF(slot->owner, owner, slot_owner_for(place))) return;
    unlink(path);
    STORE(slot->owner, 0);
}

/* False if another process has changed the slot meanwhile. */
static bool change_state(RingSlot *slot, uint64_t owner, uint32_t from, uint32_t to) {
    return LOAD(slot->owner) == owner && SWAP_IF(slot->state, from, to);
}

/* False if it left some rings for later. */
static bool sweep(RingPoolIndex *index, size_t index_size, const char *folder, uint32_t place, uint64_t trims_ns) {
    RingSlot *end = index->slots + (index_size - sizeof *index) / sizeof(RingSlot);
    uint64_t began_ns = 0; /* with the first ring that needs work, so that each sweep makes headway */
    bool is_done = true;
    for (RingSlot *slot = index->slots; slot < end; slot++) {
        uint64_t owner = LOAD(slot->owner);
        if (!owner || !slot_owner_is_gone(owner, LOAD(slot->seen_ns), place, now_ns())) continue;
        char path[PATH_MAX];
        struct stat status;
        snprintf(path, sizeof path, "%s/%td.ring", folder, slot - index->slots);
        if (stat(path, &status) < 0) continue;
        uint32_t state = LOAD(slot->state);
        bool has_expired = time(NULL) - status.st_mtime > EXPIRY_S;
        if (!has_expired && state == RING_TRIMMED) continue;
        uint64_t now = now_ns();
        if (!began_ns) began_ns = now;
        if (now - began_ns >= (has_expired ? LONGEST_SWEEP_NS : trims_ns)) is_done = false;
        else if (has_expired) expire(slot, owner, path, place);
        else if (change_state(slot, owner, state, RING_BEING_TRIMMED)) {
            /* This process may end at any moment. A later sweep must then finish the work, and meanwhile no new worker
             * may count on the space of a whole ring. */
            trim(path, &status, slot, owner, place);
            change_state(slot, owner, RING_BEING_TRIMMED, RING_TRIMMED);
        }
    }
    return is_done;
}

/* One worker does it for the whole pool. A time of an earlier boot can lie ahead, and is then long past. */
void lease_sweep_if_due(Lease *lease) {
    uint64_t swept_ns = LOAD(lease->index->swept_ns), now = now_ns();
    if (now - swept_ns < SWEEP_NS || !SWAP_IF(lease->index->swept_ns, swept_ns, now)) return;
    if (!sweep(lease->index, lease->index_size, lease->folder, (uint32_t)(lease->owner >> 32), SAMPLER_TRIMS_NS))
        STORE(lease->index->swept_ns, now_ns() + BACKLOG_SWEEP_NS - SWEEP_NS);
}

static PyObject *sweep_rings(PyObject *module, PyObject *args) {
    const char *folder;
    unsigned int place;
    if (!PyArg_ParseTuple(args, "yI", &folder, &place)) return NULL;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/index", folder);
    int fd = mapped_file_open(path, O_NONBLOCK);
    if (fd < 0) Py_RETURN_TRUE;
    struct stat status;
    size_t size = fstat(fd, &status) == 0 ? (size_t)status.st_size : 0;
    void *index =
        size < sizeof(RingPoolIndex) ? MAP_FAILED : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (index == MAP_FAILED) Py_RETURN_TRUE;
    bool is_done = sweep(index, size, folder, place, LONGEST_SWEEP_NS);
    munmap(index, size);
    return PyBool_FromLong(is_done);
}

static PyMethodDef functions[] = {
    {"sweep_rings", sweep_rings, METH_VARARGS, NULL},
    {NULL},
};

int ring_sweep_setup(PyObject *module) { return PyModule_AddFunctions(module, functions); }
