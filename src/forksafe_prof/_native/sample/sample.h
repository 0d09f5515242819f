/* Reads the stacks of the program's threads: for samples, for `fsprof stacks`, and for the note of a fork. */
#ifndef FSPROF_SAMPLE_H
#define FSPROF_SAMPLE_H

#include "record/record.h"

/* sampler.c */
int sampler_setup(PyObject *module);

/* stacks.c */
/* These two need no GIL. Each returns `size` bytes of JSON for the caller to free(), or NULL if there is no memory. */
char *stacks_describe_threads(size_t *size);
char *stacks_describe_forks(size_t *size);
void stacks_note_fork(bool hooks_ran);
void stacks_reset_in_child(ForkFacts fork);
int stacks_setup(PyObject *module);

#endif
