/* Decides which capture this worker records: at most one, and the first that selects it. */
#include "monitor/monitor.h"

#include <signal.h>
#include <unistd.h>

#define ASK_AGAIN_NS (50 * MS_NS)

Capture *current_capture;
static Capture *known; /* in order of id, which is that of time */
static Capture *parents_capture;

static void close_control(Capture *capture) {
    if (capture->control) control_release(capture->control);
    capture->control = NULL;
}

static void decide(Capture *capture, const char *outcome, const char *reason, const char *detail) {
    capture->outcome = outcome;
    snprintf(capture->reason, sizeof capture->reason, "%s%s", reason, detail);
    for (char *c = capture->reason; *c; c++) *c = *c & 0x80 ? '?' : *c;
}

static bool is_this_boot(Bytes fields) {
    Bytes theirs = fields_get(fields, "boot"), ours = fields_get(worker.identity, "boot");
    return !theirs.size || !ours.size || bytes_equal(theirs, ours);
}

static bool has_ended(const Capture *capture) {
    return !capture->control || now_ns() >= LOAD(capture->control->header->end_ns);
}

static int map_control(const Capture *capture, Control **control) {
    char path[PATH_MAX];
    size_t length = (size_t)snprintf(path, sizeof path, "%s/spools/%s/control", worker.home, capture->id);
    return length < sizeof path ? control_open(path, control) : ENAMETOOLONG;
}

/* False if it failed in a way that may pass. */
static bool open_control(Capture *capture) {
    int code = map_control(capture, &capture->control);
    if (!code) {
        capture->generation = capture->control->header->generation;
        capture->fields.data = control_fields(capture->control, &capture->fields.size);
        if (!fields_are_whole(capture->fields) || !fields_get(capture->fields, "select.roots").data) code = EPROTO;
        if (code || !is_this_boot(capture->fields)) close_control(capture);
    }
    capture->outcome = NULL;
    if (code && code != ENOENT) {
        const char *why =
            code == EPROTO ? "its control file is damaged, or needs a newer forksafe-prof" : strerror(code);
        decide(capture, "failed", "it cannot read the capture: ", why);
        problem_report(PROBLEM_CAPTURE, "%s", capture->reason);
    }
    capture->is_unread = code && code != ENOENT && code != EPROTO;
    return !capture->is_unread;
}

/* When a capture's files are deleted, its owner ends it, and announces it again with a new control file. We then treat
 * it as a capture that we have not seen before. */
static void forget_if_renewed(Capture *capture) {
    Control *on_disk;
    if (capture->is_unread || !has_ended(capture) || map_control(capture, &on_disk)) return;
    bool is_renewed = on_disk->header->generation != capture->generation;
    control_release(on_disk);
    if (!is_renewed) return;
    if (capture == current_capture) captures_leave();
    close_control(capture);
    Capture unseen = {.next = capture->next, .is_unread = true};
    memcpy(capture, &unseen, offsetof(Capture, id));
}

static bool note_announcement(const char *id) {
    Capture **link = &known;
    while (*link && strcmp((*link)->id, id) < 0) link = &(*link)->next;
    Capture *capture = *link;
    if (!capture || strcmp(capture->id, id) != 0) {
        if (!(capture = calloc(1, sizeof *capture + strlen(id) + 1))) return false;
        capture->next = *link;
        capture->is_unread = true;
        strcpy(capture->id, id);
        *link = capture;
    }
    forget_if_renewed(capture);
    capture->is_announced = true;
    return !capture->is_unread || open_control(capture);
}

static void drop_withdrawn(void) {
    for (Capture **link = &known, *capture; (capture = *link);) {
        if (capture->is_announced || capture == current_capture) {
            link = &capture->next;
        } else {
            *link = capture->next;
            close_control(capture);
            free(capture);
        }
    }
}

/* False if it failed in a way that may pass. */
static bool list_announcements(void) {
    pause_main_thread();
    FolderListing home = {worker.home};
    int code = with_free_descriptor(listing_read, &home);
    if (code) return free(home.entries), code == ENOENT;
    bool is_complete = true;
    for (Capture *capture = known; capture; capture = capture->next) capture->is_announced = false;
    for (char *name; (name = listing_next(&home));) {
        char *ending = strrchr(name, '.');
        if (!ending || strcmp(ending, ANNOUNCEMENT) != 0) continue;
        *ending = '\0';
        is_complete &= note_announcement(name);
    }
    free(home.entries);
    drop_withdrawn();
    return is_complete;
}

static bool owner_is_visible(const Capture *capture) {
    return fields_number(capture->fields, "namespace") == fields_number(worker.identity, "namespace");
}

