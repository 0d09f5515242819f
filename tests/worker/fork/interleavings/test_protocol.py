"""Explores interleavings of the shipped fork protocol, its Python and its C together. See world.py.

Each cast runs under every schedule that departs once from the usual order, and under seeded random ones:
FSPROF_TEST_SCHEDULES of them. The clock stands still while anyone can run, so a wait that only a deadline
can end is a lost wake-up or a deadlock.
"""

import os

import pytest

from tests.worker.fork.interleavings.build import Edit, NativeBuilder
from tests.worker.fork.interleavings.scheduler import Violation, as_usual, at_random, departing_at
from tests.worker.fork.interleavings.world import World

RANDOM_SCHEDULES = int(os.environ.get("FSPROF_TEST_SCHEDULES", "150"))

pytestmark = pytest.mark.timeout(120 + RANDOM_SCHEDULES // 10)

# Before the colon, parts that are done in turn. After it, parts that are done at once, by a thread each.
# The value is what must happen under some schedule, or the cast would not test what it is for.
CASTS = {
    "start: fork fork guarded": "",
    "start no_daemon: fork_twice fork": "",
    "start: fork_in_guard fork set_role": "",
    "start: set_role_in_guard set_role fork": "",
    "start capture fork_unresumed: resume fork": "",
    "start capture fork_unresumed: resume stop": "",
    ": fork start": "",
    "creation_fails: fork start": "no monitor thread",
    "start ask main_thread_is_late creation_fails: fork take_call": "no config thread",
    "start capture: fork stop": "",
    "start: fork stop_then_start": "",
    "start capture: stop start": "",
    "start capture: stop stop_then_start flight": "",
    "start flight: stop set_role": "",
    "start capture: stop exit": "",
    "start capture: fork exit": "",
    ": start exit": "",
    "start: flight exit": "",
    "start: capture fork": "sampling",
    "start: capture stop": "sampling",
    "start capture: end_capture flight": "sampling",
    "start flight: end_flight capture fork": "sampling",
    "start ask main_thread_is_late: fork fork set_role": "work by the config thread",
    "start ask main_thread_is_late: take_call stop": "work by the config thread",
    "start ask main_thread_is_late: take_call ask fork": "work by the main thread",
    "start ask work_forks: take_call fork": "a fork inside work",
    "start: slow_fork late_fork late_fork": "a turn between forks",
    "start stuck_config: fork_thrice_past_stuck guarded": "fork-overrun",
    "start stuck_monitor: fork stop": "stuck",
    "start creation_fails: fork capture": "no sampler thread",
}


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return NativeBuilder(tmp_path_factory.mktemp("interleavings"))


def explore(world, cast, random_schedules):
    """Returns how many schedules it tried."""
    given, parts = (half.split() for half in cast.split(":"))
    widths = []
    world.play(given, parts, as_usual, widths)
    departures = [(step, rank) for step, width in widths for rank in range(1, width)]
    for step, rank in departures:
        world.play(given, parts, departing_at(step, rank))
    for seed in range(random_schedules):
        world.play(given, parts, at_random(seed))
    return 1 + len(departures) + random_schedules


@pytest.mark.parametrize("cast", CASTS)
def test_no_interleaving_breaks_the_protocol(cast, builder, record_property):
    world = World(builder.load())
    record_property("schedules", explore(world, cast, RANDOM_SCHEDULES))
    assert not CASTS[cast] or CASTS[cast] in world.seen


THREADS, SAMPLING, MONITOR = "runtime/threads.c", "sample/sampling.c", "monitor/monitor.c"
PROTOCOL, GUARD = "fork/protocol.py", "fork/guard.py"
TAKE_GUARD = "self.guard.acquire_exclusive(deadline_ns, core.work_thread_key())"
NO_WAKE_UP = "only a deadline can end the wait"

# The edits, a cast, and what the check must then say.
BUGS = {
    "the fork takes no guard": (
        [Edit(PROTOCOL, TAKE_GUARD, "True")],
        "start: fork fork guarded",
        "guarded work",
    ),
    "a reader does not look for a writer again": (
        [
            Edit(
                GUARD,
                "if not self._writers:\n                    return",
                "if True:\n                    return",
            )
        ],
        "start: fork fork guarded",
        "guarded work",
    ),
    "the lock wakes nobody": (
        [Edit("fork/lock.py", "self._changed.notify()", "pass")],
        "start flight: stop set_role",
        NO_WAKE_UP,
    ),
    "the fork joins under the guard, which the work waits for": (
        [
            Edit(PROTOCOL, TAKE_GUARD, "True"),
            Edit(PROTOCOL, "threads_left = ", f"{TAKE_GUARD}; threads_left = "),
            Edit(
                "lifecycle.py",
                "not protocol.guard.acquire_shared(0)",
                "not protocol.guard.acquire_shared(NEVER_NS)",
            ),
        ],
        "start ask main_thread_is_late: fork fork set_role",
        NO_WAKE_UP,
    ),
    "a call waits for the guard while it holds the lock": (
        [
            Edit(
                "lifecycle.py",
                "if protocol.guard.acquire_shared(0)",
                "if protocol.guard.acquire_shared(deadline_ns)",
            )
        ],
        "start: set_role_in_guard set_role fork",
        NO_WAKE_UP,
    ),
    "a starter does not look for a fork again": (
        [Edit(THREADS, "if (!thread_must_leave(thread)) return true;", "return true;")],
        "start capture fork_unresumed: resume fork",
        "a fork saw|started during a fork",
    ),
    "a thread that leaves does not look whether it is wanted again": (
        [Edit(THREADS, "while (take_if_needed(thread));", "while (false);")],
        "start capture: end_capture flight",
        "in the end",
    ),
    "a fork does not wait for the kernel": (
        [Edit(THREADS, "if (id && os_thread_exists(id)) return false;", "")],
        "start: capture fork",
        "a fork saw",
    ),
    "the main thread stands in without taking the place": (
        [Edit(THREADS, "if (!SWAP_IF(thread->is_taken, 0, 1)) return;", "")],
        "start ask main_thread_is_late: take_call stop",
        "two threads are in the config",
    ),
    "each fork waits for a stuck thread": (
        [Edit(THREADS, "STORE(thread->given_up_ns, LOAD(thread->busy_ns));", "")],
        "start stuck_config: fork_thrice_past_stuck guarded",
        "the same stuck thread",
    ),
    "a failed creation keeps the place": (
        [Edit(THREADS, "if (code) release(thread);", "")],
        "start creation_fails: fork capture",
        NO_WAKE_UP,
    ),
    "the sampler does not look for a late offer": (
        [Edit(SAMPLING, "if (LOAD(offered[CAPTURE]) || LOAD(offered[FLIGHT]))", "if (false)")],
        "start capture: end_capture flight",
        "in the end",
    ),
    "the monitor polls without looking for a wake-up": (
        [Edit(MONITOR, "LOAD(self->wakeups) == wakeups && ppoll", "ppoll")],
        "start: capture fork",
        NO_WAKE_UP,
    ),
}


@pytest.mark.parametrize("name", BUGS)
def test_the_check_finds_a_bug_that_is_put_back(name, builder):
    bug, cast, found = BUGS[name]
    assert cast in CASTS
    with pytest.raises(Violation, match=found):
        explore(World(builder.load(bug), bug), cast, random_schedules=5000)  # it stops at the first find
