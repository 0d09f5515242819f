/* The monitor: an armed worker's one lasting thread, and the state that it shares with the worker's Python code.
 *
 * Nothing here needs the GIL. Everything is used under the monitor's lock, which the monitor holds except while it
 * sleeps. Python takes it too, to join a capture without waiting for the thread. */
#ifndef FSPROF_MONITOR_H
#define FSPROF_MONITOR_H

#include "sample/sample.h"

/* fields.c: named texts, packed as _base/fields.py packs them. Of two with one name, the later holds. */
typedef struct {
    const char *data;
    size_t size;
} Bytes;
bool fields_are_whole(Bytes fields);
Bytes fields_get(Bytes fields, const char *name); /* its `data` is NULL if there is none */
uint64_t fields_number(Bytes fields, const char *name);
bool bytes_are(Bytes bytes, const char *text);
bool bytes_equal(Bytes one, Bytes other);
uint64_t bytes_take_number(Bytes *bytes); /* and the one character after it */
void fields_begin(Payload *payload);
void fields_add(Payload *payload, const char *name, Bytes value);
void fields_add_text(Payload *payload, const char *name, const char *text);
void fields_add_number(Payload *payload, const char *name, uint64_t number);
void fields_add_all(Payload *payload, Bytes fields);

/* selection.c */
bool selection_includes(Bytes selection, Bytes worker);

/* state.c */
enum { PROBLEM_DAEMON, PROBLEM_CAPTURE, PROBLEM_THREAD, PROBLEM_COUNT };
typedef struct {
    char *home, *config_path; /* NULL while the process is not armed; and if it has no config file */
    uint16_t message_version;
    Bytes identity; /* fields: who this worker is, and its default settings. Empty in a child until it has its own. */
    Bytes python_problems; /* fields */
    bool identity_is_new; /* the daemon has yet to hear it */
    char *problems[PROBLEM_COUNT];
} WorkerState;
extern WorkerState worker;
extern const char *const problem_names[PROBLEM_COUNT];
void problem_report(int problem, const char *format, ...) __attribute__((format(printf, 2, 3)));
void problem_resolve(int problem);
void worker_describe(Bytes identity, Bytes problems);
void worker_forget(bool may_free);
bool monitor_lock(uint64_t deadline_ns);
void monitor_unlock(void);
bool monitor_lock_reset_in_child(void); /* true if it was held, and so what it protects may be half changed */

/* watch.c: notices changes to FSPROF_DIR, a spool and the config file */
typedef struct {
    uint64_t inode, changed_ns; /* zeros if it is not there */
    uint64_t unsettled_until_ns;
} Version;
typedef enum { HOME_UNUSABLE, HOME_AS_BEFORE, HOME_MAY_HAVE_CHANGED } HomeState;
extern uint32_t watch_home_changes; /* how often `watch_home` has said HOME_MAY_HAVE_CHANGED */
HomeState watch_home(void);
void watch_home_again(void);
bool watch_path_may_have_changed(Version *known, const char *path);
bool watch_config_has_changed(void);

/* captures.c */
typedef struct Capture {
    struct Capture *next;
    Control *control; /* NULL once it has ended, or if it cannot be read */
    Bytes fields; /* in the control file */
    const char *outcome; /* NULL unless it selects this worker */
    char reason[160];
    uint64_t joined_ns, ask_due_ns;
    uint32_t role_work; /* if it selects by role, joining waits for this run of Python's work, or until `role_due_ns` */
    uint64_t role_due_ns;
    uint32_t generation; /* of the control file that was read */
    Version spool; /* watched only by the capture's owner */
    bool is_announced, is_unread, owner_is_checked;
    bool is_followed, is_sampled; /* Python has heard of it; the sampler has */
    char id[];
} Capture;
extern Capture *current_capture;
HomeState captures_look(bool is_forced);
void captures_check_owners(void);
bool captures_check_own_spools(void); /* true if it found new damage */
void captures_reconsider(void);
void captures_leave(void);
void captures_set_going(void);
uint64_t captures_due_ns(void);
bool captures_are_open(void);
const Capture *captures_find(Bytes id);
void captures_forget(bool may_free);
void captures_rebuild_in_child(void);
void captures_continue_in_child(void);

/* zmtp.c: the connection to the daemon. It never waits. */
typedef enum { ZMTP_NOTHING, ZMTP_READY, ZMTP_MESSAGE } ZmtpEvent;
int zmtp_connect(const char *path); /* returns an errno value */
int zmtp_descriptor(void); /* -1 if there is no connection */
bool zmtp_has_backlog(void);
ZmtpEvent zmtp_receive(Bytes *message); /* the message lasts until the next call */
void zmtp_send(Bytes head, Bytes body);
void zmtp_close(bool may_free);

/* client.c: what a worker says to the daemon */
extern bool client_is_registered;
void client_connect(void);
uint64_t client_serve(void); /* returns when to call again */
bool client_is_listening(void);
void client_close(bool may_free);

/* monitor.c */
void monitor_set_tick(uint64_t due_ns);
int monitor_start(void); /* without the lock, which its first act is to take */
void monitor_forget(void);
void monitor_reset_in_child(ForkFacts fork);
void monitor_rebuild_in_child(void);
int monitor_setup(PyObject *module);

/* bindings.c */
int monitor_bindings_setup(PyObject *module);

#endif
