/* Reads the stacks of the program's threads: for samples, for `fsprof stacks`, and for the note of a fork. */
#ifndef FSPROF_SAMPLE_H
#define FSPROF_SAMPLE_H

#include "record/record.h"

/* sampling.c; no GIL is needed. Each `begin` ends the one before, and nothing waits. */
int sampling_begin_capture(Control *control, const char *prefix, SegmentHeader owner, const Payload *facts,
                           uint64_t period_ns, uint64_t since_ns); /* returns an errno value */
bool sampling_has_yet_to_begin(void); /* the capture has no file of the sampler's yet. The monitor is woken then. */
void sampling_end_capture(void);
void sampling_end_flight(void);
void sampling_rebuild_in_child(void);
int sampling_setup(PyObject *module);

/* greenlets.c */
int greenlets_setup(PyObject *module);
void greenlets_forget_interpreter(void);

/* stacks.c */
/* These two need no GIL. Each returns `size` bytes of JSON for the caller to free(), or NULL if there is no memory. */
char *stacks_describe_threads(size_t *size);
char *stacks_describe_forks(size_t *size);
void stacks_note_fork(bool hooks_ran);
void stacks_reset_in_child(ForkFacts fork);

#endif
