/* How the sampler thread waits, and what ends the wait.
 *
 * An idle process is seldom looked at, so each of its threads gets a timer on its own CPU clock. (One on the process's
 * clock would make the program's time.process_time() coarse.) A timer can only send a signal. Ours go to the sampler
 * thread alone, which keeps the signal blocked and takes it with sigtimedwait, so there is no handler. That call would
 * also take the same signal if it were sent to the whole process. So it is the one that libc reserves for its own timer
 * thread: no program can use it, and libc sends it only to single threads. */
#include "sample/wakeups.h"

#include "runtime/runtime.h"
#include "sample/proc.h"
#include "sample/sampler.h"

#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TIMER_SIGNAL 32
#define MAX_WATCHES 1024
#define FEW_WATCHES 8
#define UNKNOWN_LIMIT SIZE_MAX
#define SHORTEST_SLICE_NS 100000
#define FORK_PAUSE_NS (1000 * MS_NS)
#define NO_TIMER (-1)

typedef struct {
    uint32_t tid;
    int timer;
    bool is_set;
} Watch;

static const uint64_t signal_mask = 1ULL << (TIMER_SIGNAL - 1);
static Watch watches[MAX_WATCHES];
static size_t watch_count, watch_limit = UNKNOWN_LIMIT;
static uint32_t fired_count;
static uint32_t recent_forks; /* each ends the sampler thread, and a child inherits the count */
static uint64_t ended_ns;
/* `sampler_wake` sets this timer off. Unlike a thread's id, a timer's is not soon reused, so a late call cannot signal
 * a thread of the program. While there is none, the sampler thread waits on the futex. */
static int wake_timer = NO_TIMER;

/* With no free core, a thread that wakes is let in when the running one's slice ends, which the kernel tends to notice
 * in a system call. Samples would favour those calls. From Linux 6.12, a thread with a shorter slice mostly gets in
 * at once. */
static void ask_for_short_slice(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t slice_ns, deadline_ns, period_ns;
    } attributes = {0};
    if (prctl(PR_GET_SECCOMP) != 0) return; /* a filter may kill the process for these calls */
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0)) return;
    if (attributes.policy != SCHED_OTHER && attributes.policy != SCHED_BATCH) return;
    attributes.policy = SCHED_OTHER; /* a batch thread never gets in at once */
    attributes.slice_ns = SHORTEST_SLICE_NS;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
}

void sampler_thread_begin(void) {
    fired_count++;
    syscall(SYS_rt_sigprocmask, SIG_BLOCK, &signal_mask, NULL, sizeof signal_mask); /* libc's own call leaves it out */
    proc_enter_thread();
    /* With slack, our timer would go off together with the program's, and we would see threads just as they wake. */
    prctl(PR_SET_TIMERSLACK, 1);
    ask_for_short_slice();
}

static void forget_timers(void) {
    STORE(wake_timer, NO_TIMER);
    watch_count = 0;
    watch_limit = UNKNOWN_LIMIT;
}

uint32_t wakeups_recent_forks(void) { return now_ns() - ended_ns < FORK_PAUSE_NS ? recent_forks : 0; }

void sampler_thread_end(void) {
    recent_forks = wakeups_recent_forks() + 1;
    ended_ns = now_ns();
    for (size_t i = 0; i < watch_count; i++) syscall(SYS_timer_delete, watches[i].timer);
    if (wake_timer != NO_TIMER) syscall(SYS_timer_delete, wake_timer);
    forget_timers();
    proc_leave_thread();
}

void sampler_reset_in_child(ForkFacts fork) { /* timers are not inherited */
    forget_timers();
    proc_leave_thread();
}

static int new_timer(clockid_t clock, uint32_t tid) {
    struct sigevent event = {
        .sigev_notify = SIGEV_THREAD_ID, .sigev_signo = TIMER_SIGNAL, .sigev_value.sival_int = (int)tid};
    event._sigev_un._tid = (pid_t)proc_own_tid();
    int timer;
    return syscall(SYS_timer_create, clock, &event, &timer) ? NO_TIMER : timer;
}

static bool set_off_soonest(int timer) {
    return syscall(SYS_timer_settime, timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1}, NULL) == 0;
}

/* Each timer uses up one of the signals that may be queued for this user's processes. Most are left to them. */
static size_t find_watch_limit(void) {
    char text[2048];
    const char *row = task_read(proc_own_tid(), "status", NULL, text, sizeof text) ? strstr(text, "SigQ:") : NULL;
    unsigned long long used, most;
    if (!row || sscanf(row, "SigQ: %llu/%llu", &used, &most) != 2) return FEW_WATCHES;
    return used >= most / 4 ? 0 : (size_t)Py_MIN((most / 4 - used) / 4, (unsigned long long)MAX_WATCHES);
}

static Watch *find_watch(uint32_t tid) {
    static size_t last; /* threads come in the same order each time */
    for (size_t i = 1; i <= watch_count; i++) {
        size_t place = (last + i) % watch_count;
        if (watches[place].tid == tid) return &watches[last = place];
    }
    return NULL;
}

static Watch *add_watch(uint32_t tid) {
    if (watch_limit == UNKNOWN_LIMIT) watch_limit = find_watch_limit();
    if (watch_count >= watch_limit) return NULL;
    if (wake_timer == NO_TIMER) STORE(wake_timer, new_timer(CLOCK_MONOTONIC, 0));
    int timer = wake_timer == NO_TIMER ? NO_TIMER : new_timer(task_cpu_clock(tid), tid);
    if (timer == NO_TIMER) return NULL;
    watches[watch_count] = (Watch){tid, timer, false};
    return &watches[watch_count++];
}

bool wakeups_watch(uint32_t tid) {
    Watch *watch = find_watch(tid);
    if (!watch) watch = add_watch(tid);
    if (watch && !watch->is_set) watch->is_set = set_off_soonest(watch->timer);
    return watch;
}

void wakeups_forget(uint32_t tid) {
    Watch *watch = find_watch(tid);
    if (!watch) return;
    syscall(SYS_timer_delete, watch->timer);
    *watch = watches[--watch_count];
    fired_count++; /* another sampler may have been relying on it */
}

uint32_t wakeups_count(void) { return fired_count; }

void sampler_wait(uint32_t *word, uint32_t seen, uint64_t deadline_ns) {
    if (wake_timer == NO_TIMER) return futex_wait(word, seen, deadline_ns);
    /* A waker changes the word and then reads `wake_timer`; we stored that, and now read the word. So either we see its
     * change, or it sets the timer off. */
    uint64_t now = now_ns();
    if (LOAD(*word) != seen || now >= deadline_ns) return;
    struct timespec timeout = to_timespec(deadline_ns - now);
    siginfo_t info;
    if (syscall(SYS_rt_sigtimedwait, &signal_mask, &info, &timeout, sizeof signal_mask) != TIMER_SIGNAL) {
        if (errno != EAGAIN && errno != EINTR) futex_wait(word, seen, deadline_ns); /* a sandbox refuses it */
        return;
    }
    Watch *watch = info.si_code == SI_TIMER ? find_watch((uint32_t)info.si_value.sival_int) : NULL;
    if (!watch) return;
    watch->is_set = false;
    fired_count++;
}

void sampler_wake(uint32_t *word) {
    int saved_errno = errno, timer = LOAD(wake_timer);
    if (timer != NO_TIMER) set_off_soonest(timer);
    futex_wake(word);
    errno = saved_errno;
}
