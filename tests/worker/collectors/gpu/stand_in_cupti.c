/* A stand-in libcupti that aborts when a documented rule is broken. Walking a buffer, and naming calls and errors,
 * are left to the real library, REAL_CUPTI.
 *
 * STAND_IN_FAIL names a function that fails, after STAND_IN_FAIL_AFTER calls. STAND_IN_DROP drops every so
 * many kernels. STAND_IN_CUPTI_VERSION is what it claims to be. */
#include "stand_in.h"

#include <errno.h>
#include <signal.h>

typedef struct Buffer {
    uint8_t *data;
    size_t size, used, count;
    struct {
        size_t offset; /* of its start and end */
        uint64_t end_ns;
    } *records;
    uint64_t last_end_ns;
    struct Buffer *next;
} Buffer;

/* Held over callbacks. */
static pthread_mutex_t lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
static Buffer *buffers, *current;
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static CUpti_TimestampCallbackFunc timestamp;
static CUpti_ActivityThreadIdType thread_ids;
static bool enabled[CUPTI_ACTIVITY_KIND_COUNT], has_subscriber, is_started, is_after_main, has_failed;
static size_t dropped, kernels;
static __thread bool is_initialising_driver;

static void check(const char *function) {
    int (*python_is_alive)(void) = dlsym(RTLD_DEFAULT, "Py_IsInitialized");
    forbid(stand_in_initialiser && stand_in_initialiser != getpid(), function, "in a poisoned child");
    forbid(is_after_main || (python_is_alive && !python_is_alive()), function, "after main");
    forbid(is_initialising_driver, function, "from inside another call");
}

static bool is_finished(const Buffer *buffer) { return buffer->last_end_ns <= read_clock(CLOCK_MONOTONIC); }

static void deliver(bool partial, bool forced) {
    for (Buffer **link = &buffers, *buffer; (buffer = *link);) {
        if ((buffer == current && !partial) || (!forced && !is_finished(buffer))) {
            link = &buffer->next;
            continue;
        }
        *link = buffer->next;
        if (buffer == current) current = NULL;
        for (size_t i = 0; i < buffer->count; i++) {
            if (buffer->records[i].end_ns > read_clock(CLOCK_MONOTONIC))
                memset(buffer->data + buffer->records[i].offset, 0, 16);
        }
        complete(NULL, 0, buffer->data, buffer->size, buffer->used);
        free(buffer->records);
        free(buffer);
    }
}

static void *work(void *unused) {
    for (;; usleep(5000)) {
        pthread_mutex_lock(&lock);
        deliver(false, false);
        pthread_mutex_unlock(&lock);
    }
}

static void after_main(void) {
    is_after_main = true;
    if (stand_in_initialiser != getpid()) return;
    pthread_mutex_lock(&lock);
    deliver(true, true);
    pthread_mutex_unlock(&lock);
}

static void add_buffer(void) {
    Buffer **link = &buffers;
    while (*link) link = &(*link)->next;
    current = *link = calloc(1, sizeof *current);
    size_t most_records;
    request(&current->data, &current->size, &most_records);
    forbid(!current->data || (uintptr_t)current->data % 8, "the buffer request", "and gave no aligned buffer");
    current->records = malloc(current->size / sizeof(CUpti_ActivityAPI) * sizeof *current->records);
}

static uint64_t clock_offset(void) {
    uint64_t narrowest = -1, offset = 0;
    for (int i = 0; i < 20; i++) {
        uint64_t before = read_clock(CLOCK_MONOTONIC), theirs = timestamp ? timestamp() : read_clock(CLOCK_REALTIME);
        uint64_t width = read_clock(CLOCK_MONOTONIC) - before;
        if (width < narrowest) narrowest = width, offset = theirs - before - width / 2;
    }
    return offset;
}
static uint64_t offset;

static void observe(void *record, size_t size, size_t start_offset) {
    CUpti_ActivityKind kind = ((CUpti_Activity *)record)->kind;
    forbid(pthread_mutex_lock(&lock) == EDEADLK, "CUDA", "from a buffer callback");
    long drop = kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL ? setting("STAND_IN_DROP", 0) : 0;
    if (enabled[kind] && drop && ++kernels % drop == 0) {
        dropped++;
    } else if (enabled[kind] && request) {
        if (!current || current->used + size > current->size) add_buffer();
        uint8_t *copy = memcpy(current->data + current->used, record, size);
        if (kind == CUPTI_ACTIVITY_KIND_DRIVER || kind == CUPTI_ACTIVITY_KIND_RUNTIME)
            ((CUpti_ActivityAPI *)copy)->threadId = thread_ids ? syscall(SYS_gettid) : pthread_self();
        uint64_t *times = (uint64_t *)(copy + start_offset);
        current->records[current->count].offset = current->used + start_offset;
        current->records[current->count++].end_ns = times[1];
        if (times[1] > current->last_end_ns) current->last_end_ns = times[1];
        times[0] += offset, times[1] += offset;
        current->used += size;
    }
    pthread_mutex_unlock(&lock);
}

