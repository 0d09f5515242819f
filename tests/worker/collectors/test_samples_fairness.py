"""With no free core, running time goes to the lines that used it, not to where threads are stopped."""

import ctypes
import random
from collections import Counter

import pytest

from forksafe_prof._export.sample_results import sample_shortfalls
from tests.seccomp import FILTER, REFUSE
from tests.worker.collectors.sampled import (
    ONE_CORE,
    WORK,
    Job,
    assert_work_gets_its_time_beside_a_clock_read,
    load_with_sampler_source,
    preloading,
)


def test_rivals_in_the_same_job_do_not_move_time_to_a_clock_read(lab):
    rivals = """
    for _ in range(2):
        if not _os.fork():
            for _ in range(2_000_000_000): pass
            _os._exit(0)
    """
    assert_work_gets_its_time_beside_a_clock_read(lab, rivals)


def test_a_sampler_that_may_not_ask_for_a_short_slice_does_not_move_time_to_a_clock_read(lab):
    lab.compile_library(FILTER)
    sandbox = f"    assert __import__('ctypes').CDLL('./library.so').forbid({REFUSE}) == 0"
    assert_work_gets_its_time_beside_a_clock_read(lab, sandbox)


NO_WORD_OF_OUR_WAITS = """
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
int open64(const char *path, int flags, int mode) {
    char own[64];
    int length = sprintf(own, "/proc/self/task/%ld/sched", syscall(SYS_gettid));
    return strncmp(path, own, length) ? syscall(SYS_openat, -100, path, flags, mode) : (errno = EACCES, -1);
}
"""


def test_a_process_with_no_look_that_is_known_to_be_fair_says_so(lab):
    program = "    work(10**12)"
    job = Job(lab, WORK + program, rate=1000, prefix=ONE_CORE, env=preloading(lab, NO_WORD_OF_OUR_WAITS))
    sampled = job.until(lambda sampled: sampled.decoder.lacks)
    shortfalls = sample_shortfalls(sampled.decoder, 0, sampled.decoder.latest_ns, 1000)
    assert "system calls may have too much of its running time" in "; ".join(shortfalls)


STEPPED_SIGHTINGS = """
#include "sample/sightings.c"
static SightingTotals totals;
static Sightings stacks[64];
static int last;
void begin(void) { totals = (SightingTotals){0}, memset(stacks, 0, sizeof stacks), last = 0; }
/* Returns the stack that gets the time. */
int see(int stack, bool is_fair) {
    if (is_fair || !sighting_is_misleading(&totals, &stacks[stack], &stacks[last])) last = stack;
    sighting_count(&totals, &stacks[stack], is_fair ? SEEN_INTERRUPTED : SEEN_PREEMPTED);
    return last;
}
"""


@pytest.fixture(scope="module")
def sightings(tmp_path_factory):
    return load_with_sampler_source(tmp_path_factory.mktemp("sightings"), STEPPED_SIGHTINGS)


@pytest.mark.parametrize("fair_share", [0.2, 0.5, 0.9])
@pytest.mark.parametrize(
    ("truth", "preempted"),
    [
        ([1, 60, 39], [100, 0, 0]),
        ([40, 50, 10], [100, 0, 0]),
        ([5, 5, 70, 20], [40, 20, 31, 9]),
        ([70, 20, 9, 1], [70, 20, 9, 1]),
    ],
    ids=["a brief call", "a call that also takes time", "two calls and the tick", "the tick alone"],
)
def test_stacks_get_their_true_shares_wherever_threads_are_stopped(sightings, truth, preempted, fair_share):
    sightings.begin()
    chance, found = random.Random(0), Counter()
    for _ in range(20_000):
        is_fair = chance.random() < fair_share
        (stack,) = chance.choices(range(len(truth)), truth if is_fair else preempted)
        found[sightings.see(stack, ctypes.c_bool(is_fair))] += 100 / 20_000
    assert [found[stack] for stack in range(len(truth))] == pytest.approx(truth, abs=3)


def test_a_stack_that_is_new_is_shown_though_it_was_found_preempted(sightings):
    sightings.begin()
    for stack in range(1, 64):
        for _ in range(20):
            sightings.see(0, ctypes.c_bool(True))
        assert sightings.see(stack, ctypes.c_bool(False)) == stack
