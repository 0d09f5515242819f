/* asyncio's loops, tasks and futures, as Modules/_asynciomodule.c keeps them. Any loop that uses those will do. */
#include "cpython/reader_tasks.h"

#include <stdio.h>

#define MAX_COROUTINES 4096
#define MAX_WRAPPERS 2
#define RUNNER_LOCALS 6

static uintptr_t field_of(Reader *reader, uintptr_t object, size_t offset) {
    return copy_pointer(&reader->copier, object + offset);
}

/* A future's first fields are its loop and its first callback. */
static uintptr_t loop_of(Reader *reader, uintptr_t future) { return field_of(reader, future, sizeof(PyObject)); }

static uintptr_t callback_of(Reader *reader, uintptr_t future) {
    return field_of(reader, future, sizeof(PyObject) + sizeof(void *));
}

static bool is_pending(Reader *reader, uintptr_t future) {
    int state;
    return copy_bytes(&reader->copier, &state, future + layout.task.state, sizeof state) && !state;
}

static bool is_future(Reader *reader, uintptr_t object) {
    Kind kind = kind_of(reader, object);
    return kind == KIND_FUTURE || kind == KIND_TASK;
}

static uintptr_t running_loop(Reader *reader, uintptr_t state) {
    uintptr_t found = field_of(reader, state, layout.task.running_loop);
#if PY_VERSION_HEX < 0x030D0000 /* that is the thread's dict */
    found = dict_item_by_name(reader, found, "__asyncio_running_event_loop__", &reader->tasks.positions.loop);
#endif
#if PY_VERSION_HEX < 0x030C0000 /* and that a holder of the loop and a pid. A forked child inherits its parent's. */
    pid_t pid;
    if (!copy_bytes(&reader->copier, &pid, found + sizeof(PyObject) + sizeof(void *), sizeof pid) ||
        pid != reader->copier.pid)
        return 0;
    found = field_of(reader, found, sizeof(PyObject));
#endif
    return found == reader->addresses.none ? 0 : found;
}

/* Both functions keep it in one of their first variables. */
static uintptr_t find_main(Reader *reader, const ReadFrame *frame, uintptr_t loop) {
    if (!function_is(frame->function, "", ".run_until_complete") &&
        !function_is(frame->function, "/asyncio/runners.py", "Runner.run"))
        return 0;
    for (size_t i = 1; i < RUNNER_LOCALS; i++) {
        uintptr_t local = local_of(reader, frame->address, i);
        if (is_future(reader, local) && loop_of(reader, local) == loop) return local;
    }
    return 0;
}

bool asyncio_find_loop(Reader *reader, const ReadStack *stack, ReadLoop *loop) {
    if (!(loop->address = running_loop(reader, loop->thread.state))) return false;
    uint32_t depth = stack->count;
    while (depth && !function_is(stack->frames[depth - 1].function, "", "._run_once")) depth--;
    loop->waits_in_c = !depth;
    if (loop->waits_in_c) depth = stack->count;
    const ReadFunction *innermost = stack->frames[stack->count - 1].function;
    bool is_idle = loop->waits_in_c ? !function_is(innermost, "/selectors.py", "")
                                    : depth < stack->count && function_is(stack->frames[depth].function, "", ".select");
    loop->idle_depth = is_idle && !stack->is_torn ? depth : 0;
    for (uint32_t i = loop->idle_depth; i-- && !loop->main;)
        loop->main = find_main(reader, &stack->frames[i], loop->address);
    return true;
}

/* uvloop's run_until_complete has no frame. Its task is known by the callback that stops the loop when it is done. */
static void add_if_unfinished(Reader *reader, const ReadLoop *loop, uintptr_t task) {
    if (kind_of(reader, task) != KIND_TASK || loop_of(reader, task) != loop->address || !is_pending(reader, task))
        return;
    add_task(reader, task);
    if (loop->waits_in_c && !loop->main && is_cython_function(reader, callback_of(reader, task), "done_cb"))
        reader->tasks.main = task;
}

#if PY_VERSION_HEX >= 0x030E0000
/* Each thread has a ring of the tasks that it made. A task that ends meanwhile leaves the ring, and loses its links. So
 * from there the walk starts again at the other end. */
static void list_ring(Reader *reader, const ReadLoop *loop, uintptr_t state) {
    uintptr_t head = state + layout.task.ring, node = head, last = 0;
    for (size_t link = 0; link <= sizeof(void *); link += sizeof(void *)) {
        uintptr_t end = last;
        for (node = field_of(reader, head, link); node && node != head && node != end && may_go_on(reader);) {
            add_if_unfinished(reader, loop, node - layout.task.node);
            uintptr_t next = field_of(reader, node, link);
            if (next) last = node;
            node = next;
        }
        if (node) return;
    }
}