/* Any of these calls initialises the driver, and so poisons later children. */
static bool enter(const char *function, long argument) {
    static long calls;
    check(function);
    log_call(function, argument);
    forbid(has_failed && strcmp(function, "cuptiActivityDisable"), function, "after a failure");
    if (getenv("STAND_IN_FAIL") && !strcmp(getenv("STAND_IN_FAIL"), function) &&
        calls++ >= setting("STAND_IN_FAIL_AFTER", 0))
        return !(has_failed = true);
    is_initialising_driver = true;
    if (!stand_in_initialiser) cuInit(0);
    is_initialising_driver = false;
    forbid(pthread_mutex_lock(&lock) == EDEADLK, function, "from a buffer callback");
    if (!is_started) {
        is_started = true;
        offset = clock_offset();
        __atomic_store_n(&stand_in_observer, observe, __ATOMIC_SEQ_CST);
        atexit(after_main);
        pthread_t thread;
        pthread_create(&thread, NULL, work, NULL);
    }
    return true;
}

static CUptiResult leave(CUptiResult result) { return pthread_mutex_unlock(&lock), result; }

#define LOCKED(argument, ...) return enter(__func__, argument) ? leave((__VA_ARGS__)) : CUPTI_ERROR_UNKNOWN
#define REAL(function, ...) \
    static __typeof__(function) *real; \
    check(__func__); \
    if (!real) real = dlsym(dlopen(REAL_CUPTI, RTLD_LAZY), #function); \
    return real(__VA_ARGS__)

CUptiResult cuptiGetResultString(CUptiResult result, const char **text) { REAL(cuptiGetResultString, result, text); }
CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char **name) {
    REAL(cuptiGetCallbackName, domain, id, name);
}
CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t used, CUpti_Activity **record) {
    REAL(cuptiActivityGetNextRecord, buffer, used, record);
}

CUptiResult cuptiGetVersion(uint32_t *version) {
    check(__func__), log_call(__func__, 0);
    return *version = setting("STAND_IN_CUPTI_VERSION", CUPTI_API_VERSION), CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *own) {
    LOCKED(0, has_subscriber ? CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED : (has_subscriber = true, CUPTI_SUCCESS));
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) { LOCKED(0, has_subscriber = false, CUPTI_SUCCESS); }
CUptiResult cuptiGetThreadIdType(CUpti_ActivityThreadIdType *type) { LOCKED(0, *type = thread_ids, CUPTI_SUCCESS); }
CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) { LOCKED(type, thread_ids = type, CUPTI_SUCCESS); }
CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
    LOCKED(0, timestamp = clock, offset = clock_offset(), CUPTI_SUCCESS);
}
CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) { LOCKED(kind, enabled[kind] = true, CUPTI_SUCCESS); }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { LOCKED(kind, enabled[kind] = false, CUPTI_SUCCESS); }
CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count) {
    LOCKED(0, *count = dropped, dropped = 0, CUPTI_SUCCESS);
}
CUptiResult cuptiActivityFlushAll(uint32_t flag) {
    LOCKED(flag, deliver(true, flag), complete ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_OPERATION);
}

/* The latest caller gets every buffer, whoever lent it. */
CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc on_request,
                                           CUpti_BuffersCallbackCompleteFunc on_complete) {
    LOCKED(0, request = on_request, complete = on_complete, CUPTI_SUCCESS);
}

CUptiResult cuptiFinalize(void) { return forbid(true, __func__, "at all"), CUPTI_SUCCESS; }

/* For tests. */

int standInEnabledKinds(void) {
    int count = 0;
    for (size_t kind = 0; kind < sizeof enabled; kind++) count += enabled[kind];
    return count;
}

/* Another client, which behaves as Kineto does: it does not subscribe, and it sets a clock of ticks. */
static int other_kernels;
static uint64_t other_clock(void) { return read_clock(CLOCK_MONOTONIC) / 3; }
static void other_request(uint8_t **buffer, size_t *size, size_t *most) {
    *buffer = malloc(*size = 1 << 20), *most = 0;
}

static void other_complete(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size, size_t used) {
    for (CUpti_Activity *record = NULL; !is_after_main && !cuptiActivityGetNextRecord(buffer, used, &record);)
        other_kernels +=
            record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL && !strcmp(((Kernel *)record)->name, "theirs");
    free(buffer);
}

void standInOtherClientStart(void) {
    cuptiActivityRegisterTimestampCallback(other_clock);
    cuptiActivityRegisterCallbacks(other_request, other_complete);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
}

/* How many kernels named "theirs" it got. */
int standInOtherClientStop(void) {
    cuptiActivityDisable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    return other_kernels;
}
