"""No thread of ours is shown as the program's, however short its life or slow its start."""

import textwrap

import pytest

from tests.support import wait_for
from tests.worker.collectors.sampled import Job, find_thread, preloading
from tests.worker.test_no_free_descriptor import USE_UP

CAUSES = {  # what makes each thread start
    "fsprof-monitor": "os.waitpid(os.fork() or os._exit(0), 0)",
    "fsprof-files": "fill_segments()",
}

# Holds the next thread of one name, for as long as the folder `held` exists.
LIBRARY = r"""
#define _GNU_SOURCE
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
enum { PR_SET_NAME = 15, AT_FDCWD = -100 }; /* their headers declare the two functions otherwise */
static const char *wanted, *moment;
static _Atomic int wanted_in, chosen, was_held;

void hold(const char *name, const char *when) {
    wanted = strdup(name), moment = strdup(when), wanted_in = getpid();
}

static void hold_once(void) {
    if (syscall(SYS_gettid) != chosen || was_held++) return;
    for (mkdir("held", 0700); access("held", F_OK) == 0;) usleep(1000);
}

int prctl(int option, long a, long b, long c, long d) {
    if (option == PR_SET_NAME && wanted_in == getpid() && !chosen && !strcmp((char *)a, wanted)) {
        chosen = syscall(SYS_gettid);
        if (!strcmp(moment, "before its name")) hold_once();
    }
    return syscall(SYS_prctl, option, a, b, c, d);
}

int open64(const char *path, int flags, int mode) {
    hold_once();
    char name_file[64];
    snprintf(name_file, sizeof name_file, "/proc/self/task/%d/comm", chosen);
    if (!strcmp(path, name_file) && !strcmp(moment, "until its name is sought")) {
        mkdir("sought", 0700);
        for (; syscall(SYS_tgkill, getpid(), chosen, 0) == 0; usleep(1000)) rmdir("held");
    }
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
"""


def job_that_holds(lab, thread, moment):
    program = f"""
    import ctypes, os
    exec({textwrap.dedent(USE_UP)!r})
    def fill_segments():
        for _ in range(300):
            use_up()  # each time, since the monitor may have had a number for a moment
            with forksafe_prof.span("filler", text="x" * 1000): pass
    hear()
    ctypes.CDLL(None).hold({thread.encode()!r}, {moment.encode()!r})
    {CAUSES[thread]}
    os.closerange(30, 50)  # the trace needs descriptors
    tell("done")
    """
    job = Job(lab, program, env=preloading(lab, LIBRARY))
    job.now()
    wait_for(lambda: find_thread(job.pid, "fsprof-monitor"))  # or the first one could be held
    job.tell()
    return job


def sampled_threads(job):
    assert job.hear() == "done"
    samples = job.now().samples
    job.finish()
    return {sample.tid for sample in samples}


@pytest.mark.parametrize(
    ("thread", "moment"),
    [("fsprof-monitor", "before its name"), ("fsprof-files", "before its name"), ("fsprof-files", "at work")],
)
def test_one_that_the_sampler_finds(lab, thread, moment):
    job = job_that_holds(lab, thread, moment)
    wait_for((lab.folder / "held").exists)
    job.now(), job.now()  # the second look began after the thread did
    (lab.folder / "held").rmdir()
    assert sampled_threads(job) == {job.pid}


def test_one_that_ends_before_the_sampler_has_read_its_name(lab):
    job = job_that_holds(lab, "fsprof-files", "until its name is sought")
    assert sampled_threads(job) == {job.pid}
    assert (lab.folder / "sought").exists()
