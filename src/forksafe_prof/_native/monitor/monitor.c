/* The monitor thread. It has no thread state and never takes the GIL, so it works whatever the interpreter is doing. */
#include "monitor/monitor.h"

#include <poll.h>
#include <unistd.h>

#define TICK_NS (250 * MS_NS) /* how often it checks FSPROF_DIR, the config file and the connection */
#define REPAIR_NS (100 * MS_NS) /* a spool is repaired at the second look that finds it damaged */
#define FIRST_REFRESH_NS (1000 * MS_NS)
#define LONGEST_FLIGHT_PAUSE_NS (30000 * MS_NS)
#define LOCK_WAIT_NS (5 * MS_NS)
#define DEAF_NS (20 * MS_NS) /* how often it reads the socket if it cannot poll */

static Thread *const self = &threads[MONITOR_THREAD];
static uint64_t tick_ns, started_ns, refresh_ns, flight_pause_ns, flight_retry_ns, pipe_retry_ns;
static Descriptor wake_pipe[2] = {{.fd = -1}, {.fd = -1}}; /* ends a poll of the socket */
static bool is_polling;
static bool state_is_torn; /* in a child: the lock was held at the fork */

static bool has_pipe(void) { return descriptor_is_ours(&wake_pipe[0]) && descriptor_is_ours(&wake_pipe[1]); }

static void close_pipe(void) {
    descriptor_close(&wake_pipe[0]);
    descriptor_close(&wake_pipe[1]);
}

static bool ensure_pipe(void) {
    if (has_pipe()) return true;
    close_pipe();
    if (now_ns() < pipe_retry_ns) return false; /* each try pauses the program */
    pause_main_thread();
    int ends[2];
    bool is_made = small_pipe(ends, 1);
    if (is_made) {
        int failed = descriptor_adopt(&wake_pipe[0], ends[0]);
        is_made = (descriptor_adopt(&wake_pipe[1], ends[1]) | failed) == 0;
    }
    if (!is_made) pipe_retry_ns = now_ns() + TICK_NS;
    return is_made;
}

/* It checks both ends, because a write with no reader would raise SIGPIPE in the program. */
static void wake(Thread *thread) {
    if (!LOAD(is_polling)) futex_wake(&thread->wakeups);
    else if (has_pipe()) (void)!write(wake_pipe[1].fd, "", 1);
}

/* A child that was forked by a thread ends when its last thread does. Ours must not keep it alive. They are counted
 * twice: if one ended in between, a thread of the program's would be taken for it. */
static void leave_if_alone(unsigned own_threads) {
    if (!fork_main_thread_is_lost || !process_has_only(own_threads) || threads_count() != own_threads) return;
    captures_leave();
    sampling_end_flight();
    /* The last thread flushes C's streams, which the sampler could not: it has none of their descriptors. */
    if (thread_join(&threads[SAMPLER_THREAD], now_ns() + LOCK_WAIT_NS)) thread_dismiss(self);
    else tick_ns = now_ns() + DEAF_NS;
}

/* A blocked program would never try again for a ring, and it is the one whose past is wanted. */
static void retry_flight(void) {
    if (!fields_get(worker.python_problems, "lacks_ring").data) flight_pause_ns = flight_retry_ns = 0;
    else if (tick_ns >= flight_retry_ns) {
        if (flight_pause_ns) work_ask(true);
        flight_pause_ns = Py_MIN(2 * flight_pause_ns + TICK_NS, LONGEST_FLIGHT_PAUSE_NS);
        flight_retry_ns = tick_ns + flight_pause_ns;
    }
}

