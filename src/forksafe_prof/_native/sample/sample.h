/* Reads the stacks of the program's threads: for samples, for `fsprof stacks`, and for the note of a fork. */
#ifndef FSPROF_SAMPLE_H
#define FSPROF_SAMPLE_H

#include "record/record.h"

/* sampler.c */
int sampler_setup(PyObject *module);

/* stacks.c */
void stacks_keep_thread_names(bool program_has_other_threads);
void stacks_drop_thread_names(void);
void stacks_note_fork(bool hooks_ran);
void stacks_reset_in_child(ForkFacts fork);
int stacks_setup(PyObject *module);

#endif
