/* One sampler: it looks at the threads when a look is due, and writes what has changed since the last. */
#include "sample/sampler.h"

#include "sample/cores.h"
#include "sample/observe.h"
#include "sample/pace.h"
#include "sample/wakeups.h"

#include <sys/mman.h>
#include <unistd.h>

/* A look that is this late says nothing of the time before it: the process was stopped, or we got no core. */
#define GAP_NS (500 * MS_NS)
#define LONGEST_FORK_NS (5000 * MS_NS)
#define CORES_KEPT_NS (1000 * MS_NS)
#define WAKE_KEPT_NS (500 * MS_NS)
#define MOST_NOISE_NS 500000
#define CROWD_PER_CORE 8
#define SAME_SHARE (WHOLE_SHARE / 100)

struct Sampler {
    Pace pace;
    uint64_t looked_ns; /* the time before it is accounted for */
    uint64_t own_cpu_ns, cores_due_ns, new_tick_due_ns;
    uint32_t thread_number, wakeups_seen, millicores;
    bool has_looked;
    SamplingBody sampling; /* as last written */
    const char *fault;
    Observer observer;
    SampledThread threads[MAX_SAMPLED_THREADS];
    LogTables tables;
};

static Sampler *say_there_is_no_memory(SampleSink sink, uint64_t period_ns, uint64_t since_ns) {
    SamplingBody sampling = {.since_ns = since_ns, .period_ns = period_ns, .begins_anew = true};
    log_sampling(&(SampleLog){.sink = sink}, &sampling, "it had no memory left for the sampler");
    return NULL;
}

