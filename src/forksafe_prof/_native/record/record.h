/* The recorder's parts: control file, segment writer, record payloads, and the sources of records. */
#ifndef FSPROF_RECORD_H
#define FSPROF_RECORD_H

#include "runtime/runtime.h"

#include "record/format.h"

/* disk.c; no GIL is needed. `held` is what the caller has on that disk already. */
typedef struct {
    uint64_t free_bytes, margin_bytes;
    bool has_inodes; /* more than their own margin */
} DiskSpace;
DiskSpace disk_space(const char *folder, uint64_t held_bytes, uint64_t held_files);
/* How many bytes the caller may take. Others are about to take `pending_bytes`. */
uint64_t disk_room(const char *folder, uint64_t held_bytes, uint64_t held_files, uint64_t pending_bytes);
int disk_setup(PyObject *module);

/* mapped_file.c; no GIL is needed. */
int mapped_file_open(const char *path, int flags); /* for reading and writing; returns a descriptor, or -1 */
int mapped_file_create(const char *path, int flags, size_t size, char **base); /* returns an errno value */
bool mapped_file_is_unused(int fd); /* whether its creator's lock has gone */
bool mapped_file_keeps_lock(int fd); /* whether that lock lasts as long as the creator's mapping */
int mapped_file_setup(PyObject *module);

/* control.c; only the last three functions need the GIL. */
typedef struct {
    dev_t device;
    ino_t inode;
} FileId;
typedef struct {
    ControlHeader *header;
    size_t size;
    uint32_t slot_count, references;
    FileId file, root; /* the control file, and this process's root folder when it opened that */
} Control;
int control_open(const char *path, Control **control); /* returns an errno value; EPROTO if it is not one of ours */
Control *control_keep(Control *control);
void control_release(Control *control);
const char *control_fields(const Control *control, size_t *size);
void control_stop(Control *control, uint32_t reason, uint64_t at_ns);
size_t control_reserve(Control *control, uint64_t limit, size_t least, size_t wanted);
uint32_t control_file_count(const Control *control);
void control_note_shortage(Control *control, uint16_t shortage);
uint64_t control_disk_room(const Control *control, const char *spool, uint64_t pending_bytes);
LossSlot *control_claim_slot(Control *control, uint32_t pid, uint32_t ppid, uint64_t birth_ns, int32_t cause);
PyObject *control_wrap(Control *control); /* takes over the reference */
int control_unwrap(PyObject *object, Control **control); /* for "O&"; the reference is borrowed */
int control_setup(PyObject *module);

/* spool_check.c. Returns the damage, and notes it in the control file. */
uint32_t spool_check(Control *control, const char *home, const char *id);

/* segment.c. A writer needs no GIL, but only one thread may use it at a time. */
typedef struct {
    char *base, *cursor, *limit; /* in a gap the limit is the cursor, so that every record takes the slow path */
    Control *control;
    const char *path_prefix;
    SegmentHeader next; /* its size is still the present segment's */
    LossSlot *loss;
    uint64_t retry_ns, opened_ns;
    uint64_t budget_bytes; /* as of its last look at the disk */
    int32_t gap_cause; /* not 0 in a *gap*, while its details are dropped for lack of room */
    uint64_t check_ns; /* when to look for room again */
    uint64_t landmarks_due_ns;
} SegmentWriter;
/* `owner` has the process's ids and the writer's number. The writer borrows the other two. */
void writer_init(SegmentWriter *writer, Control *control, const char *path_prefix, SegmentHeader owner);
/* Returns the stored body, or NULL. */
void *writer_append(SegmentWriter *writer, uint8_t type, uint32_t thread, uint64_t time_ns, const void *data,
                    size_t size);
void writer_count_drop(SegmentWriter *writer, int32_t cause);
bool writer_ends_gap(SegmentWriter *writer, uint64_t time_ns); /* in a gap: ends it if there is room again */
uint32_t writer_slowdown(SegmentWriter *writer, uint64_t time_ns); /* `budget_slowdown`, kept up to date */
void writer_close(SegmentWriter *writer);

/* budget.c */
#define LEAST_SEGMENT_BYTES 2048u
typedef enum {
    NEED_DETAIL,
    NEED_LANDMARK, /* steps, forks and names. They go on in a gap, at a bounded rate. */
    NEED_ESSENTIAL, /* samples, and what is known of a process */
    NEED_ENDING, /* without it, what has begun would seem to last for ever */
} Need;
Need budget_need(const SegmentWriter *writer, uint8_t type, const void *body);
uint64_t budget_limit(const SegmentWriter *writer, Need need, uint64_t time_ns); /* on the spool's bytes */
bool budget_has_room_for_details(const SegmentWriter *writer); /* enough to end a gap */
size_t budget_segment_bytes(const SegmentWriter *writer, uint64_t time_ns); /* for its next */
uint64_t budget_definition_bytes(const SegmentWriter *writer);
uint32_t budget_slowdown(const SegmentWriter *writer); /* by how many times to lengthen the sampler's period */

