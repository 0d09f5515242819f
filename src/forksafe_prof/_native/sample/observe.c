/* Joins what the kernel says of each thread with what the reader finds in the interpreter. */
#include "sample/observe.h"

#include "runtime/runtime.h"

#define AWAITS_COST_NS (100 * MS_NS) /* for one look */
#define MAX_STILL_THREADS 32
#define SAME_WORK_NS (50 * MS_NS) /* after a longer wait, no earlier stack stands in for what a thread does */
#define LIST_KEPT_NS (200 * MS_NS)
#define EARLY_NAME_READS 4
#define NAME_KEPT_NS (1000 * MS_NS)

static bool is_reported(const SampledThread *thread) { return !thread->is_ours && !thread->has_ended; }

static void match_states(Observer *self, uint64_t now) {
    ThreadTable *threads = &self->threads;
    self->states = reader_threads(self->reader, &self->state_count);
    self->listed_ns = now;
    for (size_t i = 0; i < threads->count; i++) threads->all[i].state_count = 0;
    for (size_t i = 0; i < self->state_count; i++) {
        SampledThread *thread = threads_find(threads, self->states[i].thread, now);
        if (!thread || thread->state_count++) continue;
        thread->first_state = (uint32_t)i;
        thread->is_ours |= thread_is_ours(thread->tid); /* it may have been listed before it gave its id */
    }
}

/* The thread's state in the interpreter with the least id above `previous`'s. A subinterpreter is entered from the
 * main one, so that is the order of their stacks. */
static const ReadThread *next_state(const Observer *self, const SampledThread *thread, const ReadThread *previous) {
    if (thread->state_count <= 1) return thread->state_count && !previous ? &self->states[thread->first_state] : NULL;
    const ReadThread *next = NULL;
    for (const ReadThread *state = self->states; state != self->states + self->state_count; state++) {
        if (state->thread != thread->tid) continue;
        bool follows = !previous || state->interpreter > previous->interpreter ||
                       (state->interpreter == previous->interpreter && state > previous);
        if (follows && (!next || state->interpreter < next->interpreter)) next = state;
    }
    return next;
}

static void read_stack(Observer *self, SampledThread *thread) {
    ReadStack *stack = &self->stack;
    thread->state.node = thread->state.flags = 0;
    thread->has_stack = true;
    thread->awaits.has_loop = false;
    for (const ReadThread *state = NULL; (state = next_state(self, thread, state));) {
        if (state->holds_gil) thread->state.flags |= STATE_HOLDS_GIL;
        if (!reader_stack(self->reader, state, stack)) {
            self->listed_ns = 0; /* it may have a new state by now, and block with that */
            thread->has_stack = false;
            continue;
        }
        if (stack->is_torn) thread->state.flags |= STATE_IS_TORN;
        if (!stack->count) continue;
        if (!reader_name_modules(self->reader, stack, now_ns())) thread->has_stack = false;
        thread->is_in_library_wait = text_ends_with(stack->frames[stack->count - 1].function->file, "/threading.py");
        thread->is_in_event_loop = stack->count > 1 && text_ends_with(stack->frames[stack->count - 2].function->file,
                                                                      "/asyncio/base_events.py");
        uint32_t parent = thread->state.node;
        thread->state.node = log_stack(&self->log, parent, stack);
        awaits_note_stack(&thread->awaits, self->reader, &self->log, state, stack, parent, thread->state.node);
    }
    thread->is_python = thread->state_count || thread->has_python_name || thread->tid == proc_first_tid();
    if (!thread->is_python) thread->state.flags |= STATE_IS_NATIVE;
}

static bool equals(ReadText text, const char *other) {
    return text.size == strlen(other) && text_ends_with(text, other);
}

static bool is_our_name(ReadText name) {
    for (const Thread *ours = threads; ours != threads + THREAD_COUNT; ours++) {
        if (equals(name, ours->name)) return true;
    }
    return equals(name, CUPTI_THREAD_NAME) || equals(name, FILES_THREAD_NAME);
}

