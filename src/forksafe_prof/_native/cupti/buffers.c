/* CUPTI's buffer callbacks: they lend it memory, and copy the records that come back into the spool. */
#include "cupti/cupti.h"

#include <pthread.h>

#define NAME_SLOTS 4096
#define LONGEST_NAME 16384
#define CLOCK_JUMP_NS 100000
#define CLOCK_SLACK_NS (10000 * MS_NS)

/* Apart from its buffer, which another client may be handed, and may free. */
typedef struct Loan {
    uint8_t *buffer;
    struct Loan *next;
} Loan;

/* `lock` protects all of this. It is never held over a call into CUPTI, whose locks come first. A child gets a new
 * one, and forgets the rest. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct Shared {
    SegmentWriter *writer; /* NULL outside a capture */
    Loan *loans;
    uint32_t lent, callbacks, prober;
    bool saw_probe;
    uint64_t opened_ns, offset_ns, dropped, unfinished;
} shared;
static uint64_t written_names[NAME_SLOTS];

#define LOCKED(...) (pthread_mutex_lock(&lock), (void)(__VA_ARGS__), pthread_mutex_unlock(&lock))

/* CUPTI's default, which other clients expect to find after us. Kineto leaves a clock of CPU ticks behind. */
uint64_t buffers_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000000ULL + (uint64_t)now.tv_nsec;
}

/* The two clocks run at one rate, so the offset changes only when the date is set. */
static void align_clocks(void) {
    uint64_t narrowest = NEVER_NS, offset_ns = 0;
    for (int tries = 0; tries < 8; tries++) {
        uint64_t before = now_ns(), wall = buffers_clock(), width = now_ns() - before;
        if (width < narrowest) narrowest = width, offset_ns = wall - before - width / 2;
    }
    if (llabs((long long)(offset_ns - shared.offset_ns)) > CLOCK_JUMP_NS) shared.offset_ns = offset_ns;
}

static bool append(uint8_t type, uint32_t thread, const void *body, size_t size) {
    return shared.writer && writer_append(shared.writer, type, thread, now_ns(), body, size);
}

static void put_text(Payload *payload, const char *text, size_t length) {
    payload_put_u32(payload, (uint32_t)length);
    payload_put(payload, text, length);
}

static bool append_payload(uint8_t type, Payload *payload) {
    bool written = !payload->failed && append(type, 0, payload->data, payload->size);
    payload_free(payload);
    return written;
}

static void note(const char *name, const char *text) {
    Payload payload;
    payload_init(&payload);
    payload_put_u32(&payload, 1);
    put_text(&payload, name, strlen(name));
    put_text(&payload, text, strlen(text));
    append_payload(RECORD_PROCESS, &payload);
}

static void note_number(const char *name, uint64_t number) {
    char text[24];
    snprintf(text, sizeof text, "%llu", (unsigned long long)number);
    note(name, text);
}

/* By content: the address of a name can be used again once its module is unloaded. */
static uint64_t name_key(const char *name) {
    size_t length = name ? strnlen(name, LONGEST_NAME) : 0;
    uint64_t key = 14695981039346656037ULL;
    for (size_t i = 0; i < length; i++) key = (key ^ (uint8_t)name[i]) * 1099511628211ULL;
    if (length && written_names[key % NAME_SLOTS] != key) {
        Payload payload;
        payload_init(&payload);
        payload_put_u64(&payload, key);
        put_text(&payload, name, length);
        if (append_payload(RECORD_GPU_NAME, &payload)) written_names[key % NAME_SLOTS] = key;
    }
    return key;
}

/* False, and counted, for a record with no times, or with times on a clock that another client has set. */
static bool convert_times(uint64_t start, uint64_t end, uint64_t *times_ns) {
    times_ns[0] = start - shared.offset_ns, times_ns[1] = end - shared.offset_ns;
    if (!start || end < start) return shared.unfinished++, false;
    bool is_plausible = (int64_t)(times_ns[0] - shared.opened_ns) > -(int64_t)CLOCK_SLACK_NS &&
                        (int64_t)times_ns[0] > 0 && times_ns[1] < now_ns() + CLOCK_SLACK_NS;
    shared.dropped += !is_plausible;
    return is_plausible;
}

