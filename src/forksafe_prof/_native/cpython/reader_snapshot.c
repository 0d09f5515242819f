/* Copies what a thread's stack is made of, as nearly at one instant as can be.
 *
 * Ordinary frames lie end to end in the thread's data stack, a list of chunks. A generator's frame is in the generator,
 * and C leaves a record on its own stack wherever it calls Python. Those are known only by following pointers, and
 * a system call later they have changed. So the addresses that a thread's last few stacks led to are kept as hints,
 * and copied along with its state. A hint never decides which frame is read, only how soon. */
#include "cpython/reader_parts.h"

#define NEAR_TOP_BYTES 384
#define AROUND_TOP_BYTES 2048 /* the top seldom moves further between two copies */
#define BESIDE_BYTES 1024
#define HINT_ROUNDS 64
#define CHUNK_HEAD_BYTES offsetof(_PyStackChunk, data)

static void parse_chunk_head(Chunk *chunk, uintptr_t address, const void *head) {
    chunk->address = address;
    chunk->older = POINTER(head, offsetof(_PyStackChunk, previous));
    chunk->end = address + FIELD(size_t, head, offsetof(_PyStackChunk, size));
    chunk->first = address + CHUNK_HEAD_BYTES + (chunk->older ? 0 : sizeof(void *)); /* the oldest skips a slot */
}

static void forget_chunk(Chunk *chunk) { memset(chunk, 0, offsetof(Chunk, bytes)); }

bool copy_late(Copier *copier, Piece wanted, Piece *callee) {
    Piece pieces[] = {wanted, callee ? *callee : (Piece){0}};
    if (!wanted.from) return false;
    copy_pieces(copier, pieces, callee ? 2 : 1);
    if (callee) *callee = pieces[1];
    return pieces[0].is_copied;
}

/* A chunk that is larger than our copy has one huge frame at its start. */
bool chunk_load(Copier *copier, Chunk *chunk, uintptr_t address, Piece *callee) {
    forget_chunk(chunk);
    if (!copy_late(copier, (Piece){chunk->bytes, address, CHUNK_BYTES}, callee)) return false;
    parse_chunk_head(chunk, address, chunk->bytes);
    chunk->copied_from = address, chunk->copied_to = address + CHUNK_BYTES;
    return true;
}

void snapshot_hint(Snapshot *snapshot, uintptr_t address, HintKind kind) {
    Hints *hints = snapshot->hints;
    size_t chosen = 0;
    for (size_t i = 0; i < MAX_HINTS && hints->all[chosen].address != address; i++) {
        if (hints->all[i].address == address || hints->all[i].used_in < hints->all[chosen].used_in) chosen = i;
    }
    if (hints->all[chosen].used_in == hints->round) return; /* a stack's innermost ones change the soonest */
    hints->all[chosen].address = address, hints->all[chosen].used_in = hints->round, hints->all[chosen].kind = kind;
}

static void choose_hints(Snapshot *snapshot, const ReadThread *thread) {
    Hints *hints = snapshot->hints = &snapshot->hints_by_thread[thread->id % HINTED_THREADS];
    if (hints->state != thread->state) *hints = (Hints){.state = thread->state};
    hints->round++;
    for (size_t i = 0; i < MAX_HINTS; i++) {
        if (hints->round - hints->all[i].used_in > HINT_ROUNDS) hints->all[i].address = 0;
    }
}

static Piece *list_hints(Reader *reader, HintKind kind, Piece *next) {
    Snapshot *snapshot = &reader->snapshot;
    for (size_t i = 0; i < MAX_HINTS && reader->copier.way != DIRECTLY; i++) {
        uintptr_t address = snapshot->hints->all[i].address;
        if (address && snapshot->hints->all[i].kind == kind)
            *next++ = (Piece){snapshot->outside[i].bytes, address, layout.frame.size};
    }
    return next;
}

