/* What the reader's files share. None of their functions needs the GIL, but for those that run at import.
 *
 * An address in the target is a uintptr_t, and is never followed. Whatever is copied from there may be garbage, since
 * the target goes on running: check each size before it is used, and bound each loop. */
#ifndef FSPROF_READER_PARTS_H
#define FSPROF_READER_PARTS_H

#include "cpython/reader.h"

/* The value at an offset in a copy. */
#define FIELD(type, copy, offset) \
    ({ \
        type value_; \
        memcpy(&value_, (const char *)(copy) + (offset), sizeof value_); \
        value_; \
    })
#define POINTER(copy, offset) FIELD(uintptr_t, copy, offset)

/* Up to 3.12, a thread's current frame is noted in a _PyCFrame on its C stack (python/cpython#108036). */
#define HAS_CFRAMES (PY_VERSION_HEX < 0x030D0000)
/* Up to 3.12, _xxsubinterpreters runs a subinterpreter on its first state, from whichever thread asks. */
#define SHARES_FIRST_STATE (PY_VERSION_HEX < 0x030D0000)

/* From 3.15, what a frame awaits has an index above it on the stack of values. */
#define AWAITED_DEPTH (PY_VERSION_HEX >= 0x030F0000 ? 2 : 1)
#define REFERENCE_TAGS ((uintptr_t)3) /* from 3.14, a frame's references have flags in their low bits */

#define KEPT_INNER (READER_MAX_FRAMES * 3 / 4)
#define KEPT_OUTER (READER_MAX_FRAMES - KEPT_INNER)

/* reader_layout.c. Offsets in CPython's structs. Each `size` reaches to the end of the last field that we read. */
#define MAX_STATE_BYTES 384
#define MAX_FRAME_BYTES 96 /* with its first local */
#define MAX_CODE_BYTES 256
typedef struct {
    struct {
        size_t id, next, threads, modules, gil;
    } interpreter;
    struct {
        size_t size, next, interpreter, frame, pthread, thread, id, chunk, top, limit;
    } state;
    struct {
        size_t size, code, previous, instruction, owner, bytecode_index, locals;
    } frame;
    struct {
        size_t size, name, file, line_table, first_line, version, locals, stack, first_traceable, copies, bytecode;
    } code;
    struct {
        size_t size, future_size, state, waiter, node; /* a task's coroutine and name follow its `waiter` */
        size_t running_loop, ring; /* in a thread's state */
        size_t frame, frame_state; /* in a coroutine */
        size_t stack_top, frame_of_object;
        int8_t created, executing; /* values of `frame_state`; those between them are of a suspended one */
    } task;
    size_t cframe_frame;
    size_t pthread_thread; /* where the C library keeps a thread's kernel id; 0 if that is not known */
} Layout;
extern Layout layout;
extern const char *layout_fault; /* why it cannot be trusted, or NULL */
bool layout_setup(void);

/* Where things are in one process. */
typedef struct {
    uintptr_t interpreters; /* holds the address of the newest one */
    uintptr_t code_type, dict_type, int_type, module_type, str_type;
    uintptr_t list_type, tuple_type, set_type, weak_reference_type, function_type, frame_type, cell_type;
    uintptr_t coroutine_type, generator_type, async_generator_type, none;
    uintptr_t gil, gil_holder; /* 3.11 only, whose interpreters share them */
} Addresses;
Addresses addresses_in(pid_t pid);

/* reader_copy.c */
#define PAGE_BYTES 4096u
#define KEPT_PAGES 32
typedef struct {
    uint64_t cost_ns; /* an estimate for the copies so far */
    size_t count, last;
    struct {
        uintptr_t address;
        uint64_t used_at; /* by `cost_ns` */
        bool is_copied;
    } all[KEPT_PAGES];
    char bytes[KEPT_PAGES][PAGE_BYTES];
} Pages;
typedef struct {
    pid_t pid, caller; /* `caller` is the thread that uses the reader */
    enum { BY_SYSTEM_CALL, BY_PIPE, DIRECTLY } way;
    bool is_own, keeps_descriptors, call_is_refused, has_pipe, pipe_is_widened;
    int pipe[2];
    const char *fault;
    Pages *pages;
} Copier;
typedef struct {
    void *to;
    uintptr_t from;
    size_t size;
    bool is_copied;
} Piece;
#define MAX_PIECES 64
void copier_begin(Copier *copier); /* each public function copies between these two */
void copier_end(Copier *copier);
/* Until `copier_end`, whole pages are copied and kept. It is for many small objects that mostly keep still. */
void copier_keep_pages(Copier *copier, Pages *pages);
void copier_close(Copier *copier);
void copy_pieces(Copier *copier, Piece *pieces, size_t count); /* in order, and as close in time as can be */
bool copy_bytes(Copier *copier, void *to, uintptr_t from, size_t size);
uintptr_t copy_pointer(Copier *copier, uintptr_t from); /* 0 if it cannot be read */

