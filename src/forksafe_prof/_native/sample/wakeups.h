/* Wakes the sampler thread when an idle thread of the program starts to use CPU time. */
#ifndef FSPROF_WAKEUPS_H
#define FSPROF_WAKEUPS_H

#include "native.h"

/* Holds until the thread has run. False where the kernel has no timer to spare. */
bool wakeups_watch(uint32_t tid);
void wakeups_forget(uint32_t tid);
/* Changes when a watched thread has run, or a watch has been lost. */
uint32_t wakeups_count(void);
/* How many forks in quick succession led up to this process, if it is new. */
uint32_t wakeups_recent_forks(void);

#endif
