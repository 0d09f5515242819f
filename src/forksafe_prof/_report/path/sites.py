"""Corrects the activities that one stack cannot tell, by all that was seen at its line, and by its source.

A call into C has no frame. So a lock, a `SimpleQueue` and a library's own wait look alike, and so do work
and an MPI rank that spins.
"""

import re
from collections import Counter

from forksafe_prof._report import frames
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import Job
from forksafe_prof._report.path import locks
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.moments import Moment, State
from forksafe_prof._report.sources import source_of
from forksafe_prof._report.stacks import Stack

_TAKES_A_LOCK = re.compile(r"^with\b|acquire\(|\b(flock|lockf)\(")
_TAKES_AN_ITEM = re.compile(r"\.get\b")
_MPI_CALL = re.compile(
    r"(comm|world)\w*\.(barrier|bcast|(all)?(gather|reduce)v?|scatterv?|alltoallv?|recv|sendrecv)\(", re.I
)
_LEAST_ROUND_TRIP_CPU = 0.015  # a client that uses less is waiting in one call, as for a manager's queue
_LEAST_HELD = 0.85


def correct_activities(job: Job, moments: list[Moment]) -> None:
    states = list(dict.fromkeys(state for moment in moments for state in moment.all_states()))
    unclear = (s for s in states if s.activity is Activity.LOCK or s.member.process.rank is not None)
    lines = {state.lines.function for state in unclear if state.lines.function.is_own_code()}
    texts = source_of(lines, job.processes)
    _find_collectives(states, texts)
    _find_idle_clients(states)
    _find_readers_of_programs(states)
    _find_locks(states, moments, texts)


def _find_collectives(states: list[State], texts: dict[Function, str]) -> None:
    spinning = {line for line, text in texts.items() if _MPI_CALL.search(text)}
    for state in states:
        if state.member.process.rank is None:
            continue
        if state.lines.function in spinning:
            state.activity, state.running = Activity.PEERS, 0
        elif state.activity is Activity.LOCK and state.stack.marks & frames.BACKWARD:
            state.activity = Activity.PEERS  # DDP waits for its all-reduce there


def _find_idle_clients(states: list[State]) -> None:
    spare: dict[Function | None, float] = {}
    for state in states:
        if state.stack.marks & frames.MANAGER_CALL:
            cpu_ns = (state.running - _LEAST_ROUND_TRIP_CPU) * state.shown_ns
            spare[state.line] = spare.get(state.line, 0) + cpu_ns
    for state in states:
        if state.activity is Activity.MANAGER and spare[state.line] < 0:
            state.activity = Activity.IDLE


def _find_readers_of_programs(states: list[State]) -> None:
    """A plain read of a pipe, while a child program runs, is as a rule a read of its output."""
    for state in states:
        if state.wait == "pipe" and state.activity is Activity.IDLE and state.stack.own:
            is_plain = not state.stack.marks & (frames.TRANSFER | frames.SIGNAL)
            if is_plain and state.member.process.program_during(state.start_ns, state.end_ns):
                state.activity = Activity.PROGRAM


def _find_locks(states: list[State], moments: list[Moment], texts: dict[Function, str]) -> None:
    """With no other sign, a wait is for a lock if some thread is nearly always just past its line."""
    waited: Counter[Stack] = Counter()
    held: Counter[Stack] = Counter()
    for moment in moments:
        waiters = {state.lines: state for state in moment.all_states() if state.activity is Activity.LOCK}
        positions = locks.Positions(moment) if waiters else None
        for site, state in waiters.items():
            waited[site] += 1
            held[site] += bool(positions and positions.past(state, [locks.place_of(site)]))
    for state in states:
        if state.activity is not Activity.LOCK or locks.is_acquire(state.stack.function):
            continue
        text = texts.get(state.lines.function, "")
        if state.stack.marks & frames.MANAGER_LOCK or state.subject.startswith("semaphore"):
            continue
        if _TAKES_A_LOCK.search(text):
            continue
        if _TAKES_AN_ITEM.search(text):
            state.activity = Activity.IDLE
        elif text or held[state.lines] < _LEAST_HELD * waited[state.lines]:
            state.activity = Activity.SLEEP
