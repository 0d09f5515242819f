/* Gives a thread a table of descriptors of its own. What it opens there takes none of the program's numbers, and does
 * not count towards the program's limit. No GIL is needed. */
#include "runtime/runtime.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SYS_close_range
#define SYS_close_range 436 /* on every architecture */
#endif
#ifndef CLOSE_RANGE_UNSHARE
#define CLOSE_RANGE_UNSHARE 2u
#endif
#define LEAVING_DEADLINE_NS (1000 * MS_NS)

/* Before Linux 5.9. A copy that stayed open would keep the program's pipes from ending. */
static bool unshare_and_close_copies(void) {
    if (unshare(CLONE_FILES)) return false;
    close(0); /* so that there is a free number */
    FolderListing copies = {"/proc/thread-self/fd"};
    struct rlimit limit = {0};
    if (listing_read(&copies) == 0) {
        for (char *name; (name = listing_next(&copies));) close(atoi(name));
    } else {
        getrlimit(RLIMIT_NOFILE, &limit);
        for (rlim_t fd = 1; fd < Py_MIN(limit.rlim_cur, (rlim_t)1 << 20); fd++) close((int)fd);
    }
    free(copies.entries);
    return true;
}

bool descriptor_table_make_own(void) {
    return syscall(SYS_close_range, 0u, ~0u, CLOSE_RANGE_UNSHARE) == 0 || unshare_and_close_copies();
}

typedef struct {
    int (*use_file)(void *argument);
    void *argument;
    int code;
    uint32_t finished_id; /* the thread's, once `code` is final */
} Retry;

static void *retry_in_own_table(void *argument) {
    Retry *retry = argument;
    os_thread_set_name(FILES_THREAD_NAME);
    if (descriptor_table_make_own()) retry->code = retry->use_file(retry->argument);
    STORE(retry->finished_id, thread_id());
    futex_wake(&retry->finished_id);
    return NULL;
}

static void await_retry(Retry *retry) {
    /* With no deadline: the thread uses the caller's memory, and only makes the calls that the caller would have. */
    while (!LOAD(retry->finished_id)) futex_wait(&retry->finished_id, 0, NEVER_NS);
    /* The caller may fork next, and Python warns if the kernel still counts another thread. */
    uint64_t deadline_ns = now_ns() + LEAVING_DEADLINE_NS;
    for (unsigned tries = 0; os_thread_exists(retry->finished_id) && now_ns() < deadline_ns;) os_thread_pause(tries++);
}

int with_free_descriptor(int (*use_file)(void *argument), void *argument) {
    Retry retry = {use_file, argument, use_file(argument)};
    if (retry.code == EMFILE && os_thread_create(retry_in_own_table, &retry) == 0) await_retry(&retry);
    return retry.code;
}