/* payload.c: builds a record's body. A failure sets `failed`, never a Python error. */
typedef struct {
    char *data;
    size_t size, capacity;
    bool failed;
    _Alignas(8) char small[256];
} Payload;
void payload_put_slowly(Payload *payload, const void *data, size_t size);
void payload_put_text(Payload *payload, PyObject *text);
void payload_set_interruption_finder(PyObject *finder);
int payload_discard_failure(void);
int payload_put_name(Payload *payload, PyObject *name, bool may_run_python);
int payload_put_value(Payload *payload, PyObject *value, bool may_run_python);

static inline void payload_init(Payload *payload) {
    payload->data = payload->small;
    payload->size = 0;
    payload->capacity = sizeof payload->small;
    payload->failed = false;
}

static inline void payload_free(Payload *payload) {
    if (payload->data != payload->small) free(payload->data);
}

static inline void payload_put(Payload *payload, const void *data, size_t size) {
    if (size > payload->capacity - payload->size) return payload_put_slowly(payload, data, size);
    memcpy(payload->data + payload->size, data, size);
    payload->size += size;
}

static inline void payload_put_u32(Payload *payload, uint32_t value) { payload_put(payload, &value, sizeof value); }
static inline void payload_put_u64(Payload *payload, uint64_t value) { payload_put(payload, &value, sizeof value); }

/* active.c */
typedef struct Recorder {
    PyObject_HEAD
    SegmentWriter writer;
    PyObject *path_prefix;
    uint64_t epoch; /* differs for every recorder of a process and its ancestors */
    uint64_t process; /* the key of the one that made it */
    uint64_t gc_began_ns;
    bool has_had_gap, is_dropping_steps;
} Recorder;

/* Points into a page that every kind of fork wipes, so a child is mute even if no handler ran. */
extern Recorder **active_recorder;
static inline bool is_recording(void) { return __atomic_load_n(active_recorder, __ATOMIC_RELAXED) != NULL; }

/* The flight recorder, in the same page. It is a Recorder to recorder_append, with no writer and epoch 0. */
#define active_ring (active_recorder + 1)
static inline bool has_ring(void) { return __atomic_load_n(active_ring, __ATOMIC_RELAXED) != NULL; }

extern uint64_t last_epoch; /* changed under LOCK_STATE */
bool recorder_is_inherited(const Recorder *recorder); /* it belongs to an ancestor, and its mappings are gone */
/* Set by any span or mark that finds no capture's recorder. The monitor clears it when it joins a capture, so that
 * Python, which follows a little later, can tell whether the process has been recorded whole since then. */
extern bool marks_were_missed;
static inline void note_missed_mark(void) {
    if (!__atomic_load_n(&marks_were_missed, __ATOMIC_RELAXED)) STORE(marks_were_missed, true);
}
void active_reset_in_child(ForkFacts fork);
int active_setup(PyObject *module);

/* ring.c */
extern PyTypeObject RingType;
bool ring_append(Recorder *ring, uint8_t type, uint32_t thread, const Payload *payload); /* under LOCK_STATE */
void ring_forget_interpreter(void);
int ring_setup(PyObject *module);

/* ring_sweep.c */
int ring_sweep_setup(PyObject *module);

/* ring_file.c: the mapped file, which lasts until both the Ring and the sampler have let go. No GIL is needed. */
typedef struct RingFile RingFile;
RingFile *ring_file_of(PyObject *ring); /* in ring.c, with the GIL: a new reference, or NULL if it is closed */
void ring_file_release(RingFile *file);
void *ring_file_append(void *file, uint8_t type, uint32_t thread, const void *body, size_t size);
void ring_file_begin_chunk(void *file);
void ring_file_tend(RingFile *file, uint64_t keep_ns);

/* recorder.c */
extern PyTypeObject RecorderType;
bool recorder_append(Recorder *recorder, uint8_t type, uint32_t thread, const Payload *payload); /* under LOCK_STATE */
void recorder_emit(uint8_t type, const Payload *payload);
bool recorder_name_thread(Recorder *recorder, unsigned long key, uint32_t thread);
uint32_t recorder_name_own_thread(void); /* returns its id */
void recorder_forget_interpreter(void);
int recorder_setup(PyObject *module);

/* marks.c */
uint64_t current_task(void);
uint64_t marks_steps_done(void); /* no GIL is needed */
uint64_t marks_step_began_ns(void); /* nor here; 0 until a step has ended */
void marks_replay(Recorder *recorder);
void marks_reset_in_child(ForkFacts fork);
void marks_forget_interpreter(void);
int marks_setup(PyObject *module);

/* bound.c; for a static type */
int bind_cheaply(PyTypeObject *type, const char *name);
void bound_forget_interpreter(void);

/* span.c */
bool spans_are_open(void); /* no GIL is needed */
void spans_replay(Recorder *recorder);
void spans_reset_in_child(ForkFacts fork);
void spans_forget_interpreter(void);
int span_setup(PyObject *module);

#endif
