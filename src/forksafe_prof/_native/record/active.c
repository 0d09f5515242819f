/* What a capture's recorder and the flight ring share: which of them are active, and what a fork does to them. */
#include "record/record.h"

Recorder **active_recorder; /* borrowed */
uint64_t last_epoch;
bool marks_were_missed;

bool recorder_is_inherited(const Recorder *recorder) { return recorder->process != process_key(); }

void active_reset_in_child(ForkFacts fork) {
    if (is_recording()) *active_recorder = NULL; /* for kernels that do not wipe the page */
    if (has_ring()) *active_ring = NULL;
}

int active_setup(PyObject *module) {
    if (!active_recorder) active_recorder = map_wiped_by_fork(2 * sizeof *active_recorder);
    return active_recorder ? 0 : (PyErr_SetFromErrno(PyExc_OSError), -1);
}
