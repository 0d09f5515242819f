/* The kernel's id for the calling thread. It is cached, since every record needs it. */
#include "runtime/runtime.h"

#include <sys/syscall.h>
#include <unistd.h>

static __thread uint32_t cached_thread_id;

uint32_t thread_id(void) {
    if (!cached_thread_id) cached_thread_id = (uint32_t)syscall(SYS_gettid);
    return cached_thread_id;
}

void thread_id_reset_in_child(ForkFacts fork) { cached_thread_id = 0; }
