/* Names the torch modules that a stack is in, as `nn.Module: h.3 (Block)`: the path from the enclosing one, which is
 * its *holder* here, and the class.
 *
 * A module does not know its name, so what a holder holds is listed, as deep as it takes. A listing only says where to
 * look: each step of a path, and its name, is read again for every stack.
 *
 * That is some microseconds after the stack was copied, when a short call has returned, and its module may have made
 * way for another. To leave out all such calls would give their time to their callers. So they are named if the module
 * was there before the stack was copied, and its address has never been seen to change hands. Any other
 * is named only if the thread is found to be still in that call. */
#include "cpython/reader_tasks.h"

#define MODULE_FILE "torch/nn/modules/module.py"
#define MAX_PATH_STEPS 32
#define LISTING_COST_NS (15 * MS_NS) /* past it, a stack begins no listing; past twice that, a listing ends */
#define NOTING_COST_NS MS_NS /* for one stack */
#define LISTING_KEPT 200 /* times its cost, once it has been made in vain */
#define LISTINGS_PACE 20 /* all listings together take one part in this many of the time, */
#define LISTINGS_AHEAD_NS (200 * MS_NS) /* after this much of them */
#define NEVER UINT64_MAX

typedef struct {
    const ReadFrame *frame; /* of `_call_impl` */
    const ReadFrame *wrapper, *callee; /* or NULL. The second is of `forward`, if there is one. */
    uintptr_t module, class;
    uintptr_t item, key; /* the last step of its path: where the dict has the key and the module; 0 with no path */
    bool is_doubtful; /* something suggests that it was read from two moments */
} Call;

typedef struct {
    Reader *reader;
    Modules *modules;
    uint64_t now;
    uint32_t count; /* of the calls that have been named; the last is the holder of the next */
    Call calls[READER_MAX_FRAMES];
    char text[MAX_TEXT_BYTES];
} Naming;

static uint32_t *bucket_of(Modules *modules, uintptr_t module) {
    return &modules->buckets[(module * 0x9E3779B97F4A7C15ULL >> 40) % Py_ARRAY_LENGTH(modules->buckets)];
}

/* Its newest entry in the listing that begins at that index, or 0. */
#define ANY_LISTING UINT32_MAX
#define OWN_LISTING (UINT32_MAX - 1)
static uint32_t find(Modules *modules, uintptr_t module, uint32_t listing) {
    uint32_t at = *bucket_of(modules, module);
    for (; at; at = modules->all[at].next) {
        const ListedModule *entry = &modules->all[at];
        if (listing < OWN_LISTING && at < listing) return 0; /* the rest are older still */
        if (entry->module != module) continue;
        if (listing == ANY_LISTING || entry->listing == (listing == OWN_LISTING ? at : listing)) break;
    }
    return at;
}

/* Returns its index, or 0 if there is no room. */
static uint32_t add(Naming *naming, ListedModule entry) {
    Modules *modules = naming->modules;
    if (modules->count + 1 == MAX_LISTED_MODULES) return 0;
    uint32_t known = find(modules, entry.module, ANY_LISTING), *bucket = bucket_of(modules, entry.module);
    entry.since_ns = naming->now;
    if (known) entry.since_ns = modules->all[known].class == entry.class ? modules->all[known].since_ns : NEVER;
    entry.is_opened = known && modules->all[known].is_opened;
    entry.next = *bucket;
    modules->all[ *bucket = ++modules->count] = entry;
    return modules->count;
}

static void drop_from(Modules *modules, uint32_t first) {
    for (; modules->count >= first; modules->count--)
        *bucket_of(modules, modules->all[modules->count].module) = modules->all[modules->count].next;
    modules->noted_count = Py_MIN(modules->noted_count, modules->count);
}

static Items children_of(Naming *naming, uintptr_t module) {
    Reader *reader = naming->reader;
    return dict_values(reader, object_attribute(reader, module, "_modules", &naming->modules->position));
}

static bool is_enclosing(const Naming *naming, uintptr_t module) {
    for (uint32_t i = 0; i < naming->count; i++) {
        if (naming->calls[i].module == module) return true;
    }
    return false;
}

/* Adds those that the listing lacks. With ANY_LISTING, they become part of none. */
static void list_children(Naming *naming, uint32_t parent, uint32_t listing) {
    Reader *reader = naming->reader;
    Modules *modules = naming->modules;
    modules->all[parent].is_opened = true;
    Items children = children_of(naming, modules->all[parent].module);
    for (uint32_t i = 0; i < children.count && may_go_on(reader); i++) {
        uintptr_t child = item_at(reader, &children, i);
        if (!child || child == reader->addresses.none || find(modules, child, listing)) continue;
        if (!add(naming, (ListedModule){child, type_of(reader, child), listing, parent, i})) return;
    }
}