/* The bodies of the spool's records; docs/formats.md describes them. */
typedef struct {
    uint64_t times_ns[2], graph_node;
    GpuPlace place;
    uint32_t correlation, graph, reserved;
} Work;

#define WORK_OF(from) \
    {.graph_node = (from)->graph_node, \
     .place = (from)->place, \
     .correlation = (from)->correlation, \
     .graph = (from)->graph}

static void save_kernel(const KernelActivity *from) {
    struct {
        Work work;
        uint64_t name;
        uint32_t registers, shared_bytes, grid[3], block[3];
    } body = {WORK_OF(from), name_key(from->name), from->registers, from->static_shared + from->dynamic_shared};
    memcpy(body.grid, from->grid, sizeof body.grid);
    memcpy(body.block, from->block, sizeof body.block);
    if (convert_times(from->start, from->end, body.work.times_ns)) append(RECORD_GPU_KERNEL, 0, &body, sizeof body);
}

typedef struct {
    Work work;
    uint64_t bytes;
    uint16_t kind, direction, from_memory, to_memory;
    uint32_t from_device, from_context, to_device, to_context;
} Transfer;

static void save_transfer(Transfer body, uint64_t start, uint64_t end) {
    if (convert_times(start, end, body.work.times_ns)) append(RECORD_GPU_TRANSFER, 0, &body, sizeof body);
}

/* Queries that frameworks make several times for each launch; and those that we make ourselves. */
static bool is_noise(const char *name) {
    static const char *const starts[] = {
        "cudaGetDevice_",      "cudaSetDevice_",   "cudaGetLastError",
        "cudaPeekAtLastError", "cuCtxGetCurrent",  "cuCtxGetDevice",
        "cuDeviceGet",         "cuDeviceTotalMem", "cuDevicePrimaryCtxGetState",
        "cuDriverGetVersion",  "cuGetProcAddress", "cuKernelGetAttribute",
    };
    for (size_t i = 0; name && i < Py_ARRAY_LENGTH(starts); i++) {
        if (strncmp(name, starts[i], strlen(starts[i])) == 0) return true;
    }
    return false;
}

static void save_call(const CallActivity *from, const char *name) {
    if (from->thread == shared.prober && from->callback_id == DRIVER_GET_DEVICE_COUNT) shared.saw_probe = true;
    /* A call that is still under way has no end, and its thread's samples show it. */
    if (from->thread == shared.prober || !from->end || is_noise(name)) return;
    struct {
        uint64_t times_ns[2], name;
        uint32_t correlation;
        uint16_t callback_id, kind;
    } body = {{0}, name_key(name), from->correlation, (uint16_t)from->callback_id, (uint16_t)from->kind};
    if (convert_times(from->start, from->end, body.times_ns)) append(RECORD_GPU_CALL, from->thread, &body, sizeof body);
}

static void save(const void *record) {
    uint32_t kind = *(const uint32_t *)record;
    if (kind == KIND_KERNEL) {
        LOCKED(save_kernel(record));
    } else if (kind == KIND_DRIVER || kind == KIND_RUNTIME) {
        const CallActivity *from = record;
        const char *name = NULL;
        if (cupti.GetCallbackName(kind == KIND_DRIVER ? DOMAIN_DRIVER : DOMAIN_RUNTIME, from->callback_id, &name))
            name = NULL;
        LOCKED(save_call(from, name));
    } else if (kind == KIND_COPY) {
        const CopyActivity *from = record;
        Transfer body = {WORK_OF(from), from->bytes, KIND_COPY, from->direction, from->from_memory, from->to_memory};
        LOCKED(save_transfer(body, from->start, from->end));
    } else if (kind == KIND_PEER_COPY) {
        const PeerCopyActivity *from = record;
        Transfer body = {WORK_OF(from),   from->bytes,       KIND_PEER_COPY,     from->direction, from->from_memory,
                         from->to_memory, from->from_device, from->from_context, from->to_device, from->to_context};
        LOCKED(save_transfer(body, from->start, from->end));
    } else if (kind == KIND_SET) {
        const SetActivity *from = record;
        LOCKED(save_transfer((Transfer){WORK_OF(from), from->bytes, KIND_SET, .to_memory = from->memory}, from->start,
                             from->end));
    }
}

