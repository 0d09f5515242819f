/* The call tracer's parts. Nothing that changes a lane runs Python or lets go of the GIL meanwhile. So whoever
 * holds the GIL, or has stopped the world, finds every lane at rest. */
#ifndef FSPROF_CALLS_H
#define FSPROF_CALLS_H

#include "record/record.h"

#include "calls/clock.h"

#define FIRST_CALL_WRITER 16
#define HIDDEN 0 /* the id of our own functions, and of any whose name could not be written */
#define LIKELY(condition) __builtin_expect(!!(condition), 1)

/* names.c. A Python function is known by its name, file and line. Holding its code would delay the program's weak
 * references. */
typedef struct {
    const void *name, *file; /* strings that are held; or, with no line, a C function's definition and name */
    int line;
    uint32_t id;
} Name;
#define NO_LINE (-1)

typedef struct {
    Name *slots;
    uint32_t mask, count, last_id;
    SegmentWriter *writer;
    RecordHeader **batch; /* the lane's, which any other record ends */
    PyObject *own_folder;
} Names;

uint32_t names_define_code(Names *names, PyCodeObject *code);
uint32_t names_define_builtin(Names *names, PyMethodDef *definition, PyObject *callable);
bool names_init(Names *names, SegmentWriter *writer, RecordHeader **batch, PyObject *own_folder);
void names_free(Names *names);

static inline Name *names_slot(const Names *names, const void *name, const void *file, int line) {
    uint64_t hash = ((uintptr_t)name + (uintptr_t)file + (uint64_t)line) * 0x9E3779B97F4A7C15ULL >> 32;
    for (;; hash++) {
        Name *slot = &names->slots[hash & names->mask];
        if (LIKELY(slot->name == name && slot->file == file && slot->line == line) || !slot->name) return slot;
    }
}

static inline uint32_t names_of_code(Names *names, PyCodeObject *code) {
    Name *slot = names_slot(names, code->co_qualname, code->co_filename, code->co_firstlineno & INT_MAX);
    return LIKELY(slot->name) ? slot->id : names_define_code(names, code);
}

static inline uint32_t names_of_builtin(Names *names, PyMethodDef *definition, PyObject *callable) {
    Name *slot = names_slot(names, definition, definition->ml_name, NO_LINE);
    return LIKELY(slot->name) ? slot->id : names_define_builtin(names, definition, callable);
}

/* lane.c */
typedef struct {
    void *frame; /* its own; for a C call, its caller's. Both pointers are only compared. */
    const void *what; /* the code, or the C function's definition */
    OpenCall stored;
    bool is_builtin, is_generator;
} StackEntry;

/* What one thread needs. It is handed on when its stack empties, so short threads do not use up files. */
typedef struct CallLane {
    StackEntry *entries; /* entry 0 lies below every call, and has no frame */
    uint32_t depth, capacity;
    OpenCalls *table; /* the mapped copy, which outlives the process */
    uint32_t table_capacity;
    uint32_t thread; /* 0 while it is free */
    uint64_t min_call_ns;
    RecordHeader *batch; /* the record that takes the next row, if it is still the writer's last */
    uint32_t batch_size, batch_thread;
    uint8_t naming_tries;
    bool is_hooked;
    CallClock clock;
    Names names;
    SegmentWriter writer, table_writer;
    struct CallLane *next;
} CallLane;

CallLane *lane_new(const SegmentWriter *model, uint32_t number, PyObject *own_folder);
void lane_free(CallLane *lane);
void lane_give(CallLane *lane, uint32_t thread);
bool lane_grow(CallLane *lane);
void lane_start_batch(CallLane *lane, const CallRow *row);
void lane_follow(CallLane *lane, void *frame, bool may_be_in_c);
void lane_cut_off(CallLane *lane);

#define MAX_BATCH_SIZE (sizeof(RecordHeader) + 1024 * sizeof(CallRow))

static inline StackEntry *lane_top(CallLane *lane) { return &lane->entries[lane->depth]; }

