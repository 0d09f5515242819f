/* Waiting on a word. A futex has no owner, so there is nothing in it for a fork to leave locked. */
#include "runtime/threads.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

/* May return early; callers loop. */
void futex_wait(uint32_t *word, uint32_t seen, uint64_t deadline_ns) {
    uint64_t now = now_ns();
    struct timespec timeout = to_timespec(deadline_ns > now ? deadline_ns - now : 0);
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, seen, &timeout);
}

void futex_wake(uint32_t *word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX); }
