/* Follows a snapshot's frames from the innermost out, and mends the chain where it broke while it was copied.
 *
 * To drop a torn stack, or to read it again, would favour the code that tears least. So the innermost frame stays as it
 * was first read, and only its callers are looked for elsewhere.
 *
 * What the snapshot lacks is copied later, when the thread may have put other frames in the same memory. So the frame
 * that led there is copied again with it. Unless that one is still in place, the stack is marked as torn. */
#define Py_BUILD_CORE_MODULE 1
#include "cpython/reader_parts.h"

#include "internal/pycore_frame.h"
#if PY_VERSION_HEX >= 0x030E0000
#include "internal/pycore_interpframe_structs.h"
#endif

#define MAX_STEPS (1u << 21)
#define MAX_STEPS_OUTSIDE (1u << 16) /* each of these may take a system call */
#define MAX_LOOKS 4
#define MAX_LATER_FRAMES 6
#define MAX_ATTEMPTS 3

typedef struct {
    uintptr_t address, previous;
    enum { BAD, ORDINARY, GENERATOR, ENTRY } kind; /* from 3.12, an entry frame marks each call from C */
    Code *code;
    Place place;
    bool is_late; /* it was not in the snapshot */
} Frame;

typedef struct {
    Reader *reader;
    ReadStack *stack;
    const Chunk *chunk;
    uintptr_t floor; /* the outermost ordinary frame so far, which is in `chunk`; 0 before the first */
    Frame ordinary; /* that frame, if it could be read */
    bool is_unsure; /* that the frames so far were ever one stack */
    uint32_t depth, steps_outside, looks;
    uintptr_t outside[MAX_CHAIN]; /* the last frames that were not in the data stack */
    Frame generator; /* the outermost since `floor`, if `chain_length` is not 0 */
    uint32_t chain_length;
    Code *chain[MAX_CHAIN]; /* all of those */
} Walk;

static bool chunk_has(const Chunk *chunk, uintptr_t address) { return address >= chunk->first && address < chunk->end; }

static Frame parse_frame(Walk *walk, uintptr_t address, const char *bytes) {
    Frame frame = {address, POINTER(bytes, layout.frame.previous), BAD};
    uint8_t owner = FIELD(uint8_t, bytes, layout.frame.owner);
    if (owner == FRAME_OWNED_BY_THREAD || owner == FRAME_OWNED_BY_GENERATOR) {
        frame.code = code_of_frame(walk->reader, bytes, &frame.place);
        if (frame.code) frame.kind = owner == FRAME_OWNED_BY_THREAD ? ORDINARY : GENERATOR;
    } else if (PY_VERSION_HEX >= 0x030C0000 && owner > FRAME_OWNED_BY_FRAME_OBJECT &&
               owner <= FRAME_OWNED_BY_FRAME_OBJECT + 2) {
        frame.kind = ENTRY; /* its owner's name and number differ between versions */
    }
    return frame;
}

static bool is_under_way(const Frame *frame) {
    return frame->kind != BAD && frame->kind != ENTRY && frame->place.has_begun && frame->place.effect != RETURNS &&
           (frame->kind == ORDINARY || frame->previous);
}

static Frame read_frame_now(Walk *walk, uintptr_t address, Piece *callee) {
    char bytes[MAX_FRAME_BYTES];
    bool is_read = copy_late(&walk->reader->copier, (Piece){bytes, address, layout.frame.size}, callee);
    Frame frame = is_read ? parse_frame(walk, address, bytes) : (Frame){address};
    frame.is_late = true;
    return frame;
}

static Frame read_frame(Walk *walk, uintptr_t address, Piece *callee) {
    if (address % sizeof(void *)) return (Frame){address};
    const char *bytes = snapshot_find(&walk->reader->snapshot, walk->chunk, address, layout.frame.size);
    return bytes ? parse_frame(walk, address, bytes) : read_frame_now(walk, address, callee);
}

static bool is_still_there(Walk *walk, const Frame *frame, const Piece *again) {
    Frame now = again->is_copied ? parse_frame(walk, frame->address, again->to) : (Frame){0};
    return now.kind == ORDINARY && now.code == frame->code && now.previous == frame->previous &&
           (now.place.instruction == frame->place.instruction || is_under_way(&now));
}

