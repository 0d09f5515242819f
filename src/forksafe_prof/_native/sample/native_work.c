/* Finds the Python threads that native threads are working for. No pool says so, but its caller shows it: it works
 * beside them without the GIL, or went to wait on a futex when they began. */
#include "sample/thread_table.h"

#define SPELL_GAP_NS (100 * MS_NS) /* native work after a longer pause is new work */

enum { IS_BYSTANDER, RUNS_PYTHON, AWAITS_THEM, WORKS_WITH_THEM };

static bool is_candidate(const SampledThread *thread) {
    return thread->is_python && !thread->is_ours && !thread->has_ended;
}

static int involvement(const SampledThread *thread, uint64_t began_ns) {
    if (!thread->state.node) return IS_BYSTANDER - 1;
    if (thread->is_in_library_wait) return IS_BYSTANDER;
    if (thread->wait.kind == WAIT_FOR_CORE) {
        bool is_only_woken = thread->is_where_it_blocks && !thread->state.running_share;
        return is_only_woken || thread->state.flags & STATE_HOLDS_GIL ? RUNS_PYTHON : WORKS_WITH_THEM;
    }
    bool waits_in_c = thread->state.wait == WAIT_FOR_LOCK;
    return waits_in_c && thread->moved_ns >= began_ns ? AWAITS_THEM : IS_BYSTANDER;
}

void share_native_work(ThreadTable *threads, NativeSpell *spell, uint64_t now, uint64_t interval_ns) {
    SampledThread *end = threads->all + threads->count, *latest = NULL;
    uint32_t total = 0, equals = 0;
    bool is_any_at_work = false;
    for (SampledThread *thread = threads->all; thread != end; thread++) {
        thread->state.native_share = 0;
        if (thread->is_python || thread->is_ours || thread->has_ended) continue;
        total += thread->state.running_share;
        is_any_at_work |= thread->wait.kind == WAIT_FOR_CORE;
    }
    if (!is_any_at_work) return;
    uint64_t margin_ns = Py_MIN(interval_ns + SPELL_GAP_NS, now);
    if (now - spell->seen_ns > margin_ns) spell->began_ns = now - margin_ns;
    spell->seen_ns = now;

    int most = IS_BYSTANDER - 2;
    for (SampledThread *thread = threads->all; thread != end; thread++) {
        int level = is_candidate(thread) ? involvement(thread, spell->began_ns) : IS_BYSTANDER - 3;
        if (level > most) most = level, equals = 0, latest = thread;
        if (level != most) continue;
        equals++;
        if (thread->moved_ns > latest->moved_ns) latest = thread;
    }
    if (most < AWAITS_THEM) { /* a pool that spins or works in the background; the thread that ran last is the guess */
        if (latest) latest->state.native_share = total;
        return;
    }
    for (SampledThread *thread = threads->all; thread != end; thread++) {
        if (is_candidate(thread) && involvement(thread, spell->began_ns) == most)
            thread->state.native_share = total / equals;
    }
}
