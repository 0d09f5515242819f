/* The one reader of CPython's threads and stacks. It only copies memory, in a way that cannot fault, so it needs no
 * GIL, stops no thread, and can be pointed at another process. One thread at a time uses a Reader. */
#ifndef FSPROF_READER_H
#define FSPROF_READER_H

#include "native.h"

#define READER_MAX_FRAMES 256
#define READER_MAX_NAME_BYTES 256 /* of a module; a sample keeps no more of any name */

typedef struct Reader Reader;

/* UTF-8, not terminated. It lasts until the reader's next call. */
typedef struct {
    const char *data;
    uint32_t size;
} ReadText;

typedef struct {
    uintptr_t state; /* the address of its PyThreadState. A thread has one in each interpreter that it has entered. */
    uint64_t id; /* with `interpreter`, never used for another thread */
    int64_t interpreter; /* 0 is the main one */
    uint32_t thread; /* the kernel's id */
    bool holds_gil;
    uintptr_t gil, gil_end; /* a thread that waits for its interpreter's GIL waits on a futex in this range */
    uintptr_t interpreter_state; /* the address of its PyInterpreterState */
} ReadThread;

typedef struct {
    uint64_t key; /* the same for the same function, and never used for another by this reader */
    uint32_t first_line;
    ReadText name, file;
} ReadFunction;

typedef struct {
    const ReadFunction *function;
    uint32_t line;
    uintptr_t address; /* where it was */
    uintptr_t first_local; /* as the same copy had it; 0 if that did not */
} ReadFrame;

typedef struct {
    uint32_t count;
    uint32_t cut_at, cut; /* `cut` frames are left out before frames[cut_at] */
    bool is_torn; /* it changed while it was read, so its outer frames may be missing, or from a later stack */
    const ReadFunction *modules; /* NULL; or for each frame, the torch module that it calls, if that has a name */
    ReadFrame frames[READER_MAX_FRAMES]; /* outermost first */
} ReadStack;

/* Its memory is one mapping of fixed size, which a child does not inherit. NULL if there is no memory. */
Reader *reader_new(pid_t pid);
void reader_free(Reader *reader);
bool reader_is_filtered(void); /* by seccomp, so that reading this process takes two descriptors */
/* NULL if it can read; else the reason, for users. */
const char *reader_fault(const Reader *reader);
/* Call it on each OS thread before that uses the reader. With `keeps_descriptors`, the thread has a descriptor table of
 * its own, which ends with it, so the reader may leave descriptors open between calls. */
void reader_enter_thread(Reader *reader, bool keeps_descriptors);
/* In its place, inside fork(), while no thread of the main interpreter can move. From then on the reader follows
 * pointers directly, with no descriptor, and leaves the other interpreters out. */
void reader_enter_fork(Reader *reader);

/* The threads of every interpreter, oldest first. The array lasts until the next call of this function. */
const ReadThread *reader_threads(Reader *reader, size_t *count);
/* Whether a state in that array, or one that it leaves out, can pass to another thread at any time. */
bool reader_states_can_move(const Reader *reader);
/* Brings only `holds_gil` in that array up to date, which is much quicker with many threads. */
void reader_update_gil_holders(Reader *reader, size_t count);
/* False if the thread has gone. A thread with no Python frames has a count of 0. */
bool reader_stack(Reader *reader, const ReadThread *thread, ReadStack *stack);
/* Sets `modules` in the stack that was just read. They last until the next call of this function. False if some are
 * left for a later stack, since finding them takes long. It must not be used after `reader_enter_fork`. */
bool reader_name_modules(Reader *reader, ReadStack *stack, uint64_t now);
/* Its name in `threading`; empty if it has none. */
ReadText reader_thread_name(Reader *reader, const ReadThread *thread);

bool text_ends_with(ReadText text, const char *ending);

/* An asyncio loop or a gevent hub. Its *tasks* are asyncio's tasks, or greenlets. */
typedef struct {
    ReadThread thread;
    uintptr_t address, main; /* `main` is what it is run for, or 0 */
    uint32_t idle_depth; /* if the stack is that of an idle loop, how many frames lead down to the loop; else 0 */
    bool waits_in_c; /* it has no frames, so the stack does not prove it idle */
    bool is_gevent, is_in_greenlet; /* the second if a greenlet other than the hub is running */
} ReadLoop;

typedef enum {
    AWAITS_UNKNOWN,
    AWAITS_TIMER,
    AWAITS_SOCKET,
    AWAITS_PIPE,
    AWAITS_CHILD,
    AWAITS_LOCK, /* or a queue, an event, or another thread */
    AWAITS_TASKS,
} AwaitCause;

typedef struct {
    AwaitCause cause;
    uint32_t pid; /* of the child, or 0 */
    bool has_others; /* another turn could give another chain */
    uint64_t digest; /* the same for every turn, while the tasks wait where they do */
    uint64_t cost_ns; /* an estimate, from how much was copied */
} ReadAwait;

/* The loop that the thread runs, given the stack that was just read, which stays valid. False if it has none. */
bool reader_loop(Reader *reader, const ReadThread *thread, const ReadStack *stack, ReadLoop *loop);
uint32_t reader_count_tasks(Reader *reader, const ReadLoop *loop, uint64_t *cost_ns); /* unfinished; 0 if unknown */
/* A chain that an idle loop waits on; false if none can be told. Successive turns share fairly between several. */
bool reader_awaited(Reader *reader, const ReadLoop *loop, uint64_t turn, ReadStack *stack, ReadAwait *found);
/* Visits the suspended tasks. The visitor must not use the reader. False if there were too many to visit them all,
 * counting those of earlier calls: a reader has one allowance for all its loops. */
typedef void (*TaskVisitor)(void *context, ReadText name, const ReadStack *stack);
bool reader_each_task(Reader *reader, const ReadLoop *loop, TaskVisitor visit, void *context);
/* Reading many tasks or modules can take longer than a fork waits for our threads. So once a call has cost
 * `READER_BRIEF_NS`, it keeps asking `must_stop`, and ends as if it had run out of time. */
#define READER_BRIEF_NS (5 * MS_NS)
void reader_stop_when(Reader *reader, bool (*must_stop)(void));
bool reader_was_stopped(const Reader *reader); /* in the latest of the three calls above */
/* Nothing lists a process's greenlets. This is 0, or a dict from each thread's ident to a set of weak references. */
extern uintptr_t reader_spawned_greenlets;

int reader_setup(PyObject *module);
void reader_reset_in_child(ForkFacts fork);

#endif
