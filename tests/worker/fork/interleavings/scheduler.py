"""Runs threads one at a time, switching only where a schedule says, on a clock of its own.

A schedule is a function of a step's number and site. It returns a Departure, or None to go on as usual: a
thread runs until it waits, and then the one that has waited longest runs. The clock moves when all wait, or
when a schedule picks a thread whose timer is nearly due.
"""

import ctypes
import functools
import random
import re
import traceback
from typing import NamedTuple

from greenlet import getcurrent, greenlet

from forksafe_prof._base.units import MS_NS, NEVER_NS, SECOND_NS

BEGINNING, AFTER_WAIT = "its beginning", "a wait"
MOST_STEPS = 100_000
EARLY_NS = 15 * MS_NS  # how far a schedule may move the clock in all: too little to reach any deadline


class Violation(Exception):
    pass


class Departure(NamedTuple):
    rank: int  # which of the other threads runs instead, from 1
    hold_steps: int = 0  # for how long the usual order then passes over the thread that was stopped


class Task:
    """A thread."""

    def __init__(self, name, number, is_ours, per_thread):
        self.name, self.id, self.is_ours, self.per_thread = name, number, is_ours, per_thread
        self.condition, self.deadline_ns = None, NEVER_NS
        self.is_idle = False  # it waits by the program's choice, and not in our code
        self.held_until = 0  # a step
        self.greenlet = None