/* reader_text.c */
#define MAX_CHARACTERS 400
#define MAX_TEXT_BYTES (3 + 6 * MAX_CHARACTERS)
typedef struct {
    uintptr_t from;
    uint32_t size;
} Extent;
/* Writes a str as UTF-8, and returns the size, or -1. `source` says which of its bytes were read. */
int copy_text(Reader *reader, uintptr_t string, char to[MAX_TEXT_BYTES], Extent *source);
#define MAX_C_TEXT_BYTES 128
ReadText copy_c_text(Reader *reader, uintptr_t string, char to[MAX_C_TEXT_BYTES]);
bool function_is(const ReadFunction *function, const char *file_ending, const char *name_ending);

/* reader_lines.c. The line of the instruction with this index; 0 if there is none, and -1 if the table is bad. */
int line_in_table(Copier *copier, Extent table, int first_line, int index);

/* reader_code.c */
#define MAX_CODES 4096
#define MAX_PLACES 1024
#define CODE_TEXT_BYTES (2u << 20)
#define COMPARED_BYTES 128
typedef struct {
    uintptr_t name, file, line_table;
    uint32_t first_line, version, units, locals, frame_bytes;
    int32_t first_traceable;
} CodeFields;
typedef struct {
    uintptr_t address; /* 0 once another object is there */
    uintptr_t last_bytecode; /* without a GIL, each thread runs its own copy */
    CodeFields fields;
    Extent name, file, line_table;
    uint64_t digest;
    uint32_t serial, used_in;
    uint16_t next; /* in its bucket, counted from 1 */
    uint8_t rule; /* how far reader_rules.c has gone through its table */
    bool has_rule;
    ReadFunction function;
} Code;
enum { STAYS_IN_FRAME, RETURNS, RESUMES_GENERATOR }; /* an instruction's effect */
typedef struct {
    uintptr_t instruction;
    uint32_t serial;
    uint32_t line;
    bool has_begun; /* false while the frame is being set up */
    uint8_t effect;
} Place;
typedef struct {
    uint32_t count, used_count, text_size, serial, round;
    uint16_t buckets[1024], used[MAX_CODES];
    char scratch[MAX_PIECES * MAX_CODE_BYTES];
    Place places[MAX_PLACES];
    Code all[MAX_CODES];
    char text[CODE_TEXT_BYTES];
} Codes;
void codes_begin(Reader *reader);
Code *code_at(Reader *reader, uintptr_t address);
Code *code_of_frame(Reader *reader, const char *frame_copy, Place *place); /* NULL if that is no frame */
bool codes_confirm(Reader *reader);

/* reader_callers.c */
#define MAX_CHAIN 32
#define REMEMBERED_CHAINS 128
typedef struct {
    uint32_t generator, base; /* serials: of a generator's code, and of the nearest ordinary frame's below it */
    uint32_t base_line, count;
    ReadFrame frames[MAX_CHAIN]; /* innermost first */
} Callers;
void callers_remember(Reader *reader, const Code *generator, const Code *base, uint32_t base_line,
                      const ReadFrame *between, size_t count);
const Callers *callers_recall(const Reader *reader, const Code *generator, const Code *base); /* or NULL */

/* reader_snapshot.c */
#define CHUNK_BYTES (16u << 10)
#define MAX_HINTS 12
#define MAX_DRAWS 12 /* later looks for what had changed by the time it was read */
#define HINTED_THREADS 16
typedef struct {
    uintptr_t address, first, end, older; /* `first` is its first frame, and `older` the chunk before it */
    uintptr_t copied_from, copied_to;
    char bytes[CHUNK_BYTES];
} Chunk;
typedef enum { HINT_CFRAME, HINT_GENERATOR, HINT_ENTRY } HintKind;
typedef struct {
    uintptr_t state;
    uint32_t round;
    uint32_t cframe_changes; /* a bit for each recent snapshot: its _PyCFrame was not that of its first look */
    struct {
        uintptr_t address;
        uint32_t used_in;
        HintKind kind;
    } all[MAX_HINTS];
} Hints;
typedef struct {
    uintptr_t frame, top; /* the innermost frame, and the end of the data stack */
    bool is_chunk_late; /* the thread had left the part that was copied with `frame`, so `chunk` is a later copy */
    Hints *hints;
    struct {
        uintptr_t address;
        char bytes[MAX_FRAME_BYTES];
    } outside[MAX_HINTS];
    Hints hints_by_thread[HINTED_THREADS];
    Chunk chunk;
} Snapshot;
bool snapshot_take(Reader *reader, const ReadThread *thread); /* false if the thread has gone */
const char *snapshot_find(const Snapshot *snapshot, const Chunk *chunk, uintptr_t address, size_t size); /* or NULL */
/* These two copy from the running thread, and `callee` straight afterwards unless that is NULL. */
bool copy_late(Copier *copier, Piece wanted, Piece *callee);
bool chunk_load(Copier *copier, Chunk *chunk, uintptr_t address, Piece *callee);
void snapshot_hint(Snapshot *snapshot, uintptr_t address, HintKind kind);