Sampler *sampler_new(SampleSink sink, uint64_t period_ns, uint64_t since_ns, uint64_t keep_ns) {
    Sampler *self =
        mmap(NULL, sizeof *self, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (self == MAP_FAILED) return say_there_is_no_memory(sink, period_ns, since_ns);
    madvise(self, sizeof *self, MADV_DONTFORK);
    madvise(self, sizeof *self, MADV_NOHUGEPAGE); /* few of its pages are ever touched */
    self->observer.reader = reader_new(getpid());
    if (!self->observer.reader) {
        munmap(self, sizeof *self);
        return say_there_is_no_memory(sink, period_ns, since_ns);
    }
    self->observer.log.sink = sink;
    self->observer.log.tables = &self->tables;
    self->observer.threads = (ThreadTable){.all = self->threads, .limit = MAX_SAMPLED_THREADS};
    self->looked_ns = since_ns;
    self->millicores = usable_millicores();
    bool is_in_crowd = wakeups_recent_forks() > CROWD_PER_CORE * Py_MAX(self->millicores / 1000, 1u);
    pace_begin(&self->pace, period_ns, keep_ns, is_in_crowd, now_ns());
    return self;
}

static bool is_near(uint32_t one, uint32_t other) {
    return !one == !other && (one > other ? one - other : other - one) <= SAME_SHARE;
}

static bool has_changed(const SampledThread *thread, const StateBody *new) {
    const StateBody *old = &thread->written;
    return !thread->is_written || new->node != old->node || new->flags != old->flags || new->wait != old->wait ||
           new->subject != old->subject || new->tasks != old->tasks ||
           !is_near(new->running_share, old->running_share) || !is_near(new->native_share, old->native_share);
}

/* Since when a thread's new state holds. Usually that is the look before, which is unbiased because looks come at
 * random times. After a long gap it would stretch a burst of work over the whole gap, so there the thread's clocks say
 * when the burst began, and then when it ended. */
static uint64_t time_of_change(const Sampler *self, SampledThread *thread, uint64_t now) {
    uint64_t interval_ns = now - self->looked_ns, period_ns = self->pace.period_ns;
    uint64_t runnable_ns = Py_MIN(thread->ran_ns + thread->queued_ns, interval_ns);
    bool is_runnable = thread->wait.kind == WAIT_FOR_CORE && !thread->has_ended;
    if (!self->pace.is_idle) return self->looked_ns + (thread->is_bursting && !is_runnable ? runnable_ns : 0);
    uint64_t length_ns = is_runnable ? runnable_ns + thread->unseen_ns : (interval_ns + period_ns) / 2;
    return now - Py_MIN(length_ns, interval_ns);
}

/* A burst too short to set off a timer is not seen. Its time goes to the next that is, so that many of them add up. */
static void follow_burst(const Sampler *self, SampledThread *thread, bool is_woken) {
    bool is_runnable = thread->wait.kind == WAIT_FOR_CORE, is_missed = self->pace.is_idle && !is_runnable;
    thread->is_bursting = is_runnable && (self->pace.is_idle || thread->is_bursting);
    bool is_spent = !is_missed || (is_woken && thread->ran_ns);
    thread->unseen_ns = is_spent ? 0 : Py_MIN(thread->unseen_ns + thread->ran_ns, self->pace.period_ns);
}

/* A thread that only leaves its wait for moments is found in it by every look, as a hung one is. Its clock tells.
 * A ring is not told: threads that poll would push its past out. */
static bool has_woken(const Sampler *self, const SampledThread *thread, const StateBody *state, uint64_t now) {
    if (self->observer.log.sink.begin_chunk) return false;
    bool is_blocked = state->node && state->wait != WAIT_FOR_CORE && state->wait != WAIT_FOR_GIL;
    return is_blocked && thread->ran_ns && !thread->is_new && now >= thread->wake_due_ns;
}

/* Returns whether any had changed. */
static bool write_states(Sampler *self, uint64_t now) {
    ThreadTable *threads = &self->observer.threads;
    bool has_any_changed = false;
    for (SampledThread *thread = threads->all; thread != threads->all + threads->count; thread++) {
        if (thread->has_ended || thread->is_ours) {
            if (!thread->is_written) continue;
            thread->state = (StateBody){.flags = STATE_HAS_ENDED};
        }
        StateBody state = awaits_shown(&thread->awaits, thread->state);
        bool is_change = has_changed(thread, &state), is_wake = has_woken(self, thread, &state, now);
        if (!is_change && !is_wake) continue;
        bool is_repeat = !thread->is_written && !thread->is_new && !thread->ran_ns;
        state.since_ns = is_repeat ? self->looked_ns : time_of_change(self, thread, now);
        thread->written = state;
        if (is_wake) state.flags |= STATE_HAS_WOKEN, thread->wake_due_ns = now + WAKE_KEPT_NS;
        log_state(&self->observer.log, thread->tid, &state);
        thread->is_written = !(state.flags & STATE_HAS_ENDED);
        /* Neither a wake nor a turn may keep the sampler from being idle. */
        has_any_changed |= is_change && !thread->awaits.has_only_turned;
    }
    return has_any_changed;
}

static void write_sampling(Sampler *self, uint64_t since_ns, bool begins_anew) {
    SamplingBody sampling = {.period_ns = self->pace.period_ns,
                             .millicores = self->millicores,
                             .slowed_by = self->pace.slowed_by,
                             .lacks = self->observer.threads.lacks};
    const char *fault = reader_fault(self->observer.reader);
    if (!begins_anew && fault == self->fault && !memcmp(&sampling, &self->sampling, sizeof sampling)) return;
    self->sampling = sampling;
    self->fault = fault;
    sampling.since_ns = since_ns;
    sampling.begins_anew = begins_anew;
    log_sampling(&self->observer.log, &sampling, fault);
}

/* What follows can be read without what came before. */
static void begin_anew(Sampler *self) {
    ThreadTable *threads = &self->observer.threads;
    log_begin_anew(&self->observer.log);
    write_sampling(self, self->looked_ns, true);
    for (size_t i = 0; i < threads->count; i++) threads->all[i].is_written = false;
}

static void write_all_again(Sampler *self, uint64_t now) {
    begin_anew(self);
    observe_stacks_again(&self->observer, now);
    write_states(self, now);
}

/* Even an empty chunk was too small. Trying again with as many would wipe out the ring's past. */
static void leave_out_newest_half(ThreadTable *threads) {
    threads->limit = Py_MAX(threads->count / 2, (size_t)1);
    threads->lacks |= LACKS_SOME_THREADS;
    for (size_t i = threads->limit; i < threads->count; i++) threads->all[i].has_ended = true;
}

static void sum_up(Sampler *self, Look *look, bool is_woken) {
    ThreadTable *threads = &self->observer.threads;
    for (SampledThread *thread = threads->all; thread != threads->all + threads->count; thread++) {
        if (thread->is_ours || thread->has_ended) continue;
        follow_burst(self, thread, is_woken);
        look->is_runnable |= thread->wait.kind == WAIT_FOR_CORE;
        /* A new thread's clocks count from its birth, which may be long before it was found. */
        if (!self->has_looked || (thread->is_new && thread->ran_ns + thread->queued_ns > look->interval_ns)) continue;
        look->ran_ns += thread->ran_ns;
        look->queued_ns += thread->queued_ns;
    }
    /* A process whose work is done by threads that come and go between two looks is not idle. */
    if (self->pace.is_idle && threads->strangers_ns > MOST_NOISE_NS) look->has_changed = true;
    uint64_t before_ns = self->own_cpu_ns;
    read_cpu_clock(CLOCK_THREAD_CPUTIME_ID, &self->own_cpu_ns);
    if (before_ns) look->own_ns = self->own_cpu_ns - before_ns;
}

/* False if some thread got no timer. */
static bool watch_threads(ThreadTable *threads) {
    bool are_all_watched = true;
    /* Timers may run short, so those that are likelier to run get theirs first. */
    for (int wanted = 2; wanted >= 0; wanted--) {
        for (SampledThread *thread = threads->all; thread != threads->all + threads->count; thread++) {
            int rank = thread->is_warm || thread == threads->all ? 2 : thread->is_python;
            if (rank == wanted && !thread->is_ours) are_all_watched &= wakeups_watch(thread->tid);
        }
    }
    return are_all_watched;
}

/* Returns whether the sampler thread has been replaced since the last call. */
static bool enter_thread(Sampler *self) {
    if (self->thread_number == proc_thread_number()) return false;
    self->thread_number = proc_thread_number();
    reader_enter_thread(self->observer.reader, proc_keeps_descriptors());
    self->own_cpu_ns = 0;
    return true;
}

static void look_now(Sampler *self, uint64_t now, bool is_woken, uint32_t slowdown) {
    Observer *observer = &self->observer;
    SampleLog *log = &observer->log;
    uint64_t late_ns = now - Py_MIN(self->pace.due_ns, now);
    Look look = {.at_ns = now, .late_ns = late_ns, .slowdown = slowdown};
    if (enter_thread(self)) look.late_ns = 0;
    if (now >= self->cores_due_ns && !self->pace.is_idle) {
        self->millicores = usable_millicores();
        self->cores_due_ns = now + CORES_KEPT_NS;
    }
    bool follows_gap = late_ns > (observer->forker ? LONGEST_FORK_NS : GAP_NS);
    if (follows_gap) self->looked_ns = now - Py_MIN(self->pace.period_ns, GAP_NS);
    self->looked_ns = Py_MIN(self->looked_ns, now - 1);
    look.interval_ns = now - self->looked_ns;
    log->written_bytes = 0;
    observer->threads.was_idle = self->pace.is_idle;

    if (log->sink.begin_chunk && now >= self->new_tick_due_ns) {
        /* The ring puts its own rows in our chunk, and only an append of ours can find it full and begin the next. */
        log->tick = NULL;
        self->new_tick_due_ns = now + Py_MAX(self->pace.keep_ns / 256, 1000 * MS_NS);
    }
    if (!self->has_looked) begin_anew(self);
    bool starts_again = self->has_looked && (follows_gap || log->has_failed || log_has_defined_too_much(log));
    observe_threads(observer, now, look.interval_ns);
    if (starts_again) write_all_again(self, now);
    else look.has_changed = write_states(self, now);
    sum_up(self, &look, is_woken);
    if (self->has_looked) look.written_bytes = log->written_bytes + (log->tick ? 0 : 32);
    bool was_idle = self->pace.is_idle;
    Pace next = self->pace;
    pace_after_look(&next, &look);
    log_tick(log, now, next.due_ns);
    /* A capture's sink that has failed would fail again now, so it is tried at the next look. */
    if (log->has_failed && (log->is_full || log->sink.begin_chunk)) {
        write_all_again(self, now);
        log_tick(log, now, next.due_ns);
        if (log->has_failed && (log->is_full || log->sink.begin_chunk)) leave_out_newest_half(&observer->threads);
    }
    self->pace = next;
    write_sampling(self, now, false);
    log_tick(log, now, next.due_ns);
    threads_drop_ended(&observer->threads);
    if (next.is_idle && (!was_idle || is_woken || look.ran_ns))
        self->pace.lacks_timers = !watch_threads(&observer->threads);
    self->looked_ns = now;
    self->has_looked = true;
}

uint64_t sampler_run(Sampler *self) {
    uint64_t now = now_ns();
    bool is_woken = self->pace.is_idle && self->wakeups_seen != wakeups_count();
    self->wakeups_seen = wakeups_count();
    const SampleSink *sink = &self->observer.log.sink;
    uint32_t slowdown = sink->slowdown ? sink->slowdown(sink->context) : 1;
    if (is_woken || now >= self->pace.due_ns) look_now(self, now, is_woken, slowdown);
    self->observer.forker = 0;
    return pace_follow_budget(&self->pace, slowdown, now);
}

void sampler_note_fork(Sampler *self, uint32_t forker) {
    if (!self->has_looked) return;
    enter_thread(self);
    observe_forker(&self->observer, forker, now_ns());
}

void sampler_end(Sampler *self, uint64_t end_ns) {
    ThreadTable *threads = &self->observer.threads;
    uint64_t now = now_ns(), until_ns = Py_MIN(now, end_ns);
    if (self->has_looked && until_ns > self->looked_ns && until_ns < self->pace.due_ns + GAP_NS)
        log_tick(&self->observer.log, until_ns, until_ns);
    for (size_t i = 0; i < threads->count; i++) {
        thread_close_files(&threads->all[i]);
        wakeups_forget(threads->all[i].tid);
    }
    reader_free(self->observer.reader);
    munmap(self, sizeof *self);
}
