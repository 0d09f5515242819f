/* Shows the thread of an idle event loop as waiting in one of the loop's tasks. */
#ifndef FSPROF_AWAITS_H
#define FSPROF_AWAITS_H

#include "sample/sample_log.h"
#include "sample/waits.h"

/* Of one thread. */
typedef struct {
    bool has_loop;
    ReadLoop loop; /* as of the thread's latest stack */
    uint32_t stack_node, idle_node; /* that stack; and its frames down to the loop, if the loop may be idle */
    uint32_t epoll_node; /* the stack with which it was last blocked in epoll */

    uint16_t tasks;
    bool is_count_old, is_chain_old; /* the thread has run since they were read */
    uint64_t count_due_ns, chain_due_ns, turn_due_ns, turn;

    bool is_awaiting;
    uint32_t chain_node, chain_parent; /* the first is 0 if no chain could be told */
    ReadAwait chain;
    bool has_only_turned; /* at this look, the same tasks waited as before, and another may have got its turn */
} Awaits;

/* Straight after a stack of the thread was read and logged as `node`, below `parent`. */
void awaits_note_stack(Awaits *awaits, Reader *reader, SampleLog *log, const ReadThread *thread, ReadStack *stack,
                       uint32_t parent, uint32_t node);
/* At each look, once the thread's own state is known. `scratch` is overwritten. Returns the cost of what it read. */
uint64_t awaits_update(Awaits *awaits, Reader *reader, SampleLog *log, ReadStack *scratch, const StateBody *state,
                       bool is_in_epoll, bool may_read, uint64_t now);
void awaits_forget_nodes(Awaits *awaits);
/* The state to write for a thread whose own state is this. */
StateBody awaits_shown(const Awaits *awaits, StateBody state);

#endif
