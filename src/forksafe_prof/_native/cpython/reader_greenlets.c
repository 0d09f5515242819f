/* gevent's hubs and greenlets.
 *
 * A greenlet keeps its state in a C++ object whose layout differs between releases and versions of Python. The two
 * fields that we need are found by the types of what they point to. */
#include "cpython/reader_tasks.h"

#define STATE_OFFSET (sizeof(PyObject) + 2 * sizeof(void *)) /* `pimpl`, in greenlet.h */
#define FIRST_FRAME_WORD 12
#define LAST_FRAME_WORD 13
#define STATE_WORDS 40
#define MAX_VALUES 32

uintptr_t reader_spawned_greenlets;

static uintptr_t word_of(Reader *reader, uintptr_t greenlet, size_t index) {
    uintptr_t state = copy_pointer(&reader->copier, greenlet + STATE_OFFSET);
    return state ? copy_pointer(&reader->copier, state + index * sizeof(void *)) : 0;
}

/* 0 unless it is suspended. */
static uintptr_t innermost_frame(Reader *reader, uintptr_t greenlet) {
    if (kind_of(reader, greenlet) != KIND_GREENLET) return 0;
    for (size_t i = FIRST_FRAME_WORD; i <= LAST_FRAME_WORD; i++) {
        uintptr_t object = word_of(reader, greenlet, i);
        if (type_of(reader, object) == reader->addresses.frame_type)
            return copy_pointer(&reader->copier, object + layout.task.frame_of_object);
    }
    return 0;
}

/* The greenlet that the thread began as. Any other that has started refers to it before it refers to its parent,
 * and in some releases to itself before that. */
static uintptr_t main_of(Reader *reader, uintptr_t greenlet) {
    for (size_t i = LAST_FRAME_WORD + 1; i < STATE_WORDS; i++) {
        uintptr_t object = word_of(reader, greenlet, i);
        if (object != greenlet && kind_of(reader, object) == KIND_GREENLET) return object;
    }
    return 0;
}

static uintptr_t find_spawned(Reader *reader, const ReadLoop *loop) {
    uintptr_t by_thread = reader->copier.is_own ? LOAD(reader_spawned_greenlets) : 0;
    if (!by_thread) return 0;
    uintptr_t ident = copy_pointer(&reader->copier, loop->thread.state + layout.state.pthread);
    uintptr_t set = dict_item_by_number(reader, by_thread, ident, &reader->tasks.positions.thread);
    return copy_pointer(&reader->copier, set + offsetof(PySetObject, used)) ? set : 0;
}

/* The hub is a greenlet too, so its stack begins at Hub.run. A loop that uses cffi has frames of its own. */
bool greenlets_find_hub(Reader *reader, const ReadStack *stack, ReadLoop *loop) {
    if (!function_is(stack->frames[0].function, "/gevent/hub.py", "Hub.run")) return false;
    bool is_idle = true;
    for (uint32_t i = 1; i < stack->count; i++) is_idle &= function_is(stack->frames[i].function, "loop.py", ".run");
    loop->is_gevent = true;
    loop->idle_depth = is_idle;
    uintptr_t address = local_of(reader, stack->frames[0].address, 0);
    __typeof__(reader->tasks.hub) *hub = &reader->tasks.hub;
    if (hub->address != address || hub->thread != loop->thread.id || !hub->main)
        *hub = (__typeof__(*hub)){loop->thread.id, address, main_of(reader, address)};
    loop->main = hub->main;
    loop->address = find_spawned(reader, loop);
    return true;
}

bool greenlets_find_spawned(Reader *reader, ReadLoop *loop) {
    return loop->is_gevent = (loop->address = find_spawned(reader, loop)) != 0;
}