/* `inner` was read before, and has that chunk's frames as its callers. */
static bool enter_older_chunk(Walk *walk, const Frame *inner) {
    Chunk *older = &walk->reader->older_chunk;
    char bytes[MAX_FRAME_BYTES];
    Piece callee = {bytes, inner->address, layout.frame.size};
    if (!walk->chunk->older || !chunk_load(&walk->reader->copier, older, walk->chunk->older, &callee)) return false;
    if (!is_still_there(walk, inner, &callee)) walk->is_unsure = true;
    walk->chunk = older;
    walk->floor = older->address + offsetof(_PyStackChunk, data) +
                  FIELD(size_t, older->bytes, offsetof(_PyStackChunk, top)) * sizeof(void *);
    return true;
}

/* In a late chunk, a frame that has returned can lie above frames that came after it. */
static void reach_ordinary(Walk *walk, const Frame *frame) {
    if (walk->ordinary.kind == BAD && walk->reader->snapshot.is_chunk_late && !is_under_way(frame))
        walk->is_unsure = true;
    walk->ordinary = *frame;
    walk->floor = frame->address;
}

/* A generator and its caller may be copied at different moments. Whichever came first must have kept its memory. */
static Frame read_caller(Walk *walk, uintptr_t address) {
    if (!walk->chain_length || walk->reader->copier.way == DIRECTLY) return read_frame(walk, address, NULL);
    char bytes[MAX_FRAME_BYTES];
    Piece callee = {bytes, walk->generator.address, layout.frame.size};
    Frame caller = read_frame(walk, address, &callee);
    if (callee.is_copied && parse_frame(walk, callee.from, bytes).code != walk->generator.code) return (Frame){0};
    if (walk->generator.is_late && !caller.is_late && caller.code &&
        read_frame_now(walk, address, NULL).code != caller.code)
        walk->is_unsure = true;
    return caller;
}

/* Links that were read at different moments can form a ring. A long one is ended by the count. */
static bool may_step_outside(Walk *walk, uintptr_t address) {
    for (uint32_t i = 0; i < Py_MIN(walk->steps_outside, MAX_CHAIN); i++) {
        if (walk->outside[i] == address) return false;
    }
    walk->outside[walk->steps_outside++ % MAX_CHAIN] = address;
    return walk->steps_outside < MAX_STEPS_OUTSIDE;
}

static bool older_chunk_has(Walk *walk, uintptr_t address) {
    _PyStackChunk head;
    uintptr_t older = walk->chunk->older;
    return copy_bytes(&walk->reader->copier, &head, older, sizeof head) && address - older < head.size;
}

/* Ordinary frames must go down the data stack, which rules out a ring among them. */
static Frame follow(Walk *walk, uintptr_t address) {
    bool is_in_chunk = chunk_has(walk->chunk, address);
    Frame frame = read_caller(walk, address);
    if (frame.kind == BAD) return frame;
    if (frame.kind != ORDINARY) return !is_in_chunk && may_step_outside(walk, address) ? frame : (Frame){0};
    const Frame *inner = walk->ordinary.kind == BAD ? &frame : &walk->ordinary;
    if (!is_in_chunk && !(older_chunk_has(walk, address) && enter_older_chunk(walk, inner))) return (Frame){0};
    if (walk->floor && address >= walk->floor) return (Frame){0};
    reach_ordinary(walk, &frame);
    return frame;
}

static uintptr_t floor_of(const Walk *walk) { return walk->floor ? walk->floor : walk->reader->snapshot.top; }

static bool is_at_bottom(const Walk *walk) { return !walk->chunk->older && floor_of(walk) <= walk->chunk->first; }

/* The innermost ordinary frame that the walk has yet to reach. Frames lie end to end, so it needs no link. */
static Frame next_in_data_stack(Walk *walk) {
    if (floor_of(walk) <= walk->chunk->first && !enter_older_chunk(walk, &walk->ordinary)) return (Frame){0};
    Frame last = {0};
    for (uintptr_t at = walk->chunk->first; at < floor_of(walk) && chunk_has(walk->chunk, at);) {
        Frame frame = read_frame(walk, at, NULL);
        if (frame.kind != ORDINARY) break;
        last = frame;
        at += frame.code->fields.frame_bytes;
    }
    if (last.kind == ORDINARY) reach_ordinary(walk, &last);
    return last;
}

/* A generator forgets its caller when it yields. One that yields that often will soon be running again, nearly always
 * for the same caller, which may be a generator too and so not in the data stack. */