/* Level by level, so that a module's path does not depend on how far a listing went. If each holder listed all that is
 * below it, a model with thousands of experts would fill the table again and again. */
static void list_levels(Naming *naming, uint32_t listing, uintptr_t wanted) {
    Reader *reader = naming->reader;
    Modules *modules = naming->modules;
    uint64_t most_cost_ns = reader->tasks.pages.cost_ns + 2 * LISTING_COST_NS;
    for (uint32_t steps = 0, parent = listing; steps < MAX_PATH_STEPS && !find(modules, wanted, listing); steps++) {
        for (uint32_t last = modules->count; parent <= last; parent++) {
            if (reader->tasks.pages.cost_ns >= most_cost_ns || !may_go_on(reader)) return;
            if (!steps || !is_enclosing(naming, modules->all[parent].module)) list_children(naming, parent, listing);
        }
    }
}

/* A fork waits for the whole look, so then all its threads share one brief allowance. */
static bool may_spend(const Naming *naming, uint64_t ahead_ns) {
    bool (*must_stop)(void) = naming->reader->tasks.must_stop;
    if (must_stop && must_stop()) ahead_ns = READER_BRIEF_NS;
    return naming->modules->paid_until_ns <= naming->now + LISTINGS_PACE * ahead_ns;
}

static void pay(Naming *naming, uint64_t cost_ns) {
    naming->modules->paid_until_ns = Py_MAX(naming->modules->paid_until_ns, naming->now) + LISTINGS_PACE * cost_ns;
}

/* Returns where the new listing begins, or 0 if it has to wait for a later stack. */
static uint32_t list_holder(Naming *naming, const Call *holder, uintptr_t wanted) {
    Modules *modules = naming->modules;
    Tasks *tasks = &naming->reader->tasks;
    uint64_t began_ns = tasks->pages.cost_ns;
    if (began_ns > LISTING_COST_NS || !may_spend(naming, LISTINGS_AHEAD_NS)) return 0;
    uint32_t listing = add(naming, (ListedModule){holder->module, holder->class, modules->count + 1});
    if (!listing) return 0;
    list_levels(naming, listing, wanted);
    pay(naming, tasks->pages.cost_ns - began_ns);
    if (!tasks->is_stopped) return listing;
    drop_from(modules, listing);
    return 0;
}

/* How many entries the last listing and an older one of the same holder begin with alike. */
static uint32_t count_alike(const Modules *modules, uint32_t listing, uint32_t old) {
    uint32_t count = 1;
    for (; listing + count <= modules->count; count++) {
        const ListedModule *is = &modules->all[listing + count], *was = &modules->all[old + count];
        if (was->listing != old || was->module != is->module || was->position != is->position ||
            was->parent - old != is->parent - listing)
            break;
    }
    return count;
}

static bool append(ModuleName *name, const char *text, size_t size) {
    if (size > sizeof name->text - name->size) return false;
    memcpy(name->text + name->size, text, size);
    name->size += (uint32_t)size;
    return true;
}

typedef enum { PATH_HOLDS, PATH_IS_GONE, PATH_CANNOT_BE_WRITTEN } PathState;

static PathState append_path(Naming *naming, const ListedModule *entry, Call *call, ModuleName *path) {
    Reader *reader = naming->reader;
    const ListedModule *parent = &naming->modules->all[entry->parent];
    bool is_first = entry->parent == entry->listing;
    PathState state = is_first ? PATH_HOLDS : append_path(naming, parent, call, path);
    if (state != PATH_HOLDS) return state;
    Items children = children_of(naming, parent->module);
    if (item_at(reader, &children, entry->position) != entry->module) return PATH_IS_GONE;
    call->item = dict_key_address(&children, entry->position);
    call->key = copy_pointer(&reader->copier, call->item);
    int size = copy_text(reader, call->key, naming->text, &(Extent){0});
    bool fits = size >= 0 && append(path, ".", !is_first) && append(path, naming->text, (size_t)size);
    return fits ? PATH_HOLDS : PATH_CANNOT_BE_WRITTEN;
}

static PathState write_path(Naming *naming, uint32_t listing, Call *call, ModuleName *path) {
    Modules *modules = naming->modules;
    uint32_t entry = listing ? find(modules, call->module, listing) : 0;
    if (!entry) return PATH_IS_GONE;
    PathState state = append_path(naming, &modules->all[entry], call, path);
    if (state == PATH_IS_GONE) modules->all[find(modules, call->module, ANY_LISTING)].since_ns = NEVER;
    if (state != PATH_HOLDS) path->size = call->item = 0;
    return state;
}

