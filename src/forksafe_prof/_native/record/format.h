/* The stored layout of control files and segments. docs/formats.md describes it; _spool/layout.py mirrors it. */
#ifndef FSPROF_FORMAT_H
#define FSPROF_FORMAT_H

#include "native.h"

#define FORMAT_VERSION 2
#define CONTROL_MAGIC "FSPRCTL"
#define SEGMENT_MAGIC "FSPRSEG"
#define ANNOUNCEMENT ".capture"

enum { STOP_NONE, STOP_OWNER, STOP_SIZE, STOP_ORPHANED, STOP_DISK, STOP_RENEWED };
enum { DAMAGE_NONE, DAMAGE_TO_ANNOUNCEMENT, DAMAGE_TO_SPOOL };
enum { SHORTAGE_OF_DETAILS = 1, SHORTAGE_OF_SAMPLES = 2 };
enum { SAMPLE_WRITER = 3 };
enum { CAUSE_BUSY = -1, CAUSE_SIZE = -2, CAUSE_DISK = -3 }; /* other causes are errno values */
enum { SEGMENT_APPEND = 1 };
enum { SEGMENT_OPEN_CALLS = 3 };

enum {
    RECORD_PROCESS = 1,
    RECORD_THREAD = 2,
    RECORD_SPAN_BEGIN = 3,
    RECORD_SPAN_END = 4,
    RECORD_INSTANT = 5,
    RECORD_COUNTER = 6,
    RECORD_STEP = 7,
    RECORD_FRAME = 8,
    RECORD_STACK = 9,
    RECORD_SAMPLE = 10,
    RECORD_GC = 11,
    RECORD_FORK = 12,
    RECORD_LINK = 13,
    RECORD_GPU_NAME = 15,
    RECORD_GPU_KERNEL = 16,
    RECORD_GPU_TRANSFER = 17,
    RECORD_GPU_CALL = 18,
};

enum { RECORD_CALLS = 25, RECORD_FUNCTION = 26, RECORD_OPEN_CALLS = 27 };
enum { RECORD_NODES = 28, RECORD_STATE = 29, RECORD_TICK = 30, RECORD_SAMPLING = 31 };

enum {
    WAIT_FOR_CORE,
    WAIT_FOR_GIL,
    WAIT_FOR_LOCK,
    WAIT_FOR_PIPE,
    WAIT_FOR_SOCKET,
    WAIT_FOR_DISK,
    WAIT_FOR_CHILD,
    WAIT_FOR_SLEEP,
    WAIT_FOR_OTHER
};
enum { SUBJECT_NONE, SUBJECT_THREAD, SUBJECT_ADDRESS, SUBJECT_SEMAPHORE, SUBJECT_INODE, SUBJECT_PROCESS };
enum { STATE_HOLDS_GIL = 1, STATE_IS_NATIVE = 2, STATE_IS_TORN = 4, STATE_HAS_ENDED = 8, STATE_HAS_WOKEN = 16 };
enum { SLOWED_BY_NOTHING, SLOWED_BY_LOAD, SLOWED_BY_COST, SLOWED_BY_RING, SLOWED_BY_BUDGET };
enum {
    LACKS_WAITS = 1,
    LACKS_QUEUE_TIMES = 2,
    LACKS_NATIVE_THREADS = 4,
    LACKS_SOME_THREADS = 8,
    LACKS_FAIR_LOOKS = 16
};
#define WHOLE_SHARE 10000u

enum { VALUE_NONE, VALUE_FALSE, VALUE_TRUE, VALUE_INT, VALUE_FLOAT, VALUE_TEXT };
enum { BEGAN_EARLIER = 1, UNFINISHED = 2 };
enum { STEP_LEFT_OUT = 4 }; /* the boundary ends the step before, and the one that it begins is not shown */

/* Where a worker says what it could not record. It needs no file and no disk space of its own. */
typedef struct {
    uint32_t pid, ppid;
    uint64_t birth_ns, dropped;
    int32_t cause;
    uint32_t reserved;
} LossSlot;

typedef struct {
    char magic[8];
    uint32_t version, stop_reason;
    uint64_t start_ns, end_ns, wall_ns, max_bytes, used_bytes;
    uint32_t slots_used, slot_count;
    uint32_t text_size;
    uint32_t generation; /* how many control files of this capture came before this one */
    uint32_t segment_count, damage;
    uint64_t pending_bytes; /* of the segments that are being made */
    uint32_t removed_count; /* of `segment_count`, by thinning */
    uint16_t writer_count; /* that have made a segment; it stops short of overflowing */
    uint16_t shortages; /* what a lack of room has cost so far */
    LossSlot overflow; /* shared by all who find no slot */
    LossSlot slots[];
} ControlHeader;

typedef struct {
    char magic[8]; /* written last */
    uint16_t version, kind;
    uint32_t header_size, pid, ppid;
    uint64_t birth_ns, pid_namespace, size;
    uint32_t writer, sequence, clock, generation;
} SegmentHeader;

typedef struct {
    uint32_t size_and_type; /* bytes << 8 | type; written last, and zero where nothing follows */
    uint32_t thread;
    uint64_t time_ns;
} RecordHeader;

typedef struct {
    uint64_t number;
    uint32_t flags, reserved;
} StepBody;

typedef struct {
    uint64_t start_ns, end_ns;
    uint32_t function, flags;
} CallRow;

typedef struct {
    uint64_t start_ns;
    uint32_t function, flags;
} OpenCall;

typedef struct {
    uint32_t thread, depth; /* a call is written before the depth that includes it */
    OpenCall calls[];
} OpenCalls;

/* A stack is a node in a tree of frames; node 0 is the empty stack. Function 0 stands for `line` frames left out. */
typedef struct {
    uint32_t id, parent, function, line;
} NodeRow;

/* What a thread does from `since_ns` until its next such record. Shares are of one core, in WHOLE_SHARE parts. */
typedef struct {
    uint64_t since_ns, subject;
    uint32_t node, native_share;
    uint16_t running_share;
    uint8_t wait, subject_kind;
    uint16_t flags;
    uint16_t tasks; /* roughly how many its event loop has; 0 if it has none, or that is not known */
} StateBody;

/* Every state so far held until `at_ns`. It changes in place while nothing else does. */
typedef struct {
    uint64_t at_ns, due_ns;
} TickBody;

/* How the samples from `since_ns` are taken. With `begins_anew`, every earlier state and definition is void. The
 * reader's fault follows, as text. */
typedef struct {
    uint64_t since_ns, period_ns;
    uint32_t millicores;
    uint8_t begins_anew, slowed_by, lacks, reserved;
} SamplingBody;

_Static_assert(sizeof(ControlHeader) == 128 && sizeof(SegmentHeader) == 64, "the stored layout is fixed");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the stored layout is little-endian");

#endif
