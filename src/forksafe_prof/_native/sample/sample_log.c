/* Stacks are stored as a tree, so a new one costs only the frames in which it differs from those before it. */
#include "sample/sample_log.h"

#define MAX_NAME_BYTES READER_MAX_NAME_BYTES
#define MAX_FILE_BYTES 1024

static void *append(SampleLog *log, uint8_t type, uint32_t tid, const void *body, size_t size) {
    if (log->has_failed) return NULL;
    log->tick = NULL;
    void *stored = log->sink.append(log->sink.context, type, tid, body, size);
    log->has_failed = !stored;
    log->written_bytes += sizeof(RecordHeader) + size;
    if (type == RECORD_FRAME || type == RECORD_NODES) log->defined_bytes += sizeof(RecordHeader) + size;
    return stored;
}

static char *put_text(char *cursor, ReadText text, uint32_t most) {
    uint32_t size = Py_MIN(text.size, most);
    memcpy(cursor, &size, sizeof size);
    if (size) memcpy(cursor + sizeof size, text.data, size);
    return cursor + sizeof size + size;
}

void log_begin_anew(SampleLog *log) {
    if (log->has_failed && !log->is_full && log->sink.begin_chunk) log->sink.begin_chunk(log->sink.context);
    log->has_failed = log->is_full = false;
    log->tick = NULL;
    log->defined_bytes = log->first_defined_bytes = 0;
    log->node_count = log->function_count = 1;
    log->tables->nodes[0].first_child = 0;
    memset(log->buckets, 0, sizeof log->buckets);
}

/* The stacks of one look would only be defined again, so they alone are never too much. */
bool log_has_defined_too_much(const SampleLog *log) {
    return log->sink.most_defined_bytes && log->defined_bytes > 4 * log->first_defined_bytes &&
           log->defined_bytes > log->sink.most_defined_bytes(log->sink.context);
}

static uint32_t function_id(SampleLog *log, const ReadFunction *function) {
    KnownFunction *functions = log->tables->functions;
    uint16_t *bucket = &log->buckets[function->key * 0x9E3779B97F4A7C15ULL >> 56];
    for (uint32_t id = *bucket; id; id = functions[id].next) {
        if (functions[id].key == function->key) return id;
    }
    uint32_t id = log->function_count++;
    functions[id] = (KnownFunction){function->key, *bucket};
    *bucket = (uint16_t)id;
    char body[4 * sizeof(uint32_t) + MAX_NAME_BYTES + MAX_FILE_BYTES];
    memcpy(body, (uint32_t[]){id, function->first_line}, 2 * sizeof(uint32_t));
    char *end = put_text(body + 2 * sizeof(uint32_t), function->name, MAX_NAME_BYTES);
    end = put_text(end, function->file, MAX_FILE_BYTES);
    append(log, RECORD_FRAME, 0, body, (size_t)(end - body));
    return id;
}

typedef struct {
    NodeRow rows[32];
    size_t count;
} NewNodes;

static void write_nodes(SampleLog *log, NewNodes *fresh) {
    if (fresh->count) append(log, RECORD_NODES, 0, fresh->rows, fresh->count * sizeof *fresh->rows);
    fresh->count = 0;
}

/* With no function, it stands for `line` frames that are left out. */
static uint32_t child_node(SampleLog *log, NewNodes *fresh, uint32_t parent, const ReadFunction *function,
                           uint32_t line) {
    StackNode *nodes = log->tables->nodes;
    uint64_t key = function ? function->key : 0;
    uint32_t *link = &nodes[parent].first_child;
    while (*link && (nodes[*link].function_key != key || nodes[*link].line != line || nodes[*link].is_cut != !function))
        link = &nodes[*link].next_sibling;
    uint32_t id = *link;
    if (id) {
        *link = nodes[id].next_sibling;
    } else {
        id = log->node_count++;
        nodes[id] = (StackNode){.function_key = key, .line = line, .is_cut = !function};
        fresh->rows[fresh->count++] = (NodeRow){id, parent, function ? function_id(log, function) : 0, line};
        if (fresh->count == Py_ARRAY_LENGTH(fresh->rows)) write_nodes(log, fresh);
    }
    /* To the front, where the next sample is likeliest to look. */
    nodes[id].next_sibling = nodes[parent].first_child;
    return nodes[parent].first_child = id;
}

static bool has_room(SampleLog *log, uint32_t frames) {
    if (log->has_failed) return false;
    if (log->node_count + frames >= LOG_MAX_NODES || log->function_count + frames >= LOG_MAX_FUNCTIONS)
        log->has_failed = log->is_full = true;
    return !log->has_failed;
}

uint32_t log_frame(SampleLog *log, uint32_t parent, const ReadFunction *function) {
    if (!has_room(log, 1)) return 0;
    NewNodes fresh;
    fresh.count = 0;
    uint32_t node = child_node(log, &fresh, parent, function, 0);
    write_nodes(log, &fresh);
    return node;
}

uint32_t log_stack(SampleLog *log, uint32_t parent, const ReadStack *stack) {
    if (!has_room(log, stack->modules ? 2 * stack->count : stack->count)) return 0;
    NewNodes fresh;
    fresh.count = 0;
    uint32_t node = parent;
    for (uint32_t i = 0; i < stack->count; i++) {
        if (stack->cut && i == stack->cut_at) node = child_node(log, &fresh, node, NULL, stack->cut);
        if (stack->modules && stack->modules[i].name.size) node = child_node(log, &fresh, node, &stack->modules[i], 0);
        node = child_node(log, &fresh, node, stack->frames[i].function, stack->frames[i].line);
    }
    write_nodes(log, &fresh);
    return node;
}

void log_name(SampleLog *log, uint32_t tid, ReadText name, bool is_kernels) {
    char body[sizeof(uint32_t) + MAX_NAME_BYTES + 1], *end = put_text(body, name, MAX_NAME_BYTES);
    *end++ = is_kernels;
    append(log, RECORD_THREAD, tid, body, (size_t)(end - body));
}

void log_state(SampleLog *log, uint32_t tid, const StateBody *state) {
    append(log, RECORD_STATE, tid, state, sizeof *state);
}

void log_sampling(SampleLog *log, const SamplingBody *sampling, const char *fault) {
    char body[sizeof *sampling + sizeof(uint32_t) + MAX_FILE_BYTES];
    memcpy(body, sampling, sizeof *sampling);
    ReadText text = {fault, fault ? (uint32_t)strlen(fault) : 0};
    append(log, RECORD_SAMPLING, 0, body, (size_t)(put_text(body + sizeof *sampling, text, MAX_FILE_BYTES) - body));
}

void log_tick(SampleLog *log, uint64_t at_ns, uint64_t due_ns) {
    if (log->has_failed) return;
    if (!log->first_defined_bytes) log->first_defined_bytes = log->defined_bytes;
    if (log->tick) { /* a word at a time, for one who reads meanwhile, and in case we are killed */
        __atomic_store_n(&log->tick->due_ns, due_ns, __ATOMIC_RELEASE);
        __atomic_store_n(&log->tick->at_ns, at_ns, __ATOMIC_RELEASE);
    } else {
        log->tick = append(log, RECORD_TICK, 0, &(TickBody){at_ns, due_ns}, sizeof(TickBody));
    }
}