/* Leaves the path empty if it has none. False if that cannot be told yet. */
static bool find_path(Naming *naming, const Call *holder, Call *call, ModuleName *path) {
    Modules *modules = naming->modules;
    uint32_t old = find(modules, holder->module, OWN_LISTING);
    PathState state = write_path(naming, old, call, path);
    if (state != PATH_IS_GONE) return true;
    uint64_t kept_until_ns = old ? modules->all[old].kept_until_ns : 0;
    call->is_doubtful |= kept_until_ns != 0; /* any other listing may just not have gone deep enough */
    if (naming->now < kept_until_ns) return true;
    const Pages *pages = &naming->reader->tasks.pages;
    uint64_t began_ns = pages->cost_ns;
    uint32_t listing = list_holder(naming, holder, call->module);
    if (!listing) return false;
    uint32_t alike = old ? count_alike(modules, listing, old) : 0;
    call->is_doubtful |= old && modules->all[old + alike].listing == old; /* the holder has changed */
    if (write_path(naming, listing, call, path) != PATH_IS_GONE) return true;
    /* It is not held, like a loss that `forward` makes, and must not have its holder listed at every sample. */
    call->is_doubtful = true;
    if (listing + alike > modules->count) drop_from(modules, listing), listing = old;
    modules->all[listing].kept_until_ns = naming->now + LISTING_KEPT * (pages->cost_ns - began_ns);
    return true;
}

/* A path that is too long is left out whole, since a part of it could be another module's. */
static bool write_name(Naming *naming, const Call *call, const ModuleName *path, ModuleName *name) {
    Reader *reader = naming->reader;
    char text[MAX_C_TEXT_BYTES];
    uintptr_t string = copy_pointer(&reader->copier, call->class + offsetof(PyTypeObject, tp_name));
    ReadText class = copy_c_text(reader, string, text);
    name->size = 0;
    append(name, "nn.Module: ", strlen("nn.Module: "));
    bool has_path = path->size && name->size + path->size + strlen(" ()") + class.size <= sizeof name->text;
    if (has_path) append(name, path->text, path->size), append(name, " (", 2);
    append(name, class.data, class.size);
    append(name, ")", has_path);
    return class.size != 0;
}

static ReadFunction function_named(const ModuleName *name) {
    uint64_t key = 0xCBF29CE484222325ULL;
    for (uint32_t i = 0; i < name->size; i++) key = (key ^ (uint8_t)name->text[i]) * 0x100000001B3ULL;
    return (ReadFunction){key, .name = {name->text, name->size}};
}

static bool is_call(const ReadFrame *frame) { return function_is(frame->function, MODULE_FILE, "Module._call_impl"); }

/* From torch 2.5, `_call_impl` has its `self` in a cell, which by now may serve the next call. The wrapper has the same
 * one in its frame. After Module.compile() other frames lie between the two, so the cell has to agree. */
static uintptr_t module_of(Reader *reader, const Call *call) {
    uintptr_t self = call->frame->first_local;
    if (call->wrapper && call->wrapper + 1 == call->frame) return call->wrapper->first_local;
    if (type_of(reader, self) != reader->addresses.cell_type) return self;
    self = copy_pointer(&reader->copier, self + offsetof(PyCellObject, ob_ref));
    const ReadFrame *witness = call->wrapper ? call->wrapper : call->callee;
    return witness && witness->first_local == self ? self : 0;
}

static Call read_call(Reader *reader, const ReadFrame *wrapper, const ReadFrame *frame, const ReadFrame *end) {
    const ReadFrame *forward = frame + 1;
    while (forward != end && !is_call(forward) && !text_ends_with(forward->function->name, ".forward")) forward++;
    bool has_forward = forward != end && !is_call(forward);
    Call call = {frame, wrapper, has_forward ? forward : frame + 1 != end ? frame + 1 : NULL};
    call.module = module_of(reader, &call);
    call.class = type_of(reader, call.module);
    /* Even within one copy, `forward` can return and the next module be called. */
    call.is_doubtful = has_forward && forward->first_local != call.module;
    return call;
}