static void read_name(Observer *self, SampledThread *thread, uint64_t now) {
    char comm[32];
    ReadText name = {0};
    if (thread->state_count) name = reader_thread_name(self->reader, next_state(self, thread, NULL));
    thread->has_python_name |= name.size != 0;
    if (!thread->has_python_name && thread->tid != proc_first_tid()) {
        size_t length = task_read(thread->tid, "comm", NULL, comm, sizeof comm);
        if (!thread->state_count) name = (ReadText){comm, length ? (uint32_t)length - 1 : 0};
        thread->is_ours = is_our_name((ReadText){comm, length ? (uint32_t)length - 1 : 0});
        /* It ended as it was found, too soon to tell whose it was. */
        if (!length && thread->is_new && !thread->state_count) thread->has_ended = !os_thread_exists(thread->tid);
    }
    /* A thread is often named just after it starts. */
    thread->name_due_ns = now + (thread->name_reads < EARLY_NAME_READS ? 0 : NAME_KEPT_NS);
    thread->name_reads += thread->name_reads < EARLY_NAME_READS;
    /* Another thread's start can move the table of names while it is read, and this one may never run again. */
    thread->may_be_renamed = thread->state_count && !name.size && thread->name_reads < EARLY_NAME_READS;
    uint64_t hash = 0;
    for (uint32_t i = 0; i < name.size; i++) hash = (hash + (uint8_t)name.data[i] + 1) * 0x100000001B3ULL;
    if (!name.size || hash == thread->name_hash || thread->is_ours) return;
    thread->name_hash = hash;
    log_name(&self->log, thread->tid, name, name.data == comm);
}

/* Where /proc says nothing. A thread whose core we took cannot be seen to run, so its CPU time has to tell. */
static bool seems_runnable(const SampledThread *thread, uint64_t interval_ns) {
    return thread_is_on_another_core(thread) || (!thread->is_new && thread->ran_ns > interval_ns / 4);
}

static uint32_t gil_holder(const Observer *self, uintptr_t gil) {
    for (size_t i = 0; i < self->state_count; i++) {
        if (self->states[i].holds_gil && self->states[i].gil == gil) return self->states[i].thread;
    }
    return 0;
}

/* The GIL's holder changes while a waiter stands still, so this is done again at each look. Without the futex's
 * address, a wait can be for either whenever another thread has the GIL. */
static Wait tell_gil_from_lock(const Observer *self, const SampledThread *thread, Wait wait) {
    if (wait.kind != WAIT_FOR_LOCK) return wait;
    for (const ReadThread *state = NULL; (state = next_state(self, thread, state));) {
        bool lacks_address = wait.subject_kind == SUBJECT_NONE && self->threads.lacks & LACKS_WAITS;
        if (lacks_address && !state->holds_gil && gil_holder(self, state->gil)) return (Wait){WAIT_FOR_OTHER};
        if (wait.subject_kind != SUBJECT_ADDRESS || wait.subject < state->gil || wait.subject >= state->gil_end)
            continue;
        uint32_t holder = gil_holder(self, state->gil);
        return holder && holder != thread->tid ? (Wait){WAIT_FOR_GIL, SUBJECT_THREAD, holder} : (Wait){WAIT_FOR_GIL};
    }
    return wait;
}

/* A runnable thread waits where it was found. But it may not have run there. */
static void place_running_time(Observer *self, SampledThread *thread, uint64_t now, uint64_t interval_ns) {
    StateBody *state = &thread->state;
    if (now - thread->runnable_ns > interval_ns + SAME_WORK_NS) thread->recent = (RecentSightings){0};
    thread->runnable_ns = now;
    if (!state->node || (!state->running_share && thread->sighting != SEEN_INTERRUPTED)) return;
    SeenStack found = {state->node, state->flags, &self->log.tables->nodes[state->node].sightings};
    SeenStack placed = sighting_place(&self->sightings, &thread->recent, found, thread->sighting,
                                      interval_ns * state->running_share / WHOLE_SHARE);
    if (placed.node != found.node) {
        state->node = placed.node;
        state->flags = placed.flags;
        thread->has_stack = false;
    }
    self->threads.lacks &= ~LACKS_FAIR_LOOKS;
    if (self->sightings.are_too_few) self->threads.lacks |= LACKS_FAIR_LOOKS;
}