static inline void lane_push(CallLane *lane, StackEntry entry) {
    if (!LIKELY(lane->depth < lane->capacity) && !lane_grow(lane)) return;
    uint32_t index = lane->depth++;
    lane->entries[index + 1] = entry;
    if (LIKELY(index < lane->table_capacity)) {
        lane->table->calls[index] = entry.stored;
        __atomic_store_n(&lane->table->depth, index + 1, __ATOMIC_RELEASE);
    }
}

/* The row first: a process that is killed in between has the call twice, which a reader can see. */
static inline void lane_pop(CallLane *lane, uint64_t end_ns, uint32_t flags) {
    const OpenCall *call = &lane->entries[lane->depth--].stored;
    if (end_ns - call->start_ns >= lane->min_call_ns && call->function != HIDDEN) {
        CallRow row = {call->start_ns, end_ns, call->function, call->flags | flags};
        SegmentWriter *writer = &lane->writer;
        if (LIKELY(lane->batch_size < MAX_BATCH_SIZE &&
                   (uintptr_t)lane->batch + lane->batch_size == (uintptr_t)writer->cursor &&
                   (size_t)(writer->limit - writer->cursor) >= sizeof row)) {
            *(CallRow *)writer->cursor = row;
            writer->cursor += sizeof row;
            lane->batch_size += sizeof row;
            __atomic_store_n(&lane->batch->size_and_type, lane->batch_size << 8 | RECORD_CALLS, __ATOMIC_RELEASE);
        } else {
            lane_start_batch(lane, &row);
        }
    }
    if (LIKELY(lane->depth < lane->table_capacity))
        __atomic_store_n(&lane->table->depth, lane->depth, __ATOMIC_RELEASE);
}

/* events.c. Changed only under LOCK_STATE; `recorder` and `epoch`, only with every other thread at rest too. */
typedef struct {
    Recorder *recorder; /* NULL while off */
    uint64_t epoch; /* each thread looks its lane up again when this changes */
    uint64_t *end_ns, min_call_ns;
    CallLane *lanes;
    uint32_t lane_count;
    bool uses_counter;
    PyObject *own_folder, *on_displaced;
} Tracing;
extern Tracing tracing;

/* False in a child too, since every kind of fork wipes the active recorder. */
static inline bool tracing_is_on(void) {
    return tracing.recorder && tracing.recorder == __atomic_load_n(active_recorder, __ATOMIC_RELAXED);
}

CallLane *tracing_lane_for(uint32_t thread);
void on_function_entry(const void *subject); /* as for frame_running */
void on_function_exit(const void *subject);
void on_builtin_entry(PyMethodDef *definition, PyObject *callable);
void on_builtin_exit(PyMethodDef *definition, PyObject *callable);

/* NULL unless it is a function or method written in C. */
static inline PyMethodDef *definition_of(PyObject *callable) {
    if (PyCFunction_CheckExact(callable) || PyCMethod_CheckExact(callable))
        return ((PyCFunctionObject *)callable)->m_ml;
    return Py_IS_TYPE(callable, &PyMethodDescr_Type) ? ((PyMethodDescrObject *)callable)->d_method : NULL;
}

/* monitoring.c or profile_hook.c */
#define HOOKS_ARE_PER_THREAD (PY_VERSION_HEX < 0x030C0000)
typedef enum { NEWLY_OURS, ALREADY_OURS, TAKEN } Hooking;
typedef struct {
    void (*on_claim)(void); /* from 3.12: the program is about to take our place in sys.monitoring */
    void (*on_new_thread)(void); /* on 3.11: the program has started a thread, which has no hook yet */
} HookCallbacks;
int hook_interpreter(const HookCallbacks *callbacks); /* 1; 0 if other tools have every place; -1 with an error */
Hooking hook_thread(PyThreadState *thread);
bool hook_is_lost(void); /* the program has taken or removed one, unseen */
void unhook_all(void);
void hook_forget_interpreter(void);

/* setprofile.c */
extern PyObject *setprofile;
bool setprofile_find(void);
void setprofile_begin_detour(void);
void setprofile_end_detour(void);

/* tracer.c */
void call_tracer_forget_interpreter(void);
int call_tracer_setup(PyObject *module);

#endif
