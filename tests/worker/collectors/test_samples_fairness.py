"""With no free core, running time goes to the lines that used it, not to where threads are stopped."""

import ctypes
import itertools
import json
import os
import random
import statistics
from collections import Counter
from pathlib import Path

import pytest

from forksafe_prof._export.sample_results import sample_shortfalls
from forksafe_prof._spool import layout
from tests.seccomp import FILTER, REFUSE
from tests.worker.collectors.sampled import ONE_CORE, WORK, Job, load_with_sampler_source, preloading


def assert_work_gets_its_time_beside_a_clock_read(lab, prelude=""):
    """Reading a CPU clock makes the kernel notice that a slice is over. It takes about 1% of the time.

    The first rounds go to learning that. On a busy machine one sample can stand for much of a round, which
    the median ignores. Where the sampler is seldom let in at all, it must say so.
    """
    program = """
    import json, time
    def main():
        end = time.thread_time() + 0.15
        while time.thread_time() < end: work(15_000)
    edges_ns = [time.monotonic_ns()]
    for _ in range(18):
        main()
        edges_ns.append(time.monotonic_ns())
    tell(json.dumps(edges_ns))
    """
    job = Job(lab, WORK + program, rate=500, prefix=ONE_CORE, prelude=prelude)
    edges_ns = json.loads(job.program.hear(timeout_s=100))
    sampled = job.now()
    shares = [
        sampled.running_s("work", *edges) / (sampled.running_s("main", *edges) or 1)
        for edges in itertools.pairwise(edges_ns[7:])
    ]
    is_old = tuple(map(int, os.uname().release.split(".")[:2])) < (6, 12)
    is_filtered = "Seccomp:\t0" not in Path(f"/proc/{job.pid}/status").read_text()
    is_starved = (edges_ns[-1] - edges_ns[0]) / 1e9 > 5 * sampled.running_s("main")
    says_so = (is_old or is_filtered or is_starved) and sampled.decoder.lacks & layout.LACKS_FAIR_LOOKS
    assert statistics.median(shares) > 0.9 or says_so, shares


def test_a_line_where_the_scheduler_likes_to_stop_a_thread_does_not_get_its_time(lab):
    lab.spawn(*ONE_CORE, lab.python, "-c", "import time\nwhile time.process_time() < 30: pass")
    assert_work_gets_its_time_beside_a_clock_read(lab)


def test_a_rival_in_the_same_job_does_not_move_time_to_a_clock_read(lab):
    rival = """
    if not _os.fork():
        for _ in range(2_000_000_000): pass
        _os._exit(0)
    """
    assert_work_gets_its_time_beside_a_clock_read(lab, rival)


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
    sampled = job.until(lambda sampled: sampled.decoder.lacks & layout.LACKS_FAIR_LOOKS)
    shortfalls = sample_shortfalls(sampled.decoder, 0, sampled.decoder.latest_ns, 1000)
    assert "system calls may have too much of its running time" in "; ".join(shortfalls)


INTERRUPTED, PREEMPTED = 1, 2
STEPPED_SIGHTINGS = """
#include "sample/sightings.c"
static SightingTotals totals;
static RecentSightings recent;
static Sightings stacks[64];
void begin(void) {
    totals = (SightingTotals){0};
    recent = (RecentSightings){0};
    memset(stacks, 0, sizeof stacks);
}
bool are_too_few(void) { return totals.are_too_few; }
int see(int stack, Sighting sighting) {
    SeenStack found = {stack, 0, &stacks[stack]};
    return sighting_place(&totals, &recent, found, sighting, 1).node;
}
"""


@pytest.fixture(scope="module")
def stepped(tmp_path_factory):
    library = load_with_sampler_source(tmp_path_factory.mktemp("sightings"), STEPPED_SIGHTINGS)
    library.are_too_few.restype = ctypes.c_bool
    return library


@pytest.fixture
def sightings(stepped):
    stepped.begin()
    return stepped


def percents(sightings, count, fair_share, truth, preempted, seed=0):
    """What each stack gets, where fair looks and the others find the stacks in these proportions."""
    chance, found = random.Random(seed), Counter()
    for _ in range(count):
        is_fair = chance.random() < fair_share
        (stack,) = chance.choices(range(len(truth)), truth if is_fair else preempted)
        found[sightings.see(stack, INTERRUPTED if is_fair else PREEMPTED)] += 100 / count
    return [found[stack] for stack in range(len(truth))]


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
    assert percents(sightings, 20_000, fair_share, truth, preempted) == pytest.approx(truth, abs=3)


def test_a_hot_line_among_many_rare_ones_loses_nothing_in_a_short_capture(sightings):
    truth, found = [30] + [70 / 60] * 60, []
    for seed in range(50):
        sightings.begin()
        found.append(percents(sightings, 150, 0.3, truth, truth, seed)[0])
    assert statistics.mean(found) == pytest.approx(30, abs=2)


@pytest.mark.parametrize("fair_share", [0, 0.02, 0.15])
def test_the_code_that_runs_when_cores_become_scarce_keeps_its_time(sightings, fair_share):
    percents(sightings, 500, 1, [100], [100])
    truth = [0, 98, 1, 1]
    assert percents(sightings, 1000, fair_share, truth, truth) == pytest.approx(truth, abs=3)


def test_a_stack_that_is_new_is_shown_though_it_was_found_preempted(sightings):
    percents(sightings, 1000, 0.5, [100, 0], [0, 100])
    for stack in range(2, 64):
        sightings.see(0, INTERRUPTED)
        assert sightings.see(stack, PREEMPTED) == stack


def test_a_thread_that_stays_at_a_doubted_stack_is_shown_there_in_the_end(sightings):
    percents(sightings, 1000, 0.5, [100, 0], [0, 100])
    sightings.see(0, INTERRUPTED)
    assert [sightings.see(1, PREEMPTED) for _ in range(101)] == [0] * 100 + [1]


def test_fair_looks_are_said_to_be_too_few_only_while_they_are(sightings):
    verdicts = []
    for fair_share in (0.5, 0.02, 0.5):
        percents(sightings, 256, fair_share, [100], [100])
        verdicts.append(sightings.are_too_few())
    assert verdicts == [False, True, False]