static void observe_thread(Observer *self, SampledThread *thread, uint64_t now, uint64_t interval_ns) {
    BlockedCall call;
    TaskState task = task_state(thread->tid, &thread->syscall, &call);
    bool is_runnable = task == TASK_RUNNABLE || (task == TASK_UNKNOWN && seems_runnable(thread, interval_ns));
    bool was_runnable = thread->wait.kind == WAIT_FOR_CORE;
    bool has_stood_still = !thread->ran_ns && thread->has_stack;
    if (has_stood_still && !is_runnable && !was_runnable) return;
    if (!has_stood_still || !is_runnable || !was_runnable) read_stack(self, thread);
    Sightings *sightings = &self->log.tables->nodes[thread->state.node].sightings;
    Wait wait = is_runnable ? (Wait){WAIT_FOR_CORE} : explain_wait(thread->tid, task, &call, thread->is_in_event_loop);
    /* Any line can lose the GIL, or have a page fault. */
    bool blocks_here = !is_runnable && (task == TASK_IN_CALL || wait.kind != WAIT_FOR_DISK) &&
                       wait.kind != WAIT_FOR_OTHER && tell_gil_from_lock(self, thread, wait).kind != WAIT_FOR_GIL;
    thread->is_where_it_blocks = thread->state.node && (sightings->has_blocked |= blocks_here);
    thread->state.running_share = running_share(&self->threads, thread, is_runnable, now, interval_ns);
    if (blocks_here) sightings->wait = wait.kind;
    if (!self->threads.was_idle && was_woken_during_look(thread, is_runnable, interval_ns)) wait.kind = sightings->wait;
    thread->wait = wait;
    if (is_runnable) place_running_time(self, thread, now, interval_ns);
    /* A thread of Python's has no state just as it starts and ends. The next look tells, unless this one has CPU time
     * to account for. */
    if (!thread->is_python && thread->is_new && !self->is_first_look && !thread->state.running_share) {
        thread->state.flags &= ~STATE_IS_NATIVE;
        thread->has_stack = false;
    }
    /* The first thread's file tells whether they are refused. Any other may have ended since its clock was read. */
    if (!is_runnable && task != TASK_IN_CALL && !(self->threads.lacks & LACKS_WAITS) &&
        !task_read(proc_first_tid(), "syscall", NULL, (char[8]){0}, 8))
        self->threads.lacks |= LACKS_WAITS;
}

void observe_forker(Observer *self, uint32_t tid, uint64_t now) {
    SampledThread *thread = threads_find(&self->threads, tid, now);
    if (!thread) return;
    if (!thread->state_count) match_states(self, now);
    SampledThread copy = *thread;
    read_stack(self, &copy);
    self->fork_node = copy.state.node;
    self->forker = copy.state.node ? tid : 0;
}

/* The look fell due during the fork, and the line after it must not get that time. */
static void recall_fork(Observer *self, SampledThread *thread, uint64_t now, uint64_t interval_ns) {
    read_stack(self, thread);
    thread->state.node = self->fork_node;
    thread->has_stack = thread->is_where_it_blocks = false;
    thread->state.running_share = share_by_clock(&self->threads, thread, now, interval_ns);
    bool was_runnable = self->threads.was_idle || thread->ran_ns + thread->queued_ns >= interval_ns / 2;
    thread->wait = (Wait){was_runnable ? WAIT_FOR_CORE : WAIT_FOR_OTHER};
    if (!was_runnable) thread->state.running_share = 0;
}

