/* The sampler thread, which exists only while there is a capture or a ring to feed.
 *
 * It is apart from the monitor because it opens files in /proc all the time, and so must have a descriptor table of its
 * own. The monitor cannot: its socket has to outlive it at each fork, and the config thread inherits its table.
 *
 * A feed is handed over by one atomic exchange, and belongs to this thread from then on. So no lock is needed. */
#include "sample/sample.h"
#include "sample/sampler.h"
#include "sample/turn.h"

#define FLIGHT_PERIOD_NS (100 * MS_NS)

enum { CAPTURE, FLIGHT, KINDS };

typedef struct {
    Sampler *sampler; /* NULL until it is first run, and if it takes no samples */
    uint64_t period_ns, since_ns;
    bool has_begun;
    RingFile *ring;
    uint64_t keep_ns;
    SegmentWriter writer;
    uint32_t number; /* among captures */
    size_t facts_size;
    char texts[]; /* a capture's process record, and then the prefix of its paths */
} Feed;

static Thread *const self = &threads[SAMPLER_THREAD];
static Feed no_feed; /* offered to end the present one */
static Feed *offered[KINDS], *feeds[KINDS];
static uint32_t captures_begun, captures_to_end, captures_ended; /* counts of feeds */
static uint32_t capture_in_spool; /* the number of the latest */

/* What its sampler and its segment mapped is not inherited, so a child frees a feed with this alone. */
static void free_feed(Feed *feed, bool is_inherited) {
    if (!feed || feed == &no_feed) return;
    if (!is_inherited) writer_close(&feed->writer);
    if (feed->ring && !is_inherited) ring_file_release(feed->ring);
    if (feed->writer.control) {
        control_release(feed->writer.control);
        ADD(captures_ended, 1);
        futex_wake(&captures_ended);
    }
    free(feed);
}

static Feed *exchange(Feed **place, Feed *feed) { return __atomic_exchange_n(place, feed, __ATOMIC_SEQ_CST); }

static uint64_t end_ns_of(const Feed *feed) {
    return feed->ring ? NEVER_NS : LOAD(feed->writer.control->header->end_ns);
}

static void end_feed(int kind) {
    Feed *feed = exchange(&feeds[kind], NULL);
    if (!feed) return;
    if (feed->sampler) sampler_end(feed->sampler, end_ns_of(feed));
    free_feed(feed, false);
}

static void *append_to_capture(void *context, uint8_t type, uint32_t thread, const void *body, size_t size) {
    Feed *feed = context;
    uint64_t now = now_ns(), end_ns = end_ns_of(feed);
    return writer_append(&feed->writer, type, thread, Py_MIN(now, end_ns), body, size);
}

static uint32_t capture_slowdown(void *context) {
    Feed *feed = context;
    uint32_t slowdown = writer_slowdown(&feed->writer, now_ns());
    if (slowdown > 1) control_note_shortage(feed->writer.control, SHORTAGE_OF_SAMPLES);
    return slowdown;
}

static uint64_t capture_most_defined_bytes(void *context) {
    return budget_definition_bytes(&((Feed *)context)->writer);
}

/* On this thread, because a descriptor in the program's table could be closed and reused before we had written to it.
 */
static void write_facts(Feed *feed) {
    writer_append(&feed->writer, RECORD_PROCESS, 0, feed->since_ns, feed->texts, feed->facts_size);
    STORE(capture_in_spool, feed->number);
    thread_wake(&threads[MONITOR_THREAD]);
}

static void begin_feed(Feed *feed) {
    feed->has_begun = true;
    SampleSink sink = {append_to_capture, NULL, feed, capture_slowdown, capture_most_defined_bytes};
    if (feed->ring) sink = (SampleSink){ring_file_append, ring_file_begin_chunk, feed->ring};
    else write_facts(feed);
    if (feed->period_ns) feed->sampler = sampler_new(sink, feed->period_ns, feed->since_ns, feed->keep_ns);
}

/* Returns when to call it again. */
static uint64_t run_feed(int kind) {
    Feed *feed = exchange(&offered[kind], NULL);
    if (feed) end_feed(kind);
    if (feed && feed != &no_feed) STORE(feeds[kind], feed);
    if (!(feed = feeds[kind])) return NEVER_NS;
    if (!feed->has_begun) begin_feed(feed);
    if (!feed->ring && (!feed->sampler || now_ns() >= end_ns_of(feed))) return end_feed(kind), NEVER_NS;
    uint64_t due_ns = feed->sampler ? sampler_run(feed->sampler) : now_ns() + FLIGHT_PERIOD_NS;
    if (feed->ring) ring_file_tend(feed->ring, feed->keep_ns);
    return Py_MIN(due_ns, end_ns_of(feed));
}