/* Even outside a capture: a refusal can crash CUPTI before 12.9. */
void buffers_request(uint8_t **buffer, size_t *size, size_t *most_records) {
    Loan *loan = malloc(sizeof *loan);
    *buffer = loan ? malloc(GPU_BUFFER_SIZE) : NULL;
    *size = *buffer ? GPU_BUFFER_SIZE : 0;
    *most_records = 0;
    if (!*buffer) return free(loan);
    pthread_mutex_lock(&lock);
    *loan = (Loan){*buffer, shared.loans};
    shared.loans = loan;
    ADD(shared.callbacks, 1);
    /* So the spool of a worker that is killed says whether anything was lost. */
    if (ADD(shared.lent, 1) == 1) note("gpu.unsaved", "1");
    pthread_mutex_unlock(&lock);
}

static Loan *take_loan(const uint8_t *buffer) {
    Loan **link = &shared.loans;
    while (*link && (*link)->buffer != buffer) link = &(*link)->next;
    Loan *loan = *link;
    if (loan) *link = loan->next;
    return loan;
}

static void note_losses(uint64_t dropped_before, uint64_t unfinished_before) {
    if (shared.dropped != dropped_before) note_number("gpu.dropped", shared.dropped);
    if (shared.unfinished != unfinished_before) note_number("gpu.unfinished", shared.unfinished);
}

/* One that we did not lend is an earlier client's, which CUPTI went on filling for us, or our parent's. The first
 * is read and the second is not, since a poisoned child has no writer. Neither is ours to free. */
void buffers_return(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used) {
    Loan *loan;
    struct Shared before;
    LOCKED(ADD(shared.callbacks, 1), loan = take_loan(buffer), align_clocks(), before = shared);
    int result = used ? RESULT_OK : RESULT_END_OF_BUFFER; /* OK, afterwards, means that some of it is unread */
    for (void *record = NULL; before.writer && used && !LOAD(cupti.is_off_limits);) {
        if ((result = cupti.ActivityGetNextRecord(buffer, used, &record))) break;
        save(record);
    }
    pthread_mutex_lock(&lock);
    shared.unfinished += result != RESULT_OK && result != RESULT_END_OF_BUFFER; /* it hides the rest of the buffer */
    note_losses(before.dropped, before.unfinished);
    if (loan && shared.lent && ADD(shared.lent, -1) == 0 && result != RESULT_OK) note("gpu.unsaved", "");
    pthread_mutex_unlock(&lock);
    if (loan) free(buffer);
    free(loan);
}

/* Buffers that never came back went to another client. Their addresses may be anyone's by now. */
void buffers_open(SegmentWriter *writer) {
    pthread_mutex_lock(&lock);
    while (shared.loans) free(take_loan(shared.loans->buffer));
    shared = (struct Shared){.writer = writer, .opened_ns = now_ns()};
    memset(written_names, 0, sizeof written_names);
    pthread_mutex_unlock(&lock);
}

void buffers_close(void) {
    pthread_mutex_lock(&lock);
    if (shared.writer) writer_close(shared.writer);
    shared.writer = NULL;
    pthread_mutex_unlock(&lock);
}

void buffers_reset_in_child(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    shared = (struct Shared){0};
}

void buffers_note(const char *name, const char *text) { LOCKED(note(name, text)); }
void buffers_note_number(const char *name, uint64_t number) { LOCKED(note_number(name, number)); }
void buffers_count_dropped(uint64_t count) { LOCKED(note_number("gpu.dropped", shared.dropped += count)); }
void buffers_expect_probes(void) { LOCKED(shared.prober = thread_id()); }
uint32_t buffers_callbacks(void) { return LOAD(shared.callbacks); }
uint32_t buffers_lent(void) { return LOAD(shared.lent); }

bool buffers_saw_probe(void) {
    bool saw;
    LOCKED(saw = shared.saw_probe);
    return saw;
}