/* Listing many states is slow. Unless a thread begins, ends or is called into Python, the list hardly ever changes. */
static void refresh_states(Observer *self, uint64_t now) {
    ThreadTable *threads = &self->threads;
    bool has_any_run = false, may_have_changed = !threads->count || !self->listed_ns;
    for (SampledThread *thread = threads->all; thread != threads->all + threads->count; thread++) {
        if (thread->ran_ns && !thread->is_ours) thread->is_ours = thread_is_ours(thread->tid);
        if (thread->is_ours) continue;
        has_any_run |= thread->ran_ns != 0;
        may_have_changed |= thread->is_new || thread->has_ended || (thread->ran_ns && !thread->state_count);
    }
    bool is_due = self->state_count <= FEW_THREADS || now - self->listed_ns > LIST_KEPT_NS ||
                  reader_states_can_move(self->reader);
    if (may_have_changed || (has_any_run && is_due)) match_states(self, now);
    else if (has_any_run) reader_update_gil_holders(self->reader, self->state_count);
}

static bool sampler_must_leave(void) { return thread_must_leave(&threads[SAMPLER_THREAD]); }

/* Only so many loops are read in one look, and fewer if a fork is waiting for it. The next goes on with the others. */
static void observe_awaits(Observer *self, uint64_t now) {
    size_t first = self->first_for_awaits, count = self->threads.count;
    uint64_t cost_ns = 0;
    bool may_read = true;
    for (size_t i = first; i < first + count; i++) {
        SampledThread *thread = &self->threads.all[i % count];
        if (!is_reported(thread)) continue;
        cost_ns += awaits_update(&thread->awaits, self->reader, &self->log, &self->stack, &thread->state,
                                 thread->wait.is_in_epoll, may_read, now);
        if (may_read && cost_ns >= (sampler_must_leave() ? READER_BRIEF_NS : AWAITS_COST_NS))
            may_read = false, self->first_for_awaits = (i + 1) % count;
    }
}

void observe_threads(Observer *self, uint64_t now, uint64_t interval_ns) {
    ThreadTable *threads = &self->threads;
    self->is_first_look = !threads->count;
    reader_stop_when(self->reader, sampler_must_leave);
    threads_update(threads, now);
    refresh_states(self, now);
    SampledThread *end = threads->all + threads->count;
    size_t still_count = 0;
    for (SampledThread *thread = threads->all; thread != end; thread++) {
        if (!is_reported(thread) || !thread->is_warm) continue;
        /* One that has not run can only have been woken, and be waiting for a core. */
        bool has_news = thread->ran_ns || thread->wait.kind == WAIT_FOR_CORE || !thread->has_stack;
        if (thread->tid == self->forker) recall_fork(self, thread, now, interval_ns);
        else if (has_news || still_count++ < MAX_STILL_THREADS) observe_thread(self, thread, now, interval_ns);
    }
    for (SampledThread *thread = threads->all; thread != end; thread++) {
        if (!is_reported(thread)) continue;
        thread->may_be_renamed |= thread->ran_ns != 0;
        if (thread->may_be_renamed && now >= thread->name_due_ns) read_name(self, thread, now);
        if (thread->has_ended) return_share(threads, thread, now, interval_ns);
        if (!thread->is_warm) continue;
        Wait wait = tell_gil_from_lock(self, thread, thread->wait);
        thread->state.wait = wait.kind;
        thread->state.subject_kind = wait.subject_kind;
        thread->state.subject = wait.subject;
    }
    /* Last, since it can take long, and the threads' own stacks should be of one instant. */
    observe_awaits(self, now);
    share_native_work(threads, &self->native_spell, now, interval_ns);
}

void observe_stacks_again(Observer *self, uint64_t now) {
    match_states(self, now);
    for (SampledThread *thread = self->threads.all; thread != self->threads.all + self->threads.count; thread++) {
        if (!is_reported(thread)) continue;
        read_stack(self, thread);
        awaits_forget_nodes(&thread->awaits);
        thread->recent = (RecentSightings){0};
        thread->name_hash = 0;
        read_name(self, thread, now);
    }
    observe_awaits(self, now);
}
