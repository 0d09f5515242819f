/* `now_ns` for one thread, at the cost of reading the CPU's counter. The counter only fills in between
 * readings of the real clock, which are at most about 0.1 ms apart, so every process stays on that clock. */
#ifndef FSPROF_CALL_CLOCK_H
#define FSPROF_CALL_CLOCK_H

#include "native.h"

#ifdef __x86_64__
#define read_counter() __builtin_ia32_rdtsc()
#else
#define read_counter() ((uint64_t)0)
#endif

#define CLOCK_WINDOW_TICKS (1u << 18)
#define CLOCK_SHARP_TICKS 1000 /* a reading that took longer was interrupted */

typedef struct {
    uint64_t window_ticks, base_ticks, base_ns;
    uint64_t ns_per_tick; /* times 2**32; 0 while unknown */
    uint64_t last_ns;
    uint64_t earlier_ticks, earlier_ns;
    bool uses_counter;
} CallClock;

static __attribute__((noinline, unused)) uint64_t clock_anchor(CallClock *clock, uint64_t before) {
    uint64_t now = now_ns(), taken = read_counter() - before, ticks = before + taken / 2;
    clock->window_ticks = 0;
    if (taken > CLOCK_SHARP_TICKS) return now;
    if (now - clock->earlier_ns >= MS_NS) {
        double rate = (double)(now - clock->earlier_ns) / (double)(ticks - clock->earlier_ticks + 1);
        /* Outside 0.5 to 10 GHz, the counter jumped or the machine slept. */
        clock->ns_per_tick = clock->earlier_ns && rate > 0.1 && rate < 2 ? (uint64_t)(rate * 0x1p32) : 0;
        clock->earlier_ticks = ticks;
        clock->earlier_ns = now;
    }
    clock->base_ticks = ticks;
    clock->base_ns = now;
    if (clock->ns_per_tick) clock->window_ticks = CLOCK_WINDOW_TICKS;
    return now;
}

/* No two results are equal, so a viewer cannot mistake which of two calls is the outer. */
static inline uint64_t clock_read(CallClock *clock) {
    uint64_t now;
    if (clock->uses_counter) {
        uint64_t ticks = read_counter(), since = ticks - clock->base_ticks;
        now = since < clock->window_ticks ? clock->base_ns + (since * clock->ns_per_tick >> 32)
                                          : clock_anchor(clock, ticks);
    } else {
        now = now_ns();
    }
    return clock->last_ns = now > clock->last_ns ? now : clock->last_ns + 1;
}

#endif