static Frame await_caller(Walk *walk, const Frame *generator) {
    while (walk->reader->copier.way != DIRECTLY && walk->looks++ < MAX_LOOKS) {
        Frame now = read_frame_now(walk, generator->address, NULL);
        if (now.kind != GENERATOR || now.code != generator->code || !now.previous) continue;
        Frame caller = follow(walk, now.previous);
        if (caller.kind != BAD) return caller;
    }
    return (Frame){0};
}

/* `above` is what lies where a frame that it called would. */
static bool is_innermost(const Frame *frame, const Frame *above) {
    return is_under_way(frame) && frame->place.effect != RESUMES_GENERATOR && !is_under_way(above);
}

/* The thread's state says which frame is innermost, and that frame is copied some hundred nanoseconds later. A short
 * function has by then returned, yielded or made a call, and its time would go to the line that does so. Code that
 * moves so fast comes round again. So the function stays, and its line is that of a moment when it is found running. */
static void redraw_line(Walk *walk, Frame *frame) {
    uintptr_t above = frame->kind == ORDINARY ? frame->address + frame->code->fields.frame_bytes : floor_of(walk);
    bool has_room = chunk_has(walk->chunk, above) && chunk_has(walk->chunk, above + layout.frame.size);
    Frame now = *frame, callee = has_room ? read_frame(walk, above, NULL) : (Frame){0};
    char own[MAX_FRAME_BYTES], its[MAX_FRAME_BYTES];
    for (int draws = 0, unmoved = 0; now.code != frame->code || !is_innermost(&now, &callee); draws++) {
        /* A callee that ended by an exception looks alive for ever, but it never moves. */
        if (draws == MAX_DRAWS || unmoved == 2) return;
        Piece pieces[] = {{own, frame->address, layout.frame.size}, {its, above, layout.frame.size}};
        copy_pieces(&walk->reader->copier, pieces, has_room ? 2 : 1);
        Place last = callee.place;
        now = pieces[0].is_copied ? parse_frame(walk, frame->address, own) : (Frame){0};
        callee = pieces[1].is_copied ? parse_frame(walk, above, its) : (Frame){0};
        unmoved = is_under_way(&callee) && callee.place.instruction == last.instruction ? unmoved + 1 : 0;
    }
    frame->place = now.place;
}

/* Frames come innermost first. The outer ones go round a ring, which ends up with the outermost. */
static void keep(Walk *walk, ReadFrame frame) {
    uint32_t depth = walk->depth++, slot = depth < KEPT_INNER ? depth : KEPT_INNER + (depth - KEPT_INNER) % KEPT_OUTER;
    walk->stack->frames[slot] = frame;
}

static void reverse(ReadFrame *first, ReadFrame *end) {
    for (; first < --end; first++) {
        ReadFrame kept = *first;
        *first = *end, *end = kept;
    }
}

static void put_in_order(ReadStack *stack, uint32_t depth) {
    stack->count = Py_MIN(depth, READER_MAX_FRAMES);
    stack->cut = depth - stack->count;
    stack->cut_at = stack->cut ? KEPT_OUTER : 0;
    stack->modules = NULL;
    ReadFrame *ring = stack->frames + KEPT_INNER, *oldest = ring + stack->cut % KEPT_OUTER, *end = ring + KEPT_OUTER;
    if (stack->cut) reverse(ring, oldest), reverse(oldest, end), reverse(ring, end);
    reverse(stack->frames, stack->frames + stack->count);
}

static void remember_chain(Walk *walk, const Frame *base) {
    uint32_t length = walk->chain_length;
    if (length > MAX_CHAIN || walk->depth > KEPT_INNER || walk->reader->copier.way == DIRECTLY) return;
    const ReadFrame *frames = walk->stack->frames + walk->depth - length;
    for (uint32_t i = 0; i < length; i++)
        callers_remember(walk->reader, walk->chain[i], base->code, base->place.line, frames + i + 1, length - i - 1);
}

static uintptr_t first_local(const Walk *walk, const Frame *frame) {
    uintptr_t address = frame->address + layout.frame.locals;
    const char *bytes = snapshot_find(&walk->reader->snapshot, walk->chunk, address, sizeof(void *));
    return bytes && frame->code->fields.locals ? POINTER(bytes, 0) & ~REFERENCE_TAGS : 0;
}

