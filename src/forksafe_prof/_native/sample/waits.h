/* Why a thread is not running. */
#ifndef FSPROF_WAITS_H
#define FSPROF_WAITS_H

#include "record/format.h"
#include "sample/proc.h"

typedef struct {
    uint8_t kind; /* WAIT_FOR_CORE if it is runnable, whether or not it has a core. A wait for the GIL is a
                     WAIT_FOR_LOCK. */
    uint8_t subject_kind;
    uint64_t subject;
    bool is_in_epoll;
} Wait;

typedef struct {
    uint64_t number, args[4];
} BlockedCall;

typedef enum {
    TASK_UNKNOWN,
    TASK_RUNNABLE,
    TASK_IN_CALL,
    TASK_BLOCKED /* in what, the kernel did not say */
} TaskState;

/* The first is quick, so that it can stand for the same instant as a stack. The second is for a blocked thread. */
TaskState task_state(uint32_t tid, TaskFile *kept, BlockedCall *call);
Wait explain_wait(uint32_t tid, TaskState state, const BlockedCall *call, bool is_in_event_loop);

/* descriptor_waits.c. `address` is that of the call's own argument. */
Wait wait_on_descriptor(uint32_t tid, uint64_t fd);
Wait wait_in_poll(uint32_t tid, uint64_t address, uint64_t count);
Wait wait_in_select(uint32_t tid, uint64_t count, const uint64_t addresses[2]);
Wait wait_in_epoll(uint32_t tid, uint64_t fd, bool is_in_event_loop, bool has_timeout);

#endif