/* That cannot be checked from another pid namespace. There, the deadline or the size budget ends the capture. */
static void end_if_orphaned(Capture *capture) {
    Bytes fields = capture->fields;
    if (has_ended(capture) || !owner_is_visible(capture)) return;
    pid_t owner = (pid_t)fields_number(fields, "owner");
    uint64_t seen_ns = fields_number(fields, "owner_seen_ns");
    /* The full check opens a file. Once it has passed, the pid cannot come to be another's between two ticks. */
    if (capture->owner_is_checked && process_runs_a_program(owner)) return;
    capture->owner_is_checked = true;
    pause_main_thread();
    if (!process_is_alive(owner, seen_ns ? seen_ns : capture->control->header->start_ns))
        control_stop(capture->control, STOP_ORPHANED, now_ns());
}

void captures_check_owners(void) {
    for (Capture *capture = known; capture; capture = capture->next) end_if_orphaned(capture);
}

/* The owner of a trace() block has no loop of its own, and may be blocked. So we look for it, and Python repairs. */
bool captures_check_own_spools(void) {
    bool has_new_damage = false;
    for (Capture *capture = known; capture; capture = capture->next) {
        if (has_ended(capture) || !owner_is_visible(capture)) continue;
        if (fields_number(capture->fields, "owner") != (uint64_t)getpid()) continue;
        char spool[PATH_MAX];
        snprintf(spool, sizeof spool, "%s/spools/%s", worker.home, capture->id);
        bool was_damaged = LOAD(capture->control->header->damage);
        bool is_as_before = !watch_path_may_have_changed(&capture->spool, spool) && capture->spool.inode;
        if (is_as_before && capture->is_announced && !was_damaged) continue;
        if (!spool_check(capture->control, worker.home, capture->id)) continue;
        has_new_damage |= !was_damaged;
        work_ask(true);
    }
    return has_new_damage;
}

static SegmentHeader own_segment(void) {
    Bytes id = fields_get(worker.identity, "worker");
    uint32_t pid = (uint32_t)bytes_take_number(&id);
    return (SegmentHeader){.pid = pid,
                           .birth_ns = bytes_take_number(&id),
                           .ppid = (uint32_t)fields_number(worker.identity, "ppid"),
                           .pid_namespace = fields_number(worker.identity, "namespace")};
}

static void join(Capture *capture) {
    if (current_capture) {
        SegmentHeader own = own_segment();
        control_claim_slot(capture->control, own.pid, own.ppid, own.birth_ns, CAUSE_BUSY);
        return decide(capture, "busy", "it is recording capture ", current_capture->id);
    }
    decide(capture, "traced", "", "");
    problem_resolve(PROBLEM_CAPTURE);
    STORE(marks_were_missed, false);
    capture->joined_ns = now_ns();
    current_capture = capture;
}

void captures_leave(void) {
    Capture *capture = current_capture;
    if (!capture) return;
    current_capture = NULL;
    if (capture->is_sampled) sampling_end_capture();
    if (capture->is_followed) work_ask(true);
    problem_resolve(PROBLEM_THREAD);
    close_control(capture);
}

/* A library may have renamed this process without telling us. Python knows, and has just told us if it is the caller.
 */
static bool awaits_role(Capture *capture) {
    if (!fields_get(capture->fields, "select.role").size || thread_id() != LOAD(threads[MONITOR_THREAD].id))
        return false;
    if (!capture->role_due_ns) {
        if (!work_may_be_outdated()) return false;
        capture->role_due_ns = now_ns() + LOAD(work_wait_ns);
        capture->role_work = work_ask(true);
    }
    return now_ns() < capture->role_due_ns && !work_is_done(capture->role_work);
}

void captures_reconsider(void) {
    if (current_capture && has_ended(current_capture)) captures_leave();
    for (Capture *capture = known; capture; capture = capture->next) {
        if (capture == current_capture) continue;
        if (!capture->owner_is_checked) end_if_orphaned(capture);
        if (has_ended(capture)) close_control(capture);
        else if (!capture->outcome && selection_includes(capture->fields, worker.identity) && !awaits_role(capture))
            join(capture);
    }
}

/* The capture's own, or else this worker's default. */
static Bytes setting(const char *name) {
    Bytes given = fields_get(current_capture->fields, name);
    return given.data ? given : fields_get(worker.identity, name);
}

/* Whether a program whose main thread is blocked would show less without Python's collectors than with them. */
static bool needs_python_now(void) {
    return main_thread_has_company() || spans_are_open() || marks_steps_done() ||
           bytes_are(setting("setting.python"), "calls") || bytes_are(setting("setting.ops"), "1");
}