static void visit(Walk *walk, const Frame *frame) {
    if (frame->kind == ORDINARY) {
        remember_chain(walk, frame);
        walk->chain_length = 0;
    } else {
        snapshot_hint(&walk->reader->snapshot, frame->address, frame->kind == ENTRY ? HINT_ENTRY : HINT_GENERATOR);
    }
    if (frame->kind == GENERATOR) {
        walk->generator = *frame;
        if (walk->chain_length++ < MAX_CHAIN) walk->chain[walk->chain_length - 1] = frame->code;
    }
    if (frame->kind == GENERATOR || (frame->kind == ORDINARY && frame->place.has_begun))
        keep(walk, (ReadFrame){&frame->code->function, frame->place.line, frame->address, first_local(walk, frame)});
}

/* Once a coroutine has yielded, its task calls the loop, so the data stack's newest frames are not its callers. They
 * are passed over if a frame below them stands at the line from which this generator was last seen to be resumed. */
static const Callers *recall_further_down(Walk *walk, Frame *base) {
    Walk trial = *walk;
    for (int i = 0; i < MAX_LATER_FRAMES && floor_of(&trial) > trial.chunk->first; i++) {
        Frame frame = next_in_data_stack(&trial);
        if (frame.kind == BAD) break;
        const Callers *callers = callers_recall(walk->reader, walk->generator.code, frame.code);
        if (!callers || callers->base_line != frame.place.line) continue;
        *walk = trial, *base = frame;
        return callers;
    }
    return NULL;
}

/* Where a link leads nowhere, finds the frame to go on from. */
static Frame mend(Walk *walk) {
    Frame frame = walk->chain_length ? await_caller(walk, &walk->generator) : (Frame){0};
    if (frame.kind != BAD || (frame = next_in_data_stack(walk)).kind == BAD || !walk->chain_length) return frame;
    const Callers *callers = callers_recall(walk->reader, walk->generator.code, frame.code);
    if (!callers) callers = recall_further_down(walk, &frame);
    if (!callers) walk->is_unsure = true;
    for (uint32_t i = 0; callers && i < callers->count; i++) keep(walk, callers->frames[i]);
    walk->chain_length = 0; /* only what was seen is remembered */
    return frame;
}

/* False if the innermost frame is gone without a trace, and `must_answer` is false. */
static bool walk_frames(Reader *reader, ReadStack *stack, bool must_answer) {
    Snapshot *snapshot = &reader->snapshot;
    Walk walk = {reader, stack, &snapshot->chunk};
    Frame frame = follow(&walk, snapshot->frame);
    if (frame.kind == BAD) {
        bool was_ordinary = chunk_has(walk.chunk, snapshot->frame);
        /* A _PyCFrame is garbage just as a call from C begins, and once it has ended. The data stack is right then. */
        if (!must_answer && snapshot->frame && (was_ordinary || !HAS_CFRAMES)) return false;
        if (was_ordinary) walk.floor = snapshot->frame;
    } else if (frame.kind != ENTRY && reader->copier.way != DIRECTLY) {
        redraw_line(&walk, &frame);
    }
    for (uint32_t steps = 0; steps < MAX_STEPS; steps++) {
        if (frame.kind == BAD && (is_at_bottom(&walk) || (frame = mend(&walk)).kind == BAD)) break;
        visit(&walk, &frame);
        frame = follow(&walk, frame.previous);
    }
    put_in_order(stack, walk.depth);
    stack->is_torn = walk.is_unsure || !is_at_bottom(&walk);
    return true;
}

static bool read_stack(Reader *reader, const ReadThread *thread, ReadStack *stack) {
    codes_begin(reader);
    for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
        if (!snapshot_take(reader, thread)) return false;
        /* A second walk is of the same snapshot, without the code objects that the cache had wrong. */
        for (int walks = 0; walks < MAX_ATTEMPTS; walks++) {
            bool has_innermost = walk_frames(reader, stack, attempt == MAX_ATTEMPTS - 1);
            if (!codes_confirm(reader)) continue;
            if (has_innermost) return true;
            break;
        }
    }
    put_in_order(stack, 0);
    stack->is_torn = true;
    return true;
}

bool reader_stack(Reader *reader, const ReadThread *thread, ReadStack *stack) {
    copier_begin(&reader->copier);
    bool is_there = read_stack(reader, thread, stack);
    copier_end(&reader->copier);
    return is_there;
}
