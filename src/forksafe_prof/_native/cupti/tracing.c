/* Turns CUPTI's activity tracing on and off. It stops at the first failed call, because some releases crash in the
 * next. cuptiFinalize is never called: it is process-wide, and has crashed beside CUDA graphs. */
#include "cupti/cupti.h"

#define DRAIN_PERIOD_NS (5 * MS_NS)

static const int KINDS[] = {KIND_KERNEL, KIND_COPY, KIND_PEER_COPY, KIND_SET, KIND_RUNTIME, KIND_DRIVER};
static size_t kinds_enabled;
static int earlier_thread_ids;

static bool succeeded(int result, const char *function, char *reason) {
    if (result == RESULT_OK) return true;
    const char *name = NULL;
    if (cupti.GetResultString(result, &name) || !name) name = "an unknown error";
    snprintf(reason, REASON_SIZE, "cupti%s failed with %.100s (%d)", function, name, result);
    return false;
}

#define CALL(function, ...) (!LOAD(cupti.is_off_limits) && succeeded(cupti.function(__VA_ARGS__), #function, reason))

static void ignore_callback(void *own, int domain, uint32_t id, const void *data) {}

/* Many releases of Kineto subscribe at their first use and never leave, though they trace only when asked. */
static bool kineto_may_be_subscribed;

void tracing_expect_idle_kineto(void) { STORE(kineto_may_be_subscribed, true); }

/* The one subscription is only a way to ask. To keep it would make another profiler fail to start. */
static int ask_if_free(void) {
    void *subscriber;
    int result = cupti.Subscribe(&subscriber, ignore_callback, NULL);
    if (result == RESULT_OK) {
        cupti.Unsubscribe(subscriber);
        STORE(kineto_may_be_subscribed, false);
    }
    return result == RESULT_OTHER_SUBSCRIBER && LOAD(kineto_may_be_subscribed) ? RESULT_OK : result;
}

static void disable_kinds(void) {
    while (kinds_enabled && !LOAD(cupti.is_off_limits)) cupti.ActivityDisable(KINDS[--kinds_enabled]);
}

/* Only to save time: whatever these leave on is left out of the spool. */
static void mute_frequent_queries(void) {
    if (!cupti.ActivityEnableRuntimeApi || !cupti.ActivityEnableDriverApi) return;
    cupti.ActivityEnableRuntimeApi(RUNTIME_GET_DEVICE, false);
    cupti.ActivityEnableRuntimeApi(RUNTIME_GET_LAST_ERROR, false);
    cupti.ActivityEnableDriverApi(DRIVER_GET_CONTEXT, false);
    cupti.ActivityEnableDriverApi(DRIVER_GET_CONTEXT_STATE, false);
    cupti.ActivityEnableDriverApi(DRIVER_GET_KERNEL_ATTRIBUTE, false);
}

TracingOutcome tracing_start(char *reason) {
    if (LOAD(cupti.is_off_limits)) return TRACING_FAILED;
    int result = ask_if_free();
    if (result == RESULT_OTHER_SUBSCRIBER) return TRACING_TAKEN;
    bool is_on = succeeded(result, "Subscribe", reason) && CALL(GetThreadIdType, &earlier_thread_ids) &&
                 CALL(SetThreadIdType, THREAD_IDS_OF_SYSTEM) &&
                 CALL(ActivityRegisterTimestampCallback, buffers_clock) &&
                 CALL(ActivityRegisterCallbacks, buffers_request, buffers_return);
    for (kinds_enabled = 0; is_on && kinds_enabled < Py_ARRAY_LENGTH(KINDS); kinds_enabled += is_on)
        is_on = CALL(ActivityEnable, KINDS[kinds_enabled]);
    if (is_on) mute_frequent_queries();
    else disable_kinds();
    return is_on ? TRACING_ON : TRACING_FAILED;
}

static bool flush(uint32_t how, char *reason) {
    size_t dropped = 0;
    if (!CALL(ActivityFlushAll, how) || !CALL(ActivityGetNumDroppedRecords, NULL, 0, &dropped)) return false;
    if (dropped) buffers_count_dropped(dropped);
    return true;
}

/* A driver call that changes nothing and leaves a record. */
static void probe(void) {
    if (!LOAD(cupti.is_off_limits)) driver_is_initialised();
}

bool tracing_flush(char *reason) {
    if (!buffers_saw_probe()) probe();
    if (flush(FLUSH_FINISHED, reason)) return true;
    disable_kinds();
    return false;
}

/* A client can take the buffer callbacks with no error to either of us. Once probes have filled a buffer and been
 * flushed, CUPTI must have called someone. That counts only if probes are known to leave records. */
static bool has_been_taken(void) {
    if (!buffers_saw_probe()) return !LOAD(cupti.is_off_limits) && ask_if_free() == RESULT_OTHER_SUBSCRIBER;
    uint32_t callbacks = buffers_callbacks();
    for (size_t left = 2 * GPU_BUFFER_SIZE / sizeof(CallActivity); left && buffers_callbacks() == callbacks; left--)
        probe();
    if (buffers_callbacks() == callbacks && !LOAD(cupti.is_off_limits)) cupti.ActivityFlushAll(FLUSH_FINISHED);
    return buffers_callbacks() == callbacks && !LOAD(cupti.is_off_limits);
}

/* The GPU is never synchronised, which could hang or break a graph capture. Work under way gets `grace_ns`. */
bool tracing_stop(uint64_t grace_ns, char *reason) {
    if (has_been_taken()) { /* what is enabled is the other client's now */
        snprintf(reason, REASON_SIZE, "it gave way to another profiler, which took CUPTI during the window");
        return true;
    }
    disable_kinds();
    uint64_t deadline_ns = now_ns() + grace_ns;
    bool is_well = flush(FLUSH_FINISHED, reason);
    while (is_well && buffers_lent() && now_ns() < deadline_ns) {
        struct timespec pause = to_timespec(DRAIN_PERIOD_NS);
        nanosleep(&pause, NULL);
        is_well = flush(FLUSH_FINISHED, reason);
    }
    if (!is_well || !flush(FLUSH_FORCED, reason)) return false;
    buffers_note("gpu.unsaved", ""); /* any buffer that it keeps now is empty */
    return CALL(SetThreadIdType, earlier_thread_ids);
}
