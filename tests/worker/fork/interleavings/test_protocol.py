"""Explores interleavings of the shipped guard, lock, thread and protocol code.

Each cast runs under every schedule that departs once from round-robin order, and under seeded random ones.
The clock stands still while anyone can run, so a deadline that passes is a lost wake-up or a deadlock.
"""

import os
import random

import pytest

from forksafe_prof._base import diagnostics
from forksafe_prof._base.units import MS_NS, NEVER_NS
from forksafe_prof._worker.fork import guard, lock, protocol, threads
from tests.worker.fork.interleavings.scheduler import Core, Scheduler, Violation

# Thousands of threads start and are traced, which is slow on a free-threaded build.
pytestmark = pytest.mark.timeout(900)

MODULES = (guard, lock, protocol, threads)
RANDOM_SCHEDULES = int(os.environ.get("FSPROF_TEST_SCHEDULES", "100"))


class World:
    """A process with a config thread. Each public method is what one thread of the program does."""

    def __init__(self, choose, monkeypatch, protocol_class):
        self._scheduler = Scheduler({module.__file__ for module in MODULES}, choose)
        self._core = Core(self._scheduler)
        for module in MODULES:
            monkeypatch.setattr(module, "core", self._core)
        self._protocol, self._lock = protocol_class(self._core.FutexEvent()), lock.Lock()
        self._in_guard, self._in_lock = set(), set()
        self._callbacks_left = 2
        self._is_stuck = False
        self._thread = self._protocol.threads.add("config", self._callback, 0)
        self._wanted = {self._thread}
        self._thread.start()

    def _play(self, cast):
        self._is_stuck = "stuck" in cast
        for number, part in enumerate(cast):
            if part != "stuck":
                self._scheduler.spawn(f"{part} {number}", getattr(self, part))
        self._scheduler.run()
        allowed = 0 if not self._is_stuck else 1 + ("exit" in cast)
        if len(self._scheduler.timeouts) > allowed + (self._is_stuck and cast.count("fork") > 1):
            raise Violation(f"only a deadline ended the wait of {self._scheduler.timeouts}")
        for thread in self._core.threads if not self._is_stuck else ():
            expected = "running" if thread in self._wanted and "exit" not in cast else "idle"
            if thread.state != expected:
                raise Violation(f"a thread ended up {thread.state}, not {expected}")

    def _callback(self):
        self._section(self._in_guard, stuck=self._is_stuck)
        self._callbacks_left -= 1
        return 0 if self._callbacks_left > 0 else NEVER_NS

    def _section(self, occupants, stuck=False):
        me = self._scheduler.current
        occupants.add(me)
        self._scheduler.wait(lambda: not stuck)
        occupants.remove(me)

    def fork(self):
        self._protocol.before()
        for _ in range(2):
            if not self._scheduler.timeouts:
                others = self._in_guard - {self._scheduler.current}
                self._scheduler.check(not others, "a fork cut a guarded callback")
                self._scheduler.check(
                    all(j.state == "idle" for j in self._core.threads), "a thread saw the fork"
                )
            self._scheduler.wait()
        self._protocol.after_in_parent()
        self._protocol.resume()

    def fork_twice(self):
        self.fork()
        self.fork()

    def slow_fork(self):
        """Long enough that the next forker gives the threads a turn."""
        self._protocol.before()
        self._scheduler.now_ns += 25 * MS_NS
        self._scheduler.wait()
        self._protocol.after_in_parent()
        self._protocol.resume()

    def read(self, inside=None):
        assert self._protocol.guard.acquire_shared(NEVER_NS)
        inside() if inside else self._section(self._in_guard)
        self._protocol.guard.release_shared()

    def fork_inside_guard(self):
        self.read(self.fork)

    def _call(self, action):
        assert self._lock.acquire(NEVER_NS)
        self._scheduler.check(not self._in_lock, "two threads hold the lock")
        self._section(self._in_lock)
        self.read(action)
        self._lock.release()

    def start(self):
        def add_sampler():
            self._wanted.add(self._protocol.threads.add("sampler", self._callback, 0))
            self._protocol.threads.resume()

        self._call(add_sampler)

    def stop(self):
        self._wanted.discard(self._thread)
        self._call(lambda: self._protocol.threads.remove(self._thread))
        assert self._protocol.threads.join_removed(NEVER_NS)
        self._scheduler.check(self._thread.state == "idle", "stop() left a thread")

    def exit(self):
        self._protocol.at_exit()
        self._scheduler.check(self._is_stuck or self._thread.state == "idle", "exit left a thread")


def explore(cast, monkeypatch, protocol_class=protocol.ForkProtocol):
    def play(choose, schedule):
        with monkeypatch.context() as patch:
            try:
                World(choose, patch, protocol_class)._play(cast)
            except Violation as violation:
                raise Violation(f"{violation}, under {schedule}") from None
            finally:
                diagnostics.clear()

    widths = []
    play(lambda width: widths.append(width) or 0, "round-robin")
    for point, width in enumerate(widths):
        for choice in range(1, width):
            choices = iter([0] * point + [choice])
            play(lambda width, choices=choices: next(choices, 0), f"choice {choice} at point {point}")
    for seed in range(RANDOM_SCHEDULES):
        dice = random.Random(seed)
        rate = dice.choice([0.02, 0.1, 0.4])
        play(lambda width, d=dice, r=rate: d.randrange(width) if d.random() < r else 0, f"seed {seed}")


@pytest.mark.parametrize(
    "cast",
    [
        "fork fork read",
        "fork fork stop",
        "fork fork exit",
        "fork_twice start stop",
        "fork_inside_guard read start",
        "slow_fork fork fork",
        "fork fork read stop exit",
        "stuck fork_twice read exit",
    ],
)
def test_no_interleaving_deadlocks_cuts_a_callback_or_loses_a_thread(cast, monkeypatch):
    explore(cast.split(), monkeypatch)


class JoinsUnderTheGuard(protocol.ForkProtocol):
    def before(self):
        self.guard.acquire_exclusive(NEVER_NS)
        for thread in list(self.threads._wanted):
            thread.signal()
            thread.wait_gone(NEVER_NS)


class TakesNoGuard(protocol.ForkProtocol):
    def before(self):
        self.threads.halt(NEVER_NS)


@pytest.mark.parametrize(
    ("broken", "cast", "found"),
    [
        (JoinsUnderTheGuard, "fork", "only a deadline ended the wait"),
        (TakesNoGuard, "fork read", "cut a guarded callback"),
    ],
)
def test_the_check_finds_a_bug_that_is_put_back(broken, cast, found, monkeypatch):
    with pytest.raises(Violation, match=found):
        explore(cast.split(), monkeypatch, broken)