static void run(void) {
    sampler_thread_begin();
    turn_reset();
    for (;;) {
        uint32_t wakeups = LOAD(self->wakeups);
        uint64_t capture_ns = run_feed(CAPTURE), flight_ns = run_feed(FLIGHT);
        if (!feeds[CAPTURE] && !feeds[FLIGHT]) {
            /* First this and then the look, against an offer and then `thread_want`: one of the two keeps it wanted. */
            STORE(self->is_wanted, false);
            if (LOAD(offered[CAPTURE]) || LOAD(offered[FLIGHT])) STORE(self->is_wanted, true);
        }
        if (thread_must_leave(self)) break;
        turn_end();
        thread_set_busy(self, false);
        sampler_wait(&self->wakeups, wakeups, Py_MIN(capture_ns, flight_ns));
        thread_set_busy(self, true);
        turn_begin();
    }
    Feed *feed = feeds[CAPTURE];
    if (feed && feed->sampler) sampler_note_fork(feed->sampler, LOAD(threads_forker));
    sampler_thread_end();
}

static int offer(int kind, Feed *feed) {
    free_feed(exchange(&offered[kind], feed), false);
    /* If it is not wanted, it has no feed to end. */
    int code = feed != &no_feed ? thread_want(self) : 0;
    thread_wake(self);
    return code;
}

int sampling_begin_capture(Control *control, const char *prefix, SegmentHeader owner, const Payload *facts,
                           uint64_t period_ns, uint64_t since_ns) {
    Feed *feed = facts->failed ? NULL : malloc(sizeof *feed + facts->size + strlen(prefix) + 1);
    if (!feed) return ENOMEM;
    *feed = (Feed){.period_ns = period_ns, .since_ns = since_ns, .facts_size = facts->size};
    memcpy(feed->texts, facts->data, facts->size);
    owner.writer = SAMPLE_WRITER;
    writer_init(&feed->writer, control_keep(control), strcpy(feed->texts + facts->size, prefix), owner);
    feed->number = ADD(captures_begun, 1);
    return offer(CAPTURE, feed);
}

bool sampling_has_yet_to_begin(void) { return LOAD(capture_in_spool) != LOAD(captures_begun); }

void sampling_end_capture(void) {
    STORE(captures_to_end, LOAD(captures_begun));
    offer(CAPTURE, &no_feed);
}

void sampling_end_flight(void) { offer(FLIGHT, &no_feed); }

void sampling_rebuild_in_child(void) {
    for (int kind = 0; kind < KINDS; kind++) {
        free_feed(exchange(&offered[kind], NULL), true);
        free_feed(exchange(&feeds[kind], NULL), true);
    }
    captures_begun = captures_to_end = captures_ended = capture_in_spool = 0;
}

static PyObject *sample_into_ring(PyObject *module, PyObject *args) {
    PyObject *ring;
    unsigned long long keep_ns;
    if (!PyArg_ParseTuple(args, "OK", &ring, &keep_ns)) return NULL;
    RingFile *file = Py_IS_TYPE(ring, &RingType) && !door_is_closed() ? ring_file_of(ring) : NULL;
    Feed *feed = file ? malloc(sizeof *feed) : NULL;
    if (feed) *feed = (Feed){.period_ns = FLIGHT_PERIOD_NS, .since_ns = now_ns(), .ring = file, .keep_ns = keep_ns};
    else if (file) ring_file_release(file);
    int code = offer(FLIGHT, feed ? feed : &no_feed);
    if (door_is_closed()) sampling_end_flight(); /* the exit came between, and may have missed this feed */
    return none_or_os_error(code);
}

static PyObject *await_last_samples(PyObject *module, PyObject *argument) {
    uint64_t deadline_ns = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (uint32_t seen; (seen = LOAD(captures_ended)) < LOAD(captures_to_end) && now_ns() < deadline_ns;) {
        if (threads_resume() && !LOAD(self->is_taken)) break; /* it left for a fork, and no thread can be started */
        futex_wait(&captures_ended, seen, deadline_ns);
    }
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static void wake(Thread *thread) { sampler_wake(&thread->wakeups); }

static PyMethodDef functions[] = {
    {"sample_into_ring", sample_into_ring, METH_VARARGS, NULL},
    {"await_last_samples", await_last_samples, METH_O, NULL},
    {NULL},
};

int sampling_setup(PyObject *module) {
    self->name = "fsprof-sampler";
    self->run = run;
    self->wake = wake;
    return PyModule_AddFunctions(module, functions);
}