/* The main thread may have made tasks for a loop that it then started in another. */
void asyncio_list(Reader *reader, const ReadLoop *loop) {
    list_ring(reader, loop, loop->thread.state);
    if (reader->threads.found[0].state != loop->thread.state) list_ring(reader, loop, reader->threads.found[0].state);
}
#else
/* One WeakSet has the tasks of all loops. */
void asyncio_list(Reader *reader, const ReadLoop *loop) {
    Tasks *tasks = &reader->tasks;
    if (tasks->set_of_loop != loop->address || type_of(reader, tasks->set) != reader->addresses.set_type) {
        const char *name = PY_VERSION_HEX < 0x030C0000 ? "_all_tasks" : "_scheduled_tasks";
        uintptr_t found = field_of(reader, loop->thread.interpreter_state, layout.interpreter.modules);
        found = dict_item_by_name(reader, found, "asyncio.tasks", &tasks->positions.module);
        found = module_global(reader, found, name, &tasks->positions.set);
        tasks->set = object_attribute(reader, found, "data", &tasks->positions.attribute);
        tasks->set_of_loop = loop->address;
    }
    Items items = items_of(reader, tasks->set);
    for (size_t i = 0; i < items.count && may_go_on(reader); i++)
        add_if_unfinished(reader, loop, referent_of(reader, item_at(reader, &items, i)));
}
#endif

/* `async for`, anext() and __await__() wrap a coroutine or generator in an object that has it as its first field. */
static uintptr_t unwrap(Reader *reader, uintptr_t object, uintptr_t future) {
    const Addresses *addresses = &reader->addresses;
    for (int i = 0; i <= MAX_WRAPPERS && object && object != future; i++) {
        uintptr_t type = type_of(reader, object);
        if (type == addresses->coroutine_type || type == addresses->generator_type ||
            type == addresses->async_generator_type)
            return object;
        object = field_of(reader, object, sizeof(PyObject));
    }
    return 0;
}

/* What a suspended frame awaits is at the top of its stack of values. */
static uintptr_t awaited_by(Reader *reader, uintptr_t frame) {
#if PY_VERSION_HEX >= 0x030E0000
    uintptr_t top = field_of(reader, frame, layout.task.stack_top);
    return copy_pointer(&reader->copier, top - AWAITED_DEPTH * sizeof(void *)) & ~REFERENCE_TAGS;
#else
    int top;
    bool is_read = copy_bytes(&reader->copier, &top, frame + layout.task.stack_top, sizeof top);
    return is_read && top > 0 ? local_of(reader, frame, (size_t)top - AWAITED_DEPTH) : 0;
#endif
}

/* Reads down the chain, and keeps its last two frames, the innermost first. False if the task is running. */
static bool read_coroutines(Reading *reading, uintptr_t coroutine, uintptr_t future, Suspended last[2]) {
    Reader *reader = reading->reader;
    for (int i = 0; i < MAX_COROUTINES && (coroutine = unwrap(reader, coroutine, future)); i++) {
        int8_t state;
        Suspended frame;
        if (!copy_bytes(&reader->copier, &state, coroutine + layout.task.frame_state, sizeof state) ||
            state >= layout.task.executing || !suspended_frame(reading, coroutine + layout.task.frame, &frame))
            return false;
        add_frame(reading, &frame);
        last[1] = last[0], last[0] = frame;
        coroutine = state == layout.task.created ? 0 : awaited_by(reader, frame.address);
    }
    return true;
}

/* If none of its children waits, they are about to run, so its own wait explains nothing. */
static Waiting waiting_for(Reader *reader, uintptr_t awaited) {
    Items children = is_future(reader, awaited) ? (Items){.only = awaited, .count = 1} : items_of(reader, awaited);
    return (Waiting){children.count ? RANK_NONE : RANK_FOR_TASKS, AWAITS_TASKS, .children = children};
}

/* For a future that is not a task. Those of run_in_executor() and shield() are known by their first callback. */
static Waiting explain_future(Reader *reader, uintptr_t future) {
    uintptr_t callback = callback_of(reader, future);
    Code *code = type_of(reader, callback) == reader->addresses.function_type
                     ? code_at(reader, field_of(reader, callback, offsetof(PyFunctionObject, func_code)))
                     : NULL;
    if (code && function_is(&code->function, "/asyncio/futures.py", "._call_check_cancel"))
        return (Waiting){RANK_FOR_EVENT, AWAITS_LOCK};
    if (code && function_is(&code->function, "/asyncio/tasks.py", "._outer_done_callback")) {
        Items cells = items_of(reader, field_of(reader, callback, offsetof(PyFunctionObject, func_closure)));
        uintptr_t inner = item_at(reader, &cells, cells.count - 1); /* they are in the order of their names */
        return waiting_for(reader, field_of(reader, inner, offsetof(PyCellObject, ob_ref)));
    }
    uintptr_t children = object_attribute(reader, future, "_children", &reader->tasks.positions.attribute);
    return children ? waiting_for(reader, children) : (Waiting){RANK_FOR_EVENT, AWAITS_UNKNOWN};
}

