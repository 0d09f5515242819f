/* What a capture's recorder and the flight ring share: which of them are active, and what a fork does to them. */
#include "record/record.h"

#include <sys/mman.h>
#include <unistd.h>

Recorder **active_recorder; /* borrowed */
uint64_t last_epoch;
bool marks_were_missed;

bool recorder_is_inherited(const Recorder *recorder) { return recorder->writer.next.pid != (uint32_t)getpid(); }

void active_reset_in_child(ForkFacts fork) {
    if (is_recording()) *active_recorder = NULL; /* for kernels that do not wipe the page */
    if (has_ring()) *active_ring = NULL;
}

int active_setup(PyObject *module) {
    if (!active_recorder) {
        void *page =
            mmap(NULL, 2 * sizeof *active_recorder, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (page == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError), -1;
#ifdef MADV_WIPEONFORK
        madvise(page, 2 * sizeof *active_recorder, MADV_WIPEONFORK);
#endif
        active_recorder = page;
    }
    return 0;
}