/* reader_threads.c */
#define MAX_THREADS 8192
#define STATE_BATCH 16
typedef struct {
    uintptr_t state;
    uint64_t id;
    uint32_t noted_thread, thread; /* as the state has it, and in truth; the second is 0 for a lost thread */
    uintptr_t pthread, cframe; /* the second is on the C stack of the thread that runs it, or 0 */
    bool is_shared; /* any thread may run it, whatever its id says */
} KnownState;
typedef struct {
    size_t known_count;
    unsigned turn;
    bool has_shared;
    char copies[STATE_BATCH][MAX_STATE_BYTES];
    bool has_run[MAX_THREADS]; /* of each in `found` */
    KnownState known[2][MAX_THREADS]; /* those of the last call, and of this one, newest first */
    ReadThread found[MAX_THREADS];
} Threads;
void threads_note_first(void);

/* reader_objects.c. Each returns 0 for what is missing. `position` remembers where the key was found last time. */
uintptr_t type_of(Reader *reader, uintptr_t object);
bool copy_number(Reader *reader, uintptr_t object, uint64_t *number); /* false unless it is an int that fits */
uintptr_t dict_item_by_name(Reader *reader, uintptr_t dict, const char *name, size_t *position);
uintptr_t dict_item_by_number(Reader *reader, uintptr_t dict, uint64_t number, size_t *position);
uintptr_t module_global(Reader *reader, uintptr_t module, const char *name, size_t *position);
uintptr_t object_attribute(Reader *reader, uintptr_t object, const char *name, size_t *position);

/* reader_names.c */
typedef struct {
    size_t module, table, thread, name; /* positions */
    char text[MAX_TEXT_BYTES];
} Names;
void names_check(Reader *reader); /* at import */
extern bool objects_are_known; /* false if that found dicts or objects to be laid out otherwise */

/* For the files of reader_tasks.h */
#define MAX_TASKS 65536
#define MAX_GREENLET_FRAMES 4096
#define KNOWN_TYPES 61
typedef struct {
    uintptr_t type, name;
    uint8_t kind;
} KnownType;
typedef struct {
    struct {
        size_t loop, module, set, thread, attribute, rule;
    } positions;
    uintptr_t set, set_of_loop; /* asyncio's set of tasks, and the loop that it was looked up for */
    uintptr_t listed_state, main; /* of the thread whose tasks are in `all` */
    struct {
        uint64_t thread; /* its state's id */
        uintptr_t address, main;
    } hub; /* the last that was seen, since finding its main greenlet takes dozens of copies */
    uint64_t most_cost_ns, visits_cost_ns; /* the second is of all calls of reader_each_task */
    uint32_t count;
    bool (*must_stop)(void);
    bool is_stopped;
    bool is_list_cut; /* for lack of time */
    KnownType types[KNOWN_TYPES];
    Pages pages;
    uintptr_t greenlet_frames[MAX_GREENLET_FRAMES];
    uintptr_t all[MAX_TASKS];
} Tasks;

/* reader_modules.c */
#define MAX_LISTED_MODULES (1u << 17)
typedef struct {
    uintptr_t module, class;
    uint32_t listing, parent; /* indices: of the holder's entry, which begins the listing, and of its own parent's */
    uint32_t position, next; /* in the parent's `_modules`, and in its bucket */
    uint64_t since_ns; /* when it was first seen at this address */
    uint64_t kept_until_ns; /* of a listing */
    bool is_opened; /* its children have entries */
} ListedModule;
typedef struct {
    uint32_t size;
    char text[READER_MAX_NAME_BYTES];
} ModuleName;
typedef struct {
    size_t position; /* of `_modules` among a module's attributes */
    uint64_t paid_until_ns;
    uint32_t count, noted_count; /* the first so many have been opened */
    uint32_t buckets[1u << 14];
    ReadFunction functions[READER_MAX_FRAMES];
    ModuleName names[READER_MAX_FRAMES];
    ListedModule all[MAX_LISTED_MODULES]; /* from 1 */
} Modules;

/* Pages that are never touched cost nothing, so what every call uses comes first in each part. */
struct Reader {
    Copier copier;
    Addresses addresses;
    Names names;
    Snapshot snapshot;
    Chunk older_chunk;
    Callers callers[REMEMBERED_CHAINS];
    Threads threads;
    Codes codes;
    Tasks tasks;
    Modules modules;
};

#endif
