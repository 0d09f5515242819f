"""The deadlock that the fork protocol exists to rule out.

1. The config thread wakes, and is held just before it takes the guard in shared mode.
2. The main thread forks. Its wait for the config thread runs out, and it takes the guard exclusively.
3. The config thread is let go, and asks for the guard.
4. A hook that now joins the config thread waits for a thread that waits for the hook.

So our work never waits for the guard, and no hook joins.
"""

import pytest

from tests.worker.fork import OVERRUNNING

PROGRAM = """
import os, sys, threading
import forksafe_prof as fp, probes
from forksafe_prof._worker.fork.hooks import protocol
from forksafe_prof._native import core
from forksafe_prof._base.units import NEVER_NS

let_go_when, hook = sys.argv[1:]
guard, main = protocol.guard, core.thread_key()
is_held, may_go, was_refused = threading.Event(), threading.Event(), threading.Event()
take_shared, take_exclusive = guard.acquire_shared, guard.acquire_exclusive

def held_before_the_guard(deadline_ns):
    if core.thread_key() == main or may_go.is_set():
        return take_shared(deadline_ns)
    is_held.set()                                                    # 1
    may_go.wait()
    if take_shared(NEVER_NS if hook == "wait-and-join" else deadline_ns):  # 3
        return True
    was_refused.set()
    return False

def with_the_guard_held(*args):
    result = take_exclusive(*args)                                   # 2
    if let_go_when == "guard-is-held":
        may_go.set()
    if hook != "shipped":
        tell("joining")
        core.halt_threads(NEVER_NS)                                  # 4
    return result

def still_inside_the_fork():
    if let_go_when == "guard-is-held":
        was_refused.wait()

os.register_at_fork(before=still_inside_the_fork)  # registered before ours, so it runs after ours
guard.acquire_shared, guard.acquire_exclusive = held_before_the_guard, with_the_guard_held
fp.start()
probes.block_until(is_held.is_set)
if (pid := os.fork()) == 0:
    os._exit(0 if fp.status()["state"] == "armed" else 1)
may_go.set()
assert os.waitpid(pid, 0)[1] == 0
assert [problem["name"] for problem in fp.status()["problems"]] == ["fork-overrun"]
tell("forked")
probes.await_callbacks(probes.CONFIG)
"""


@pytest.mark.parametrize("let_go_when", ["guard-is-held", "fork-has-returned"])
def test_a_fork_does_not_wait_for_a_config_thread_that_wants_the_guard(lab, let_go_when):
    assert lab.run(PROGRAM, let_go_when, "shipped", env=OVERRUNNING) == "forked\n"


@pytest.mark.parametrize(
    ("let_go_when", "hook"),
    [("guard-is-held", "wait-and-join"), ("fork-has-returned", "join")],
    ids=["work that waits for the guard", "a join under the guard"],
)
def test_the_same_interleaving_hangs_a_hook_that_joins_under_the_guard(lab, let_go_when, hook):
    program = lab.start(PROGRAM, let_go_when, hook, env=OVERRUNNING)
    assert program.hear() == "joining"
    with pytest.raises(TimeoutError):
        program.hear(timeout_s=1.5)