/* Outermost first. False if the inner ones have to wait for a listing. */
static bool name_calls(Naming *naming, const ReadStack *stack) {
    Reader *reader = naming->reader;
    Modules *modules = naming->modules;
    const ReadFrame *wrapper = NULL;
    const Call *holder = NULL;
    for (uint32_t i = 0; i < stack->count && may_go_on(reader); i++) {
        const ReadFrame *frame = &stack->frames[i];
        if (stack->cut && i == stack->cut_at) wrapper = NULL, holder = NULL;
        if (function_is(frame->function, MODULE_FILE, "Module._wrapped_call_impl")) wrapper = frame;
        if (!is_call(frame)) continue;
        Call call = read_call(reader, wrapper, frame, stack->frames + stack->count);
        wrapper = NULL;
        if (!call.class) continue;
        ModuleName path = {0};
        if (holder && holder->module != call.module && !find_path(naming, holder, &call, &path)) return false;
        if (!write_name(naming, &call, &path, &modules->names[naming->count])) continue;
        uint32_t known = find(modules, call.module, ANY_LISTING);
        if (!known || modules->all[known].class != call.class) add(naming, (ListedModule){call.module, call.class});
        naming->calls[naming->count] = call;
        holder = &naming->calls[naming->count++];
    }
    return !reader->tasks.is_stopped;
}

static bool was_there_before(Naming *naming, const Call *call) {
    uint32_t known = find(naming->modules, call->module, ANY_LISTING);
    const ListedModule *entry = &naming->modules->all[known];
    return known && entry->class == call->class && entry->since_ns < naming->now;
}

static bool is_same_frame(Reader *reader, const ReadFrame *frame, const char *copy) {
    Place place;
    Code *code = code_of_frame(reader, copy, &place);
    return code && &code->function == frame->function && place.effect != RETURNS &&
           (!frame->first_local || (POINTER(copy, layout.frame.locals) & ~REFERENCE_TAGS) == frame->first_local);
}

/* The next call puts its frames in the same memory, so one copy takes all that the name was made from. */
static bool is_still_in_call(Reader *reader, const Call *call) {
    const ReadFrame *frames[] = {call->frame, call->wrapper, call->callee};
    char copies[3][MAX_FRAME_BYTES];
    uintptr_t class, item[2];
    Piece pieces[5], *next = pieces;
    for (size_t i = 0; i < 3; i++) {
        if (frames[i]) *next++ = (Piece){copies[i], frames[i]->address, layout.frame.locals + sizeof(void *)};
    }
    *next++ = (Piece){&class, call->module + offsetof(PyObject, ob_type), sizeof class};
    if (call->item) *next++ = (Piece){item, call->item, sizeof item};
    copy_pieces(&reader->copier, pieces, (size_t)(next - pieces));
    while (next != pieces) {
        if (!(--next)->is_copied) return false;
    }
    for (size_t i = 0; i < 3; i++) {
        if (frames[i] && !is_same_frame(reader, frames[i], copies[i])) return false;
    }
    return class == call->class && (!call->item || (item[0] == call->key && item[1] == call->module));
}

/* Notes what the known modules hold, a few at a time, so that even the first short call of one finds that it was there
 * before. Half of the time and of the table stay for listings. */
static void note_children(Naming *naming) {
    Reader *reader = naming->reader;
    Modules *modules = naming->modules;
    const Pages *pages = &reader->tasks.pages;
    if (modules->noted_count == modules->count || !may_spend(naming, LISTINGS_AHEAD_NS / 2)) return;
    begin_paged(reader, LISTING_COST_NS);
    while (modules->noted_count < modules->count && modules->count < MAX_LISTED_MODULES / 2 &&
           pages->cost_ns < NOTING_COST_NS) {
        uint32_t newest = find(modules, modules->all[++modules->noted_count].module, ANY_LISTING);
        if (!modules->all[newest].is_opened) list_children(naming, newest, ANY_LISTING);
    }
    pay(naming, pages->cost_ns);
    copier_end(&reader->copier);
}

static bool has_calls(const ReadStack *stack) {
    for (uint32_t i = 0; i < stack->count; i++) {
        if (is_call(&stack->frames[i])) return true;
    }
    return false;
}

bool reader_name_modules(Reader *reader, ReadStack *stack, uint64_t now) {
    if (!has_calls(stack) || stack->is_torn || !objects_are_known) return true;
    Modules *modules = &reader->modules;
    if (modules->count > MAX_LISTED_MODULES * 3 / 4) drop_from(modules, 1);
    Naming naming = {reader, modules, now};
    begin_paged(reader, 4 * LISTING_COST_NS);
    bool is_done = name_calls(&naming, stack);
    copier_end(&reader->copier);

    stack->modules = memset(modules->functions, 0, stack->count * sizeof *modules->functions);
    copier_begin(&reader->copier); /* the kept pages are of an earlier moment */
    for (uint32_t i = 0; i < naming.count; i++) {
        const Call *call = &naming.calls[i];
        if ((call->is_doubtful || !was_there_before(&naming, call)) && !is_still_in_call(reader, call)) break;
        modules->functions[call->frame - stack->frames] = function_named(&modules->names[i]);
    }
    copier_end(&reader->copier);
    note_children(&naming);
    return is_done;
}
