/* What a worker says to the daemon. docs/formats.md lists the messages. */
#include "monitor/monitor.h"

#include <unistd.h>

#define MAGIC "FSPR"
#define ENVELOPE_BYTES 6
#define SPOOL_WAIT_NS (500 * MS_NS)
#define MESSAGES_IN_A_ROW 16 /* so that a daemon which never stops talking cannot keep us from leaving for a fork */

bool client_is_registered;

static struct {
    bool is_ready, daemon_has_gone;
    uint32_t home_changes; /* at the last try to connect */
    Bytes look; /* the fields of an order that awaits its answer. No more is read until then. */
    uint32_t work; /* the answer waits for this run of Python's work, or until `answer_ns` */
    uint64_t answer_ns, asked_ns;
} client;

bool client_is_listening(void) { return !client.look.data; }

void client_close(bool may_free) {
    zmtp_close(may_free);
    STORE(client_is_registered, false);
    client = (__typeof__(client)){0};
}

/* A socket that a killed daemon left is tried again only when FSPROF_DIR may have changed. */
void client_connect(void) {
    if (zmtp_descriptor() >= 0 || (client.daemon_has_gone && client.home_changes == watch_home_changes)) return;
    client.home_changes = watch_home_changes;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/daemon.sock", worker.home);
    int code = access(path, F_OK) < 0 && errno == ENOENT ? ENOENT : zmtp_connect(path);
    client.daemon_has_gone = code == ENOENT || code == ECONNREFUSED || code == ENAMETOOLONG;
    if (code && !client.daemon_has_gone)
        problem_report(PROBLEM_DAEMON, "cannot connect to %s: %s", path, strerror(code));
}

static void begin_message(Payload *fields, const char *kind) {
    fields_begin(fields);
    fields_add_all(fields, worker.identity);
    fields_add_text(fields, "kind", kind);
    worker.identity_is_new = false;
}

static void send_message(Payload *fields) {
    char envelope[ENVELOPE_BYTES] = MAGIC;
    memcpy(envelope + strlen(MAGIC), &worker.message_version, sizeof worker.message_version);
    if (!fields->failed) zmtp_send((Bytes){envelope, sizeof envelope}, (Bytes){fields->data, fields->size});
    payload_free(fields);
}

static void say_hello(void) {
    Payload fields;
    begin_message(&fields, "hello");
    send_message(&fields);
}

static void add_answer(Payload *fields, const char *name, char *(*describe)(size_t *)) {
    size_t size;
    char *text = describe(&size);
    if (text) fields_add(fields, name, (Bytes){text, size});
    free(text);
}

static void answer_look(void) {
    const Capture *capture = captures_find(fields_get(client.look, "capture"));
    bool has_outcome = capture && capture->outcome;
    Payload fields;
    begin_message(&fields, "report");
    fields_add(&fields, "round", fields_get(client.look, "round"));
    fields_add_text(&fields, "state", current_capture ? "recording" : "armed");
    fields_add_text(&fields, "outcome", has_outcome ? capture->outcome : "");
    fields_add_text(&fields, "reason", has_outcome ? capture->reason : "");
    fields_add_number(&fields, "step", marks_steps_done());
    fields_add_all(&fields, worker.python_problems);
    for (int problem = 0; problem < PROBLEM_COUNT; problem++) {
        char name[32];
        snprintf(name, sizeof name, "problem.%s", problem_names[problem]);
        if (worker.problems[problem]) fields_add_text(&fields, name, worker.problems[problem]);
    }
    if (bytes_are(fields_get(client.look, "ask"), "stacks")) {
        uint64_t began_ns = marks_step_began_ns();
        if (began_ns) fields_add_number(&fields, "answer.step_age_ns", now_ns() - began_ns);
        add_answer(&fields, "answer.threads", stacks_describe_threads);
        add_answer(&fields, "answer.forks", stacks_describe_forks);
    }
    client.look = (Bytes){0};
    send_message(&fields);
}

/* A library may have renamed this process without telling us, and only Python can
 * find that out, so the answer waits a little for it. */
static void begin_look(Bytes fields) {
    captures_look(true);
    captures_set_going();
    client.look = fields;
    client.asked_ns = now_ns();
    client.answer_ns = work_may_be_outdated() ? now_ns() + LOAD(work_wait_ns) : 0;
    if (client.answer_ns) client.work = work_ask(true);
}

static void take_message(Bytes message) {
    bool has_envelope = message.size >= ENVELOPE_BYTES && memcmp(message.data, MAGIC, strlen(MAGIC)) == 0;
    uint16_t version = worker.message_version;
    Bytes fields = {0};
    if (has_envelope) {
        memcpy(&version, message.data + strlen(MAGIC), sizeof version);
        fields = (Bytes){message.data + ENVELOPE_BYTES, message.size - ENVELOPE_BYTES};
    }
    if (version != worker.message_version) {
        /* Stay connected, so that the daemon can name this worker to its users. */
        problem_report(PROBLEM_DAEMON,
                       "the daemon is of no use: it speaks protocol version %u, not %u; run `fsprof daemon --stop`",
                       version, worker.message_version);
    } else if (!fields_are_whole(fields)) {
        problem_report(PROBLEM_DAEMON, "dropped the connection: not a forksafe_prof message");
        zmtp_close(true);
    } else if (bytes_are(fields_get(fields, "kind"), "welcome")) {
        STORE(client_is_registered, true);
        problem_resolve(PROBLEM_DAEMON);
    } else if (bytes_are(fields_get(fields, "kind"), "look")) {
        begin_look(fields);
    }
}

/* 0 if the answer need not wait. Whoever hears "traced" may end the capture, and must find this process in it. */
static uint64_t answer_waits_until(void) {
    if (now_ns() < client.answer_ns && !work_is_done(client.work)) return client.answer_ns;
    captures_reconsider();
    captures_set_going();
    uint64_t deadline_ns = client.asked_ns + SPOOL_WAIT_NS;
    bool is_absent = current_capture && !current_capture->is_followed && !worker.problems[PROBLEM_THREAD] &&
                     (!current_capture->is_sampled || sampling_has_yet_to_begin());
    return is_absent && now_ns() < deadline_ns ? deadline_ns : 0;
}

static uint64_t serve(void) {
    for (int count = 0; count < MESSAGES_IN_A_ROW; count++) {
        uint64_t until_ns = client.look.data ? answer_waits_until() : 0;
        if (until_ns) return until_ns;
        if (client.look.data) answer_look();
        if (client.is_ready && worker.identity_is_new) say_hello();
        Bytes message;
        ZmtpEvent event = zmtp_receive(&message);
        if (event == ZMTP_NOTHING) return NEVER_NS;
        if (event == ZMTP_READY) client.is_ready = worker.identity_is_new = true;
        else take_message(message);
    }
    return 0;
}

uint64_t client_serve(void) {
    if (zmtp_descriptor() < 0 && !client.is_ready) return NEVER_NS;
    uint64_t due_ns = serve();
    if (zmtp_descriptor() < 0) client_close(true); /* the daemon left, or the program closed our descriptor */
    return due_ns;
}
