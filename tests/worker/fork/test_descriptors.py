"""A new descriptor takes the lowest free number, which the program may be about to use for one of its own."""

import pytest

# Steps in just after a thread other than the main one has made a socket or a pipe.
LIBRARY = """
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

volatile int steps, tries, verdict, intruder, replaced;

static void step_in(const char *call, int fd) {
    if (syscall(SYS_gettid) == getpid() || strcmp(call, getenv("CALL"))) return;
    if (intruder && !replaced) replaced = dup2(intruder, fd);
    tries++;
    int before = steps;
    usleep(1000);
    verdict = steps == before ? 1 : 2;
}

int socket(int domain, int type, int protocol) {
    int fd = syscall(SYS_socket, domain, type, protocol);
    return step_in("socket", fd), fd;
}

int pipe2(int ends[2], int flags) {
    int result = syscall(SYS_pipe2, ends, flags);
    return step_in("pipe2", ends[0]), result;
}
"""
PRELUDE = """
        import ctypes, os, socket, forksafe_prof as fp
        names = "steps tries verdict intruder replaced".split()
        steps, tries, verdict, intruder, replaced = (ctypes.c_int.in_dll(ctypes.CDLL(None), n) for n in names)
"""


@pytest.fixture(params=["socket", "pipe2"])
def env(request, lab):
    lab.compile_library(LIBRARY)
    lab.start_daemon()
    return {"LD_PRELOAD": lab.folder / "library.so", "CALL": request.param}


def test_the_main_thread_stands_still_while_the_monitor_makes_one(lab, env):
    """A stall can use up the pause's deadline, or pass for a pause. So it takes several children in a row."""
    program = """
        fp.start()
        wait_for(lambda: fp.status()["connected"])
        verdicts, verdict.value = [], 0
        while verdicts[-5:] != [1] * 5:
            if not (pid := os.fork()):
                while not verdict.value:
                    steps.value += 1
                os._exit(verdict.value)
            verdicts.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            assert len(verdicts) < 100, verdicts
    """
    lab.run(PRELUDE + program, env=env)


def test_a_file_that_the_program_puts_in_its_place_stays_the_programs(lab, env):
    program = """
        near, far = socket.socketpair()
        far.send(b"for the program")
        intruder.value = near.fileno()
        fp.start()
        wait_for(lambda: replaced.value and fp.status()["connected"])
        fp.stop()
        assert os.path.sameopenfile(replaced.value, near.fileno())
        assert near.recv(100, socket.MSG_DONTWAIT) == b"for the program"
    """
    lab.run(PRELUDE + program, env=env)


@pytest.mark.parametrize("env", ["pipe2"], indirect=True)
def test_a_pipe_that_cannot_be_made_is_tried_again_only_at_each_tick(lab, env):
    """Each try pauses the program. Its one free number of 58 or more goes to the socket."""
    program = """
        import resource, time
        resource.setrlimit(resource.RLIMIT_NOFILE, (59, 59))
        began = time.monotonic()
        fp.start()
        while tries.value < 4:
            pass
        assert time.monotonic() - began > 0.5
    """
    lab.run(PRELUDE + program, env=env)
