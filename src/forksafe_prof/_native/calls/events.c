/* What happens at each call and return, whichever hook reports it. */
#include "calls/calls.h"

#include <pthread.h>

#define NAMING_TRIES 16
#define DEPTH_OF_RUN (PY_VERSION_HEX < 0x030E0000 ? 3 : 4) /* from 3.14, Context.run calls it */

Tracing tracing;

/* The running thread's lane. With a GIL one copy serves all, which is quicker to reach than a thread's own. */
#ifdef Py_GIL_DISABLED
static __thread
#else
static
#endif
    struct {
    uint64_t epoch, state_id;
    CallLane *lane;
} own;

/* Under LOCK_STATE. */
CallLane *tracing_lane_for(uint32_t thread) {
    CallLane *spare = NULL;
    for (CallLane *lane = tracing.lanes; lane; lane = lane->next) {
        uint32_t holder = LOAD(lane->thread);
        if (holder == thread) return lane;
        if (!holder) spare = lane;
    }
    if (!spare && (spare = lane_new(&tracing.recorder->writer, tracing.lane_count, tracing.own_folder))) {
        spare->min_call_ns = tracing.min_call_ns;
        spare->clock.uses_counter = tracing.uses_counter;
        spare->next = tracing.lanes;
        tracing.lanes = spare;
        tracing.lane_count++;
    }
    if (spare) {
        lane_give(spare, thread);
        spare->naming_tries = NAMING_TRIES;
    }
    return spare;
}

static __attribute__((noinline)) CallLane *find_own_lane(uint64_t state_id) {
    LOCK_STATE();
    own.state_id = state_id;
    own.epoch = tracing.epoch;
    own.lane = tracing_is_on() ? tracing_lane_for(thread_id()) : NULL;
    UNLOCK_STATE();
    return own.lane;
}

static inline CallLane *begin_event(const PyThreadState *state, uint64_t *now) {
    if (!LIKELY(tracing_is_on())) return NULL;
    CallLane *lane = own.epoch == tracing.epoch && own.state_id == state->id ? own.lane : NULL;
    if (!LIKELY(lane) && !(lane = find_own_lane(state->id))) return NULL;
    *now = clock_read(&lane->clock);
    return LIKELY(*now < __atomic_load_n(tracing.end_ns, __ATOMIC_RELAXED)) ? lane : NULL;
}

static uint64_t catch_up(CallLane *lane, void *frame, bool may_be_in_c) {
    lane_follow(lane, frame, may_be_in_c);
    return clock_read(&lane->clock);
}

static inline bool is_innermost(CallLane *lane, void *frame) {
    return lane_top(lane)->frame == frame && !lane_top(lane)->is_builtin;
}

void on_function_entry(const void *subject) {
    uint64_t now;
    PyThreadState *state = PyThreadState_Get();
    Running running = frame_running(state, subject);
    CallLane *lane = LIKELY(running.frame) ? begin_event(state, &now) : NULL;
    if (!lane) return;
    void *caller = frame_caller(running.frame);
    if (!LIKELY(lane_top(lane)->frame == caller)) now = catch_up(lane, caller, true);
    lane_push(lane, (StackEntry){running.frame, running.code, {now, names_of_code(&lane->names, running.code)}});
    /* `threading` knows a new thread by the time that it calls run(). Last, since looking may let go of the GIL. */
    if (!LIKELY(lane->depth != DEPTH_OF_RUN) && lane->naming_tries) {
        lane->naming_tries--;
        recorder_name_thread(NULL, (unsigned long)pthread_self(), thread_id());
    }
}

void on_function_exit(const void *subject) {
    uint64_t now;
    PyThreadState *state = PyThreadState_Get();
    void *frame = frame_running(state, subject).frame;
    CallLane *lane = LIKELY(frame) ? begin_event(state, &now) : NULL;
    if (!lane) return;
    if (!LIKELY(is_innermost(lane, frame))) now = catch_up(lane, frame_first_complete(frame), false);
    if (LIKELY(lane_top(lane)->frame == frame)) lane_pop(lane, now, 0);
    if (!LIKELY(lane->depth)) {
        own.lane = NULL;
        STORE(lane->thread, 0);
    }
}

void on_builtin_entry(PyMethodDef *definition, PyObject *callable) {
    if (!LIKELY(callable != setprofile)) setprofile_begin_detour();
    uint64_t now;
    CallLane *lane = begin_event(PyThreadState_Get(), &now);
    if (!lane) return;
    void *frame = frame_own();
    if (!LIKELY(is_innermost(lane, frame))) now = catch_up(lane, frame, false);
    uint32_t function =
        lane_top(lane)->stored.function == HIDDEN ? HIDDEN : names_of_builtin(&lane->names, definition, callable);
    lane_push(lane, (StackEntry){frame, definition, {now, function}, true});
}

void on_builtin_exit(PyMethodDef *definition, PyObject *callable) {
    if (!LIKELY(callable != setprofile)) setprofile_end_detour(); /* its arguments may have been wrong */
    uint64_t now;
    CallLane *lane = begin_event(PyThreadState_Get(), &now);
    if (!lane) return;
    void *frame = frame_own();
    if (!LIKELY(lane_top(lane)->frame == frame)) now = catch_up(lane, frame, true);
    if (LIKELY(lane_top(lane)->what == definition)) lane_pop(lane, now, 0);
}