static void keep_copied_hints(Snapshot *snapshot, const Piece *pieces, const Piece *end) {
    for (size_t i = 0; i < MAX_HINTS; i++) {
        snapshot->outside[i].address = 0;
        for (const Piece *piece = pieces; piece != end; piece++) {
            if (piece->to != snapshot->outside[i].bytes) continue;
            if (piece->is_copied) snapshot->outside[i].address = piece->from;
            else snapshot->hints->all[i].address = 0;
        }
    }
}

const char *snapshot_find(const Snapshot *snapshot, const Chunk *chunk, uintptr_t address, size_t size) {
    if (address >= chunk->copied_from && address < chunk->copied_to && size <= chunk->copied_to - address)
        return chunk->bytes + (address - chunk->copied_from);
    for (size_t i = 0; i < MAX_HINTS && address; i++) {
        if (snapshot->outside[i].address == address) return snapshot->outside[i].bytes;
    }
    return NULL;
}

static bool is_same_thread(const char *state, const ReadThread *thread) {
    return FIELD(uint64_t, state, layout.state.id) == thread->id &&
           POINTER(state, layout.state.interpreter) == thread->interpreter_state;
}

/* On 3.12, one generator resumes another by writing to the state and then to the _PyCFrame, which has the innermost
 * frame. Reading them in that order would favour the resumer. The other order needs the _PyCFrame of the first look to
 * be the right one still, so it is for a thread in which that has mostly been so. */
static bool reads_cframe_first(const Hints *hints) {
    if (!HAS_CFRAMES || PY_VERSION_HEX < 0x030C0000 || __builtin_popcount(hints->cframe_changes) > 4) return false;
    for (size_t i = 0; i < MAX_HINTS; i++) {
        if (hints->all[i].address && hints->all[i].kind == HINT_GENERATOR) return true;
    }
    return false;
}

/* Copies `state` again, and with it the chunk that it named. The pointer to the innermost frame comes first and alone:
 * to read a cache line holds the thread up at its next write there, which would favour the code before that write.
 * What changes fastest comes next. */
static bool copy_all(Reader *reader, const ReadThread *thread, char *state, uintptr_t *early_frame) {
    Snapshot *snapshot = &reader->snapshot;
    Chunk *chunk = &snapshot->chunk;
    uintptr_t address = POINTER(state, layout.state.chunk), top = POINTER(state, layout.state.top);
    uintptr_t limit = POINTER(state, layout.state.limit);
    bool has_chunk = address && address < top && top <= limit;
    uintptr_t to = Py_MIN(top + AROUND_TOP_BYTES, limit), from = to - Py_MIN(to - address, CHUNK_BYTES);
    uintptr_t near = top - Py_MIN(top - from, NEAR_TOP_BYTES), above = Py_MIN(top + NEAR_TOP_BYTES, to);
    uintptr_t below = top - Py_MIN(top - from, AROUND_TOP_BYTES);
    char head[CHUNK_HEAD_BYTES];
    uintptr_t frame = 0;

    Piece pieces[MAX_HINTS + 8], *next = pieces, *of_state, *of_chunk[5] = {0};
    if (reads_cframe_first(snapshot->hints))
        *next++ = (Piece){early_frame, POINTER(state, layout.state.frame) + layout.cframe_frame, sizeof *early_frame};
    *next++ = (Piece){&frame, thread->state + layout.state.frame, sizeof frame};
    next = list_hints(reader, HINT_CFRAME, next);
    if (has_chunk) *(of_chunk[0] = next++) = (Piece){chunk->bytes + (near - from), near, above - near};
    next = list_hints(reader, HINT_GENERATOR, next);
    *(of_state = next++) = (Piece){state, thread->state, layout.state.size};
    next = list_hints(reader, HINT_ENTRY, next);
    if (has_chunk) {
        *(of_chunk[1] = next++) = (Piece){chunk->bytes + (above - from), above, to - above};
        *(of_chunk[2] = next++) = (Piece){chunk->bytes + (below - from), below, near - below};
        *(of_chunk[3] = next++) = (Piece){chunk->bytes, from, below - from};
        *(of_chunk[4] = next++) = (Piece){head, address, sizeof head};
    }
    copy_pieces(&reader->copier, pieces, (size_t)(next - pieces));

    keep_copied_hints(snapshot, pieces, next);
    forget_chunk(chunk);
    for (size_t i = 0; i < Py_ARRAY_LENGTH(of_chunk); i++) has_chunk = has_chunk && of_chunk[i]->is_copied;
    if (has_chunk) {
        parse_chunk_head(chunk, address, head);
        chunk->copied_from = from, chunk->copied_to = to;
    }
    memcpy(state + layout.state.frame, &frame, sizeof frame);
    return of_state->is_copied;
}