static void tick(void) {
    tick_ns = now_ns() + TICK_NS;
    captures_check_owners();
    if (captures_look(false) != HOME_UNUSABLE) client_connect();
    if (captures_check_own_spools()) tick_ns = now_ns() + REPAIR_NS;
    if (watch_config_has_changed()) work_ask(true);
    /* The program may rename itself, or import a library that we know, at any time. While it is being recorded that
     * matters at once. Otherwise Python looks each time that the process has doubled its age. */
    if (captures_are_open() || has_ring() || tick_ns >= refresh_ns) {
        refresh_ns = 2 * tick_ns - started_ns;
        work_ask(false);
    }
    retry_flight();
    leave_if_alone(threads_count());
}

/* Returns when to call it again. */
static uint64_t do_what_is_due(void) {
    if (now_ns() >= tick_ns) tick();
    else captures_reconsider();
    uint64_t due_ns = client_serve();
    captures_set_going();
    due_ns = Py_MIN(due_ns, captures_due_ns());
    uint64_t work_ns = work_advance();
    return Py_MIN(Py_MIN(due_ns, work_ns), tick_ns);
}

static void poll_until(struct pollfd fds[2], uint32_t wakeups, uint64_t due_ns) {
    uint64_t now = now_ns();
    struct timespec timeout = to_timespec(due_ns > now ? due_ns - now : 0);
    STORE(is_polling, true);
    bool is_refused = LOAD(self->wakeups) == wakeups && ppoll(fds, 2, &timeout, NULL) < 0 && errno != EINTR;
    STORE(is_polling, false);
    if (is_refused) futex_wait(&self->wakeups, wakeups, Py_MIN(due_ns, now + DEAF_NS));
}

static void run(void) {
    for (bool may_have_woken_by_pipe = false;;) {
        uint32_t wakeups = LOAD(self->wakeups);
        uint64_t due_ns = 0;
        struct pollfd fds[2] = {{.fd = -1, .events = POLLIN}, {.fd = -1, .events = POLLIN}};
        if (monitor_lock(now_ns() + LOCK_WAIT_NS)) {
            char bytes[64];
            if (may_have_woken_by_pipe && has_pipe()) (void)!read(wake_pipe[0].fd, bytes, sizeof bytes);
            if (LOAD(self->is_wanted)) due_ns = do_what_is_due();
            if (zmtp_descriptor() >= 0 && client_is_listening()) {
                if (ensure_pipe()) fds[0].fd = zmtp_descriptor(), fds[1].fd = wake_pipe[0].fd;
                else due_ns = Py_MIN(due_ns, now_ns() + DEAF_NS);
                if (zmtp_has_backlog()) fds[0].events |= POLLOUT;
            }
            monitor_unlock();
            pause_end();
        }
        if (thread_must_leave(self)) return;
        thread_set_busy(self, false);
        if (fds[0].fd >= 0) poll_until(fds, wakeups, due_ns);
        else futex_wait(&self->wakeups, wakeups, due_ns);
        may_have_woken_by_pipe = fds[1].revents;
        thread_set_busy(self, true);
    }
}

void monitor_set_tick(uint64_t due_ns) {
    tick_ns = started_ns = due_ns;
    refresh_ns = due_ns + FIRST_REFRESH_NS;
}

int monitor_start(void) {
    thread_wake(self); /* the last one may not have left yet */
    return thread_want(self);
}

/* Once it has been dismissed. */
void monitor_forget(void) {
    captures_forget(true);
    client_close(true);
    close_pipe();
    watch_home_again();
}

void monitor_reset_in_child(ForkFacts fork) {
    state_is_torn |= monitor_lock_reset_in_child();
    is_polling = client_is_registered = false;
}

/* What another thread was changing at the fork is abandoned, and leaks. */
void monitor_rebuild_in_child(void) {
    client_close(!state_is_torn);
    close_pipe();
    worker_forget(!state_is_torn);
    if (state_is_torn) {
        captures_forget(false);
        watch_home_again();
    }
    captures_rebuild_in_child();
    state_is_torn = false;
}

int monitor_setup(PyObject *module) {
    self->name = "fsprof-monitor";
    self->run = run;
    self->wake = wake;
    return 0;
}
