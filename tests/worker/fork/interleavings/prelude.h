/* Is included before each shipped C file, so that the file runs unchanged under scheduler.py. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <fcntl.h>
#include <poll.h>
#include <time.h>
#include <unistd.h>

/* Another thread may run before each atomic operation. A value is worked out first, since it may hold one too. */
void switch_point(const char *site);
#define QUOTED(text) #text
#define SITE(line, place) __FILE__ ":" QUOTED(line) " " place
#define WITH_VALUE(place, value, operation) \
    ({ \
        __auto_type value_ = (value); \
        switch_point(SITE(__LINE__, place)); \
        operation; \
    })
#define __atomic_load_n(place, order) (switch_point(SITE(__LINE__, #place)), __atomic_load_n(place, order))
#define __atomic_store_n(place, value, order) WITH_VALUE(#place, value, __atomic_store_n(place, value_, order))
#define __atomic_add_fetch(place, value, order) WITH_VALUE(#place, value, __atomic_add_fetch(place, value_, order))
#define __atomic_exchange_n(place, value, order) WITH_VALUE(#place, value, __atomic_exchange_n(place, value_, order))
#define __atomic_compare_exchange_n(place, seen, value, ...) \
    WITH_VALUE(#place, value, __atomic_compare_exchange_n(place, seen, value_, __VA_ARGS__))

/* All threads are greenlets of one OS thread, which keeps the real GIL. The scheduler swaps this section. */
#define __thread __attribute__((section("per_thread")))
#undef Py_BEGIN_ALLOW_THREADS
#undef Py_END_ALLOW_THREADS
#define Py_BEGIN_ALLOW_THREADS {
#define Py_END_ALLOW_THREADS }

int read_clock(struct timespec *now);
int poll_pipe(struct pollfd *fds, const struct timespec *timeout);
ssize_t read_pipe(void);
ssize_t write_pipe(void);
#define clock_gettime(clock, now) read_clock(now)
#define pipe2(ends, flags) (ends[0] = ends[1] = 0)
#define ppoll(fds, count, timeout, mask) poll_pipe(fds, timeout)
#define read(fd, bytes, size) read_pipe()
#define write(fd, bytes, size) write_pipe()
