/* Whether a capture selects a worker. _spool/selection.py says what each filter means, and calls this too. */
#include "monitor/monitor.h"

#include <fnmatch.h>

/* A lineage is pids, each with a time at which it ran, since pids are reused: "pid:time pid:time". */
static bool descends_from_a_root(Bytes lineage, Bytes roots, uint64_t born_ns) {
    for (bool is_self = true; lineage.size; is_self = false) {
        uint64_t pid = bytes_take_number(&lineage), seen_ns = bytes_take_number(&lineage);
        for (Bytes rest = roots; rest.size;) {
            uint64_t root = bytes_take_number(&rest), start_ns = bytes_take_number(&rest);
            /* An ancestor that ran before a root started is another process, which had the same pid. */
            if (pid == root && seen_ns >= start_ns) return true;
        }
        if (is_self && seen_ns < born_ns) break;
    }
    return false;
}

static bool includes_family(Bytes selection, Bytes worker) {
    Bytes roots = fields_get(selection, "select.roots"), run = fields_get(selection, "select.run");
    if (!roots.size || (run.size && bytes_equal(run, fields_get(worker, "run")))) return true;
    return fields_number(selection, "select.namespace") == fields_number(worker, "namespace") &&
           descends_from_a_root(fields_get(worker, "lineage"), roots, fields_number(selection, "select.born"));
}

static bool is_unset_or_equal(Bytes wanted, Bytes found) { return !wanted.size || bytes_equal(wanted, found); }

static char *terminated(Bytes text) {
    char *copy = calloc(1, text.size + 1);
    for (size_t i = 0; copy && i < text.size; i++) copy[i] = text.data[i] ? text.data[i] : '?';
    return copy;
}

static bool includes_role(Bytes wanted, Bytes found) {
    if (is_unset_or_equal(wanted, found)) return true;
    char *pattern = terminated(wanted), *role = terminated(found);
    bool matches = pattern && role && fnmatch(pattern, role, FNM_NOESCAPE) == 0;
    free(pattern);
    free(role);
    return matches;
}

bool selection_includes(Bytes selection, Bytes worker) {
    return includes_family(selection, worker) &&
           is_unset_or_equal(fields_get(selection, "select.job"), fields_get(worker, "job")) &&
           is_unset_or_equal(fields_get(selection, "select.slurm_job"), fields_get(worker, "slurm_job")) &&
           includes_role(fields_get(selection, "select.role"), fields_get(worker, "role"));
}