/* On the monitor thread: tells Python and the sampler of a capture that has been joined. */
void captures_set_going(void) {
    Capture *capture = current_capture;
    if (!capture) return;
    /* Python code may come to run later, and on a thread that is gone again before we look. */
    if (!capture->is_followed && now_ns() >= capture->ask_due_ns) {
        capture->ask_due_ns = now_ns() + ASK_AGAIN_NS;
        work_ask(needs_python_now() || LOAD(marks_were_missed));
        work_advance();
    }
    /* The owner goes ahead once this process has a file in the spool. By then its spans must be recorded: the main
     * thread has the call queued, and other threads get a moment for Python to follow. */
    bool awaits_python = !capture->is_followed && now_ns() < capture->joined_ns + LOAD(work_wait_ns);
    if (capture->is_sampled || (awaits_python && needs_python_now())) return;
    capture->is_sampled = true;
    Bytes python = setting("setting.python"), period = setting("setting.period_ns");
    uint64_t period_ns = bytes_are(python, "sample") ? bytes_take_number(&period) : 0;
    if (!period_ns && capture->is_followed) return; /* Python has put this process in the spool */
    Payload facts;
    fields_begin(&facts);
    fields_add_all(&facts, worker.identity);
    fields_add(&facts, "python", python);
    if (!capture->is_followed) fields_add_text(&facts, "before_python", "1");
    if (period_ns) fields_add_number(&facts, "rate", Py_MAX(1000 * MS_NS / period_ns, 1));
    if (period_ns) fields_add_text(&facts, "collector.python", "ok");
    char prefix[PATH_MAX];
    Bytes id = fields_get(worker.identity, "worker");
    snprintf(prefix, sizeof prefix, "%s/spools/%s/%.*s", worker.home, capture->id, (int)id.size, id.data);
    int code = sampling_begin_capture(capture->control, prefix, own_segment(), &facts, period_ns, capture->joined_ns);
    payload_free(&facts);
    if (!code) return;
    problem_report(PROBLEM_THREAD, "cannot start a thread: %s", strerror(code));
    work_ask(true); /* which notes that in the capture, but may need a thread too */
    SegmentHeader own = own_segment();
    if (!capture->is_followed)
        ADD(control_claim_slot(capture->control, own.pid, own.ppid, own.birth_ns, code)->dropped, 1);
}

uint64_t captures_due_ns(void) {
    uint64_t now = now_ns(), due_ns = NEVER_NS;
    for (Capture *capture = known; capture; capture = capture->next) {
        if (!capture->outcome && capture->role_due_ns > now) due_ns = Py_MIN(due_ns, capture->role_due_ns);
    }
    if (!current_capture) return due_ns;
    if (!current_capture->is_sampled) due_ns = Py_MIN(due_ns, current_capture->joined_ns + LOAD(work_wait_ns));
    return Py_MIN(due_ns, LOAD(current_capture->control->header->end_ns));
}

bool captures_are_open(void) {
    for (Capture *capture = known; capture; capture = capture->next) {
        if (capture->control) return true;
    }
    return false;
}

const Capture *captures_find(Bytes id) {
    Capture *capture = known;
    while (capture && !bytes_are(id, capture->id)) capture = capture->next;
    return capture;
}

void captures_forget(bool may_free) {
    for (Capture *capture = known; capture && may_free; capture = capture->next) capture->is_announced = false;
    current_capture = parents_capture = NULL;
    if (may_free) drop_withdrawn();
    known = NULL;
}

/* The child inherits the mapped control files, so it joins a capture without asking anyone. */
void captures_rebuild_in_child(void) {
    parents_capture = current_capture;
    current_capture = NULL;
    for (Capture *capture = known; capture; capture = capture->next) {
        capture->is_followed = capture->is_sampled = false;
        capture->role_due_ns = 0;
        if (capture->control) capture->outcome = NULL; /* the child cannot read the others either */
    }
}

/* Only its parent's capture. To call itself busy in another would leave a mark, and an exec may come next. */
void captures_continue_in_child(void) {
    Capture *capture = parents_capture;
    parents_capture = NULL;
    if (capture && !has_ended(capture) && selection_includes(capture->fields, worker.identity)) join(capture);
}

/* Reads FSPROF_DIR if it may have changed, or `is_forced`, and acts on what is there. */
HomeState captures_look(bool is_forced) {
    HomeState home = watch_home();
    bool must_list = home == HOME_MAY_HAVE_CHANGED || (home == HOME_AS_BEFORE && is_forced);
    if (must_list && !list_announcements()) watch_home_again();
    captures_reconsider();
    return home;
}