class Scheduler:
    def __init__(self, core):
        self._core = core
        self._no_locals = bytes(len(core.per_thread))

    def reset(self):
        self.tasks = []  # the one that runs comes first
        self.current = None
        self.stall_ns = 0  # how long the program may yet wait in our code while no thread can run
        self.widths = None  # set it to a list to learn how many choices each step has
        self._main = getcurrent()
        self._schedule, self._steps, self._spawned = None, 0, 0
        self._switches, self._violation = [], None
        self.set_clock(SECOND_NS)

    def set_clock(self, now_ns):
        self.now_ns = now_ns
        self._core.set_clock(now_ns)

    def spawn(self, name, function, is_ours=False):
        self._spawned += 1
        task = Task(f"{name}#{self._spawned}", self._spawned, is_ours, self._no_locals)
        task.greenlet = greenlet(lambda: self._run_task(task, function), self._main)
        self.tasks.append(task)

    def run(self, schedule=None, settle_ns=0):
        """Until the program's threads have ended, and ours have nothing to do within `settle_ns` of that."""
        self._schedule, self._steps = schedule, 0
        self._early_ns, self._settle_ns, self._end_ns = self.now_ns + EARLY_NS, settle_ns, None
        while not self._violation and (task := self._pick_after_wait()):
            self._enter(task)
            task.greenlet.switch()  # comes back when a thread ends, or none can run
        self.current = None
        self.check(not self._violation, self._violation)

    def check(self, condition, message):
        if condition:
            return
        self._violation = message
        if getcurrent() is not self._main:
            self._main.switch()
        for task in self.tasks:
            # Freeing a greenlet throws an exception into it, which the C frames on its stack cannot pass on.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(task.greenlet))
        raise Violation(
            "\n  ".join([message, *(f"{who} {what} {where}" for who, what, where in self._switches)])
        )

    def fail_with_traceback(self):
        self.check(False, traceback.format_exc())

    def switch_point(self, site):
        if not self.current:
            return
        self._steps += 1
        if self._steps > MOST_STEPS:
            self.check(False, "a thread spins")
        if not self._schedule:
            return
        if self.widths is not None:
            self.widths.append((self._steps, len(self._choices())))
        if departure := self._schedule(self._steps, site):
            choices = self._choices()
            if len(choices) > 1:
                self._switches.append((self.current.name, "is stopped before", site))
                self.current.held_until = self._steps + departure.hold_steps
                self._switch_to(choices[1 + (departure.rank - 1) % (len(choices) - 1)])

    def wait(self, site, condition, deadline_ns=NEVER_NS, is_idle=False):
        task = self.current
        if condition() or deadline_ns <= self.now_ns:
            return
        task.condition, task.deadline_ns, task.is_idle = condition, deadline_ns, is_idle
        self._switches.append((task.name, "waits in", site))
        self._switch_to(self._pick_after_wait())
        task.condition, task.deadline_ns, task.is_idle = None, NEVER_NS, False

    def sleep(self, duration_ns):
        self.wait("sleep", lambda: False, self.now_ns + duration_ns, is_idle=True)

    def step_aside(self):
        """As usual, each other thread that can run does so first."""
        self.tasks.append(self.tasks.pop(0))
        self._switch_to(self._pick_after_wait())

    def _run_task(self, task, function):
        try:
            self.switch_point(BEGINNING)
            function()
        except Exception:
            self.fail_with_traceback()
        self._switches.append((task.name, "ends", ""))
        self.tasks.remove(task)
        self.current = None

    def _ready(self):
        now_ns = self.now_ns
        return [it for it in self.tasks if not it.condition or it.deadline_ns <= now_ns or it.condition()]

    def _choices(self):
        ready = self._ready()
        return ready + [it for it in self.tasks if it.deadline_ns <= self._early_ns and it not in ready]

    def _pick_after_wait(self):
        if ready := self._ready():
            self._steps += 1
            if not self._schedule:
                return ready[0]
            choices = self._choices()
            if self.widths is not None:
                self.widths.append((self._steps, len(choices)))
            if departure := self._schedule(self._steps, AFTER_WAIT):
                return choices[departure.rank % len(choices)]
            return next((task for task in ready if task.held_until <= self._steps), ready[0])
        first = min(self.tasks, key=lambda task: task.deadline_ns, default=None)
        program = [task for task in self.tasks if not task.is_ours]
        if waiting := [task.name for task in program if not task.is_idle]:
            self.check(first.deadline_ns < NEVER_NS, f"deadlock: {waiting}")
            if not any(task.is_idle and task.deadline_ns < NEVER_NS for task in program):
                self.stall_ns -= first.deadline_ns - self.now_ns
                self.check(self.stall_ns >= 0, f"only a deadline can end the wait of {waiting}")
        if waiting or any(task.deadline_ns < NEVER_NS for task in program):
            return first
        self._end_ns = self._end_ns or self.now_ns + self._settle_ns
        return first if first and first.deadline_ns <= self._end_ns else None

    def _enter(self, task):
        """Makes `task` the current one, or with None, none."""
        if previous := self.current:
            previous.per_thread = bytes(self._core.per_thread)
            self.tasks.remove(previous)
            self.tasks.append(previous)
        self.current = task
        if task:
            task.held_until = 0
            self._core.per_thread[:] = task.per_thread
            self.tasks.remove(task)
            self.tasks.insert(0, task)
            if task.condition and task.deadline_ns > self.now_ns and not task.condition():
                self.set_clock(task.deadline_ns)

    def _switch_to(self, task):
        self._enter(task)
        (task.greenlet if task else self._main).switch()


def as_usual(step, site):
    return None


def departing_at(only_step, rank):
    return lambda step, site: Departure(rank) if step == only_step else None


@functools.cache
def _subject(site):
    """The variable that a step of C uses, or the function that a step of Python is in."""
    return re.findall(r"\w+", re.sub(r"\[.*?\]", "", site))[-1]


def at_random(seed):
    """Switches often at a few lines or variables, and nowhere else.

    A race needs a few switches close to certain steps, and long runs between them. Switching everywhere with
    one probability seldom gives both.
    """
    dice = random.Random(seed)
    group = dice.choice([str, _subject])
    share, rate = dice.choice([0.05, 0.15, 0.3]), dice.choice([0.1, 0.4])
    group_rates, site_rates = {}, {BEGINNING: 0.5, AFTER_WAIT: dice.choice([0, 0.2])}

    def schedule(step, site):
        if site not in site_rates:
            site_rates[site] = group_rates.setdefault(group(site), rate if dice.random() < share else 0)
        if site_rates[site] and dice.random() < site_rates[site]:
            return Departure(dice.randrange(1, 61), dice.choice([0, dice.randrange(300)]))
        return None

    return schedule
