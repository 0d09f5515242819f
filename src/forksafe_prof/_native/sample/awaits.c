/* Reading a loop's tasks takes longer the more there are. So each reading stands for a multiple of what it cost, and a
 * loop with many tasks is in effect sampled at a lower rate. */
#include "sample/awaits.h"

#define CHAIN_KEPT 50 /* times its cost */
#define COUNT_KEPT 200
#define STILL_CHAIN_KEPT 5000 /* while the thread stands still, and its tasks only take turns */
#define MOST_EXACT_COUNT 20
#define SMALL_COST_NS (MS_NS / 2)

static const ReadFunction await_function = {.key = 1, .name = {"(await)", 7}};

void awaits_note_stack(Awaits *self, Reader *reader, SampleLog *log, const ReadThread *thread, ReadStack *stack,
                       uint32_t parent, uint32_t node) {
    self->has_loop = reader_loop(reader, thread, stack, &self->loop);
    self->is_count_old = self->is_chain_old = true;
    self->stack_node = node;
    self->idle_node = 0;
    if (!self->has_loop || !self->loop.idle_depth) return;
    uint32_t count = stack->count;
    stack->count = self->loop.idle_depth;
    self->idle_node = log_stack(log, parent, stack);
    stack->count = count;
}

/* To one digit, so that a count which wavers does not begin a new slice at each look. */
static uint16_t rounded(uint32_t count) {
    uint32_t unit = 1;
    while (count > MOST_EXACT_COUNT && count >= 10 * unit) unit *= 10;
    return (uint16_t)Py_MIN((count + unit / 2) / unit * unit, 60000u);
}

static uint64_t update_count(Awaits *self, Reader *reader, uint64_t now) {
    if (!self->is_count_old || now < self->count_due_ns) return 0;
    uint64_t cost_ns;
    uint32_t count = reader_count_tasks(reader, &self->loop, &cost_ns);
    self->is_count_old = reader_was_stopped(reader);
    if (!self->is_count_old) self->tasks = rounded(count);
    self->count_due_ns = self->tasks > MOST_EXACT_COUNT || cost_ns > SMALL_COST_NS ? now + COUNT_KEPT * cost_ns : 0;
    return cost_ns;
}

static uint64_t update_chain(Awaits *self, Reader *reader, SampleLog *log, ReadStack *stack, bool may_read,
                             uint64_t now) {
    bool is_turn = !self->is_chain_old;
    bool is_due = is_turn ? self->chain.has_others && now >= self->turn_due_ns : now >= self->chain_due_ns;
    if (self->chain_parent == self->idle_node && !is_due) return 0;
    if (!may_read) { /* a chain that is overdue is not shown, unless it only stays for another turn */
        if (!is_turn || self->chain_parent != self->idle_node) self->chain_node = 0;
        return 0;
    }
    uint64_t digest = self->chain.digest;
    self->chain_node = 0;
    self->chain_parent = self->idle_node;
    if (reader_awaited(reader, &self->loop, self->turn++, stack, &self->chain))
        self->chain_node = log_stack(log, log_frame(log, self->idle_node, &await_function), stack);
    self->has_only_turned = self->is_awaiting && self->chain.digest == digest;
    self->is_chain_old = reader_was_stopped(reader);
    self->chain_due_ns = now + CHAIN_KEPT * self->chain.cost_ns;
    /* The first turn after the thread has run includes listing the tasks, which later ones need not do. */
    self->turn_due_ns = is_turn && self->chain.cost_ns > SMALL_COST_NS ? now + STILL_CHAIN_KEPT * self->chain.cost_ns
                                                                       : self->chain_due_ns;
    return self->chain.cost_ns;
}

uint64_t awaits_update(Awaits *self, Reader *reader, SampleLog *log, ReadStack *scratch, const StateBody *state,
                       bool is_in_epoll, bool may_read, uint64_t now) {
    self->has_only_turned = false;
    bool is_idle = self->has_loop && self->idle_node && state->node == self->stack_node && !state->running_share;
    if (is_idle && self->loop.waits_in_c) { /* its stack is the same when it runs, so the kernel has to tell */
        if (is_in_epoll) self->epoll_node = state->node;
        is_idle = state->node == self->epoll_node &&
                  (is_in_epoll || state->wait == WAIT_FOR_CORE || state->wait == WAIT_FOR_GIL);
    }
    uint64_t cost_ns = is_idle ? update_chain(self, reader, log, scratch, may_read, now) : 0;
    self->is_awaiting = is_idle && self->chain_node;
    return cost_ns + (self->has_loop && may_read ? update_count(self, reader, now) : 0);
}

void awaits_forget_nodes(Awaits *self) { self->epoll_node = self->chain_node = self->chain_parent = 0; }

StateBody awaits_shown(const Awaits *self, StateBody state) {
    static const uint8_t waits[] = {
        [AWAITS_TIMER] = WAIT_FOR_SLEEP, [AWAITS_SOCKET] = WAIT_FOR_SOCKET, [AWAITS_PIPE] = WAIT_FOR_PIPE,
        [AWAITS_CHILD] = WAIT_FOR_CHILD, [AWAITS_LOCK] = WAIT_FOR_LOCK,     [AWAITS_TASKS] = WAIT_FOR_LOCK,
    };
    if (!self->has_loop || state.flags & STATE_HAS_ENDED) return state;
    state.tasks = self->tasks;
    if (!self->is_awaiting) return state;
    state.node = self->chain_node;
    /* The loop has been woken, and the task's wait now goes on for these reasons. */
    if (state.wait == WAIT_FOR_CORE || state.wait == WAIT_FOR_GIL || self->chain.cause == AWAITS_UNKNOWN) return state;
    if (state.wait != waits[self->chain.cause]) state.subject_kind = SUBJECT_NONE, state.subject = 0;
    if (self->chain.pid) state.subject_kind = SUBJECT_PROCESS, state.subject = self->chain.pid;
    state.wait = waits[self->chain.cause];
    return state;
}
