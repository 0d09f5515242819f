/* The frames of suspended tasks, and the bounds on reading them. */
#include "cpython/reader_tasks.h"

bool suspended_frame(Reading *reading, uintptr_t address, Suspended *frame) {
    char bytes[MAX_FRAME_BYTES];
    Place place;
    if (!copy_bytes(&reading->reader->copier, bytes, address, layout.frame.size)) return false;
    Code *code = code_of_frame(reading->reader, bytes, &place);
    if (code) *frame = (Suspended){address, POINTER(bytes, layout.frame.previous), code, place.line};
    return code != NULL;
}

/* As in a thread's stack, those in the middle are cut if there are too many. */
void add_frame(Reading *reading, const Suspended *frame) {
    ReadStack *stack = reading->stack;
    uint64_t hash = (frame->code->function.key + frame->line) * 0x9E3779B97F4A7C15ULL;
    reading->digest += hash ^ hash >> 32;
    if (!stack) return;
    if (stack->count == READER_MAX_FRAMES) {
        memmove(stack->frames + KEPT_OUTER, stack->frames + KEPT_OUTER + 1, (KEPT_INNER - 1) * sizeof *stack->frames);
        stack->count--, stack->cut++, stack->cut_at = KEPT_OUTER;
    }
    stack->frames[stack->count++] = (ReadFrame){&frame->code->function, frame->line, frame->address};
}

void add_task(Reader *reader, uintptr_t task) {
    Tasks *tasks = &reader->tasks;
    if (tasks->count < MAX_TASKS) tasks->all[tasks->count++] = task;
}

void reader_stop_when(Reader *reader, bool (*must_stop)(void)) { reader->tasks.must_stop = must_stop; }

bool reader_was_stopped(const Reader *reader) { return reader->tasks.is_stopped; }

void begin_paged(Reader *reader, uint64_t most_cost_ns) {
    copier_begin(&reader->copier);
    copier_keep_pages(&reader->copier, &reader->tasks.pages);
    reader->tasks.most_cost_ns = most_cost_ns;
    reader->tasks.is_stopped = false;
}

bool may_go_on(Reader *reader) {
    Tasks *tasks = &reader->tasks;
    if (tasks->must_stop && tasks->visits_cost_ns + tasks->pages.cost_ns >= READER_BRIEF_NS)
        tasks->is_stopped |= tasks->must_stop();
    return !tasks->is_stopped && tasks->pages.cost_ns < tasks->most_cost_ns;
}