void greenlets_list(Reader *reader, const ReadLoop *loop) {
    Items items = items_of(reader, loop->address);
    uintptr_t main = loop->main;
    for (size_t i = 0; i < items.count && may_go_on(reader); i++) {
        uintptr_t greenlet = referent_of(reader, item_at(reader, &items, i));
        if (!innermost_frame(reader, greenlet)) continue;
        add_task(reader, greenlet);
        if (!main) main = main_of(reader, greenlet);
    }
    /* It is the only one to be had if the one spawned greenlet is running. */
    for (size_t i = 0; i < items.count && !main && may_go_on(reader); i++) {
        uintptr_t greenlet = referent_of(reader, item_at(reader, &items, i));
        if (kind_of(reader, greenlet) == KIND_GREENLET) main = main_of(reader, greenlet);
    }
    reader->tasks.main = main;
    if (innermost_frame(reader, main)) add_task(reader, main);
}

static Waiting waiting_for(Reader *reader, uintptr_t awaited) {
    bool is_one = kind_of(reader, awaited) == KIND_GREENLET;
    Items children = is_one ? (Items){.only = awaited, .count = 1} : items_of(reader, awaited);
    return (Waiting){RANK_FOR_TASKS, AWAITS_TASKS, .children = children};
}

/* Most of gevent is compiled, and has no frames. But while a frame makes a call, the function and its arguments are on
 * the frame's stack of values. Only the `__exit__` of a `with` can come before them there. */
static Waiting explain_call(Reader *reader, const Suspended *frame) {
    const CodeFields *fields = &frame->code->fields;
    size_t end = Py_MIN((fields->frame_bytes - layout.frame.locals) / sizeof(void *), fields->locals + MAX_VALUES);
    for (size_t i = fields->locals; i + 1 < end; i++) {
        uintptr_t function = local_of(reader, frame->address, i);
        if (!is_cython_function(reader, function, "") || is_cython_function(reader, function, "__exit__")) continue;
        if (is_cython_function(reader, function, "wait_read") || is_cython_function(reader, function, "wait_write"))
            return (Waiting){RANK_FOR_EVENT, AWAITS_UNKNOWN};
        uintptr_t first = local_of(reader, frame->address, i + 1); /* `self`; a plain function can have a gap there */
        if (!first && i + 2 < end) first = local_of(reader, frame->address, i + 2);
        Waiting waiting = waiting_for(reader, first);
        return waiting.children.count ? waiting : (Waiting){RANK_FOR_TASKS, AWAITS_LOCK};
    }
    return (Waiting){RANK_FOR_TASKS, AWAITS_UNKNOWN};
}

/* While a greenlet is suspended, its frames are linked past those that were on the C stack, which is in other use. */
Waiting greenlets_read(Reading *reading, uintptr_t greenlet) {
    Reader *reader = reading->reader;
    uintptr_t *addresses = reader->tasks.greenlet_frames, address = innermost_frame(reader, greenlet);
    size_t depth = 0;
    for (; address && depth < MAX_GREENLET_FRAMES; depth++) {
        addresses[depth] = address;
        address = copy_pointer(&reader->copier, address + layout.frame.previous);
    }
    if (!depth) return (Waiting){RANK_NONE};
    Suspended last[2] = {0};
    while (depth--) {
        last[1] = last[0];
        if (!suspended_frame(reading, addresses[depth], &last[0])) return (Waiting){RANK_NONE};
        add_frame(reading, &last[0]);
    }
    if (address && reading->stack) reading->stack->is_torn = true;
    const Rule *rule = rule_for(last[0].code, last[1].code);
    if (!rule) return explain_call(reader, &last[0]);
    if (rule->cause != AWAITS_TASKS) return (Waiting){rule->rank, rule->cause};
    uintptr_t self = local_of(reader, last[0].address, 0);
    return waiting_for(reader, object_attribute(reader, self, rule->attribute, &reader->tasks.positions.rule));
}

/* gevent makes up a name only when it is asked for one. */
ReadText greenlets_name(Reader *reader, uintptr_t greenlet) {
    if (greenlet == reader->tasks.main) return (ReadText){"main", 4};
    uintptr_t name = object_attribute(reader, greenlet, "name", &reader->tasks.positions.attribute);
    int size = copy_text(reader, name, reader->names.text, &(Extent){0});
    return (ReadText){reader->names.text, (uint32_t)Py_MAX(size, 0)};
}