static Waiting apply_rule(Reader *reader, const Rule *rule, uintptr_t frame) {
    Waiting waiting = {rule->rank, rule->cause};
    if (!rule->attribute) return waiting;
    uintptr_t awaited = local_of(reader, frame, 0);
    uint64_t pid;
    if (*rule->attribute) awaited = object_attribute(reader, awaited, rule->attribute, &reader->tasks.positions.rule);
    if (rule->cause == AWAITS_TASKS) return waiting_for(reader, awaited);
    if (rule->cause == AWAITS_CHILD && copy_number(reader, awaited, &pid)) waiting.pid = (uint32_t)pid;
    if (rule->cause == AWAITS_SOCKET && kind_of(reader, awaited) == KIND_PIPE_TRANSPORT) waiting.cause = AWAITS_PIPE;
    return waiting;
}

/* For a future that nothing else explains, and the last two frames of the task that awaits it. */
static bool keeps_loop_running(Reading *reading, uintptr_t task, uintptr_t future, const Suspended last[2]) {
    Reader *reader = reading->reader;
    /* A bare future in the main coroutine itself is how a server waits for the signal to stop. */
    bool is_outermost = !last[1].code || function_is(&last[1].code->function, "/uvloop/__init__.py", ".wrapper");
    if (task == reading->main && is_outermost) return true;
    /* In `await asyncio.Future()`, only the task and the future's iterator refer to it, so it can never be done. */
    PyObject head;
    return copy_bytes(&reader->copier, &head, future, sizeof head) && Py_REFCNT(&head) <= 2;
}

Waiting asyncio_read(Reading *reading, uintptr_t task) {
    Reader *reader = reading->reader;
    Kind kind = kind_of(reader, task);
    if ((kind != KIND_TASK && kind != KIND_FUTURE) || !is_pending(reader, task)) return (Waiting){RANK_NONE};
    if (kind == KIND_FUTURE) return explain_future(reader, task);

    uintptr_t future = field_of(reader, task, layout.task.waiter);
    Suspended last[2] = {0};
    if (!read_coroutines(reading, field_of(reader, task, layout.task.waiter + sizeof(void *)), future, last))
        return (Waiting){RANK_NONE};
    kind = kind_of(reader, future);
    if (!future || (kind && !is_pending(reader, future))) return (Waiting){RANK_NONE};
    if (kind == KIND_TASK) return waiting_for(reader, future);
    const Rule *rule = rule_for(last[0].code, last[1].code);
    if (rule)
        return apply_rule(reader, rule, last[rule->covers_callee && rule != rule_for(last[0].code, NULL)].address);
    Waiting waiting = kind ? explain_future(reader, future) : (Waiting){RANK_FOR_EVENT, AWAITS_UNKNOWN};
    if (waiting.cause != AWAITS_UNKNOWN || !last[0].code) return waiting;
    /* The frame awaits an iterator, over the future or over a coroutine of Cython's, whose variables are its second
     * field. */
    uintptr_t awaited = field_of(reader, awaited_by(reader, last[0].address), sizeof(PyObject));
    if (awaited == future) return keeps_loop_running(reading, task, future, last) ? (Waiting){RANK_SERVING} : waiting;
    bool is_server = kind_of(reader, field_of(reader, awaited, sizeof(PyObject) + sizeof(void *))) == KIND_SERVER_SCOPE;
    return is_server ? (Waiting){RANK_SERVING, AWAITS_SOCKET} : waiting;
}

/* From 3.12, a task that was given no name has only its number until it is asked. */
ReadText asyncio_name(Reader *reader, uintptr_t task) {
    uintptr_t name = field_of(reader, task, layout.task.waiter + 2 * sizeof(void *));
    char *text = reader->names.text;
    uint64_t number;
    int size = copy_number(reader, name, &number) ? snprintf(text, MAX_TEXT_BYTES, "Task-%" PRIu64, number)
                                                  : copy_text(reader, name, text, &(Extent){0});
    return (ReadText){text, (uint32_t)Py_MAX(size, 0)};
}
