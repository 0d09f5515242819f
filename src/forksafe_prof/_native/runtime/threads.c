/* Starts our threads, stops them for each fork, and starts them again.
 *
 * There is no lock that a fork could leave held. A starter takes the thread's place and then looks for a fork; a fork
 * counts itself and then looks at the place. So when two arrive together, at least one sees the other.
 * tests/worker/fork/interleavings runs this very file under a controlled scheduler. */
#include "runtime/threads.h"

/* Forks from several threads can overlap without end, and our threads would then never run. Once they have been stopped
 * for this long, a new fork first lets them do what is due. */
#define TURN_NS (20 * MS_NS)
#define PREDECESSOR_NS (1000 * MS_NS)

Thread threads[THREAD_COUNT];
uint32_t threads_forker;

static uint32_t halts; /* forks under way */
static __thread uint32_t own_halts;
static uint64_t halted_ns;

#define FOR_EACH(thread) for (Thread *thread = threads; thread < threads + THREAD_COUNT; thread++)

bool thread_must_leave(const Thread *thread) { return !LOAD(thread->is_wanted) || LOAD(halts); }

void thread_set_busy(Thread *thread, bool is_busy) { STORE(thread->busy_ns, is_busy ? now_ns() : 0); }

void thread_wake(Thread *thread) {
    ADD(thread->wakeups, 1);
    if (!LOAD(thread->is_taken)) return;
    if (thread->wake) thread->wake(thread);
    else futex_wake(&thread->wakeups);
}

static void release(Thread *thread) {
    STORE(thread->is_taken, 0);
    futex_wake(&thread->is_taken);
}

/* True if the caller has the place and the thread should run. Whoever finds the place taken can rely on its holder,
 * which comes here again after each release. */
static bool take_if_needed(Thread *thread) {
    while (!thread_must_leave(thread) && SWAP_IF(thread->is_taken, 0, 1)) {
        if (!thread_must_leave(thread)) return true;
        release(thread);
    }
    return false;
}

/* The kernel counts a thread for a little while after it has given up its place; so does Python's fork warning. */
static bool last_has_gone(Thread *thread) {
    uint32_t id = LOAD(thread->id);
    if (id && os_thread_exists(id)) return false;
    if (id) SWAP_IF(thread->id, id, 0); /* a thread of the program may get that id next */
    return true;
}

static void run_in_place(Thread *thread, void (*run)(void)) {
    STORE(thread->key, thread_key());
    thread_set_busy(thread, true);
    run();
    thread_set_busy(thread, false);
    STORE(thread->key, 0);
    release(thread);
}

static void *thread_main(void *argument) {
    Thread *thread = argument;
    os_thread_set_name(thread->name);
    /* A fork waits for one id only. */
    uint64_t deadline_ns = now_ns() + PREDECESSOR_NS;
    for (unsigned tries = 0; !last_has_gone(thread) && now_ns() < deadline_ns;) os_thread_pause(tries++);
    STORE(thread->id, thread_id());
    do run_in_place(thread, thread->run);
    while (take_if_needed(thread));
    return NULL;
}

static int start_if_needed(Thread *thread) {
    int code = take_if_needed(thread) ? os_thread_create(thread_main, thread) : 0;
    if (code) release(thread);
    return code;
}

int thread_want(Thread *thread) {
    STORE(thread->is_wanted, true);
    return start_if_needed(thread);
}

void thread_dismiss(Thread *thread) {
    STORE(thread->is_wanted, false);
    thread_wake(thread);
}

/* Runs `run` on the calling thread in the place of `thread`, so that a fork waits for it in the same way. It does
 * nothing if the place is taken or a fork is under way. */
void thread_stand_in(Thread *thread, void (*run)(void)) {
    if (!SWAP_IF(thread->is_taken, 0, 1)) return;
    if (LOAD(halts)) release(thread);
    else run_in_place(thread, run);
    start_if_needed(thread);
}

/* Never call it for a thread that is still wanted, or while holding anything that the thread may need. */
bool thread_join(Thread *thread, uint64_t deadline_ns) {
    if (LOAD(thread->key) == thread_key()) return LOAD(thread->id) != thread_id(); /* it cannot wait for itself */
    for (unsigned tries = 0;;) {
        bool is_taken = LOAD(thread->is_taken);
        if (!is_taken && last_has_gone(thread) && !LOAD(thread->is_taken)) return true;
        if (now_ns() >= deadline_ns) return false;
        if (is_taken) futex_wait(&thread->is_taken, 1, deadline_ns);
        else os_thread_pause(tries++);
    }
}

bool thread_is_ours(uint32_t id) {
    FOR_EACH(thread) {
        if (LOAD(thread->id) == id) return true;
    }
    return false;
}

/* The monitor calls it at each tick, which also forgets the ids of those that have gone. */
unsigned threads_count(void) {
    unsigned count = 0;
    FOR_EACH(thread) count += !last_has_gone(thread);
    return count;
}

int threads_resume(void) {
    int failure = 0;
    FOR_EACH(thread) {
        int code = start_if_needed(thread);
        if (code) failure = code;
    }
    return failure;
}

static void give_threads_a_turn(uint64_t deadline_ns) {
    uint64_t now = now_ns(), since_ns = LOAD(halted_ns);
    if (LOAD(halts)) {
        if (own_halts || now < since_ns + TURN_NS) return;
        uint64_t until_ns = now / 2 + deadline_ns / 2;
        for (uint32_t seen; (seen = LOAD(halts)) && LOAD(halted_ns) == since_ns && now_ns() < until_ns;)
            futex_wait(&halts, seen, until_ns);
        threads_resume();
    }
    STORE(halted_ns, now_ns());
}

/* It is still in the very call that an earlier fork gave up on, and has been for longer than this fork would wait. */
static bool is_stuck(Thread *thread, uint64_t began_ns, uint64_t deadline_ns) {
    uint64_t busy_ns = LOAD(thread->busy_ns);
    return busy_ns && busy_ns == LOAD(thread->given_up_ns) && busy_ns + deadline_ns < 2 * began_ns;
}

/* Signals every thread, then waits for them all to go. False if one was still there at the deadline.
 * Follow it with `threads_reopen`, either way. */
bool threads_halt(uint64_t deadline_ns) {
    uint64_t began_ns = now_ns();
    give_threads_a_turn(deadline_ns);
    own_halts++;
    __atomic_store_n(&threads_forker, thread_id(), __ATOMIC_RELAXED);
    ADD(halts, 1);
    FOR_EACH(thread) thread_wake(thread);
    bool is_in_time = true;
    FOR_EACH(thread) {
        if (thread_join(thread, is_stuck(thread, began_ns, deadline_ns) ? 0 : deadline_ns)) continue;
        STORE(thread->given_up_ns, LOAD(thread->busy_ns));
        is_in_time = false;
    }
    return is_in_time;
}

/* Threads may start again, though none is started here. */
void threads_reopen(void) {
    if (!own_halts) return; /* an exception cut the fork's first hook short */
    own_halts--;
    ADD(halts, -1);
    futex_wake(&halts);
}

/* Joins nothing: the parent's threads do not exist in the child. If the forker was in a place, it still is. */
void threads_reset_in_child(ForkFacts fork) {
    halts = own_halts = 0;
    FOR_EACH(thread) {
        bool is_forker = thread->key == thread_key();
        *thread = (Thread){thread->name, thread->run, thread->wake, .is_taken = is_forker,
                           .key = is_forker ? thread->key : 0};
    }
}