static bool is_entry_frame(uintptr_t frame, uintptr_t cframe) {
    return frame + BESIDE_BYTES - cframe <= 2 * BESIDE_BYTES;
}

static bool is_familiar_frame(const Snapshot *snapshot, uintptr_t frame) {
    for (size_t i = 0; i < MAX_HINTS && frame; i++) {
        if (snapshot->outside[i].address == frame) return snapshot->hints->all[i].kind == HINT_GENERATOR;
    }
    return frame >= snapshot->chunk.copied_from && frame < snapshot->chunk.copied_to;
}

/* On 3.12, a call from C that has ended leaves only its entry frame in its _PyCFrame. The state said that it was under
 * way, so its time must not go to the caller. A call so short is soon made again, and that one stands in. */
static uintptr_t frame_in_cframe(Reader *reader, uintptr_t cframe, uintptr_t early_frame) {
    Snapshot *snapshot = &reader->snapshot;
    snapshot_hint(snapshot, cframe, HINT_CFRAME);
    if (early_frame && !is_entry_frame(early_frame, cframe)) return early_frame;
    const char *bytes = snapshot_find(snapshot, &snapshot->chunk, cframe, layout.cframe_frame + sizeof(void *));
    uintptr_t frame =
        bytes ? POINTER(bytes, layout.cframe_frame) : copy_pointer(&reader->copier, cframe + layout.cframe_frame);
    for (int draws = 0; draws < MAX_DRAWS && is_entry_frame(frame, cframe); draws++) {
        uintptr_t later = copy_pointer(&reader->copier, cframe + layout.cframe_frame);
        if (is_familiar_frame(snapshot, later)) return later;
    }
    return frame;
}

bool snapshot_take(Reader *reader, const ReadThread *thread) {
    Snapshot *snapshot = &reader->snapshot;
    char state[MAX_STATE_BYTES];
    /* This first look only tells what to copy. The sample is of the second. */
    if (!copy_bytes(&reader->copier, state, thread->state, layout.state.size) || !is_same_thread(state, thread))
        return false;
    choose_hints(snapshot, thread);
    uintptr_t frame = POINTER(state, layout.state.frame);
    if (HAS_CFRAMES) snapshot_hint(snapshot, frame, HINT_CFRAME);
    else if (frame < POINTER(state, layout.state.chunk) || frame > POINTER(state, layout.state.limit))
        snapshot_hint(snapshot, frame, HINT_GENERATOR);
    uintptr_t early_frame = 0;
    if (!copy_all(reader, thread, state, &early_frame) || !is_same_thread(state, thread)) return false;

    snapshot->top = POINTER(state, layout.state.top);
    snapshot->frame = POINTER(state, layout.state.frame);
    snapshot->hints->cframe_changes = snapshot->hints->cframe_changes << 1 | (snapshot->frame != frame);
    if (HAS_CFRAMES)
        snapshot->frame = frame_in_cframe(reader, snapshot->frame, snapshot->frame == frame ? early_frame : 0);
    Chunk *chunk = &snapshot->chunk;
    uintptr_t address = POINTER(state, layout.state.chunk);
    snapshot->is_chunk_late = address != chunk->address || snapshot->top > chunk->copied_to ||
                              (snapshot->frame + layout.frame.size > chunk->copied_to && snapshot->frame < chunk->end);
    if (snapshot->is_chunk_late) chunk_load(&reader->copier, chunk, address, NULL);
    return true;
}
