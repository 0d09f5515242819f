"""Whether something could still have ended a long wait: a request, another program, or a timer."""

import re

from forksafe_prof._report import frames
from forksafe_prof._report.model import Process
from forksafe_prof._report.path.following import CriticalPath
from forksafe_prof._report.path.groups import top_of
from forksafe_prof._report.path.moments import Moment, State
from forksafe_prof._report.sources import source_of

_HAS_A_TIMEOUT = re.compile(r"\.wait\((?!\)|(timeout=)?None)")
_HAS_NO_TIMEOUT = re.compile(r"\.(wait|acquire)\(\)|\.wait_for\([^,]*\)$|^with\b")
_ENDS_THE_PROCESS = re.compile(r"\b(_exit|abort|kill|killpg)\(")
_WATCHDOG_LINES = 4
_QUEUE_JOINS = ("Queue.join", "JoinableQueue.join")
_OF_A_POOL = frames.POOL_WORKER | frames.POOL_FEEDER


def waits_for_an_event(state: State) -> bool:
    """Or for a timer: a watchdog's, or that of a loop which polls."""
    others = frames.TRANSFER | frames.POOL_WAIT | frames.POOL_FEEDER
    return state.wait == "lock" and bool(state.stack.marks & frames.SIGNAL) and not state.stack.marks & others


def has_a_timeout(path: CriticalPath, state: State) -> bool:
    """True only if its waking or its source shows one."""
    return waits_for_an_event(state) and (state.keeps_waking or _says(path, state, _HAS_A_TIMEOUT))


def is_heartbeat(path: CriticalPath, state: State) -> bool:
    """A pool's worker that sleeps has a task."""
    has_a_task = state.stack.marks & (_OF_A_POOL | frames.THREAD_TASK)
    return state.member.group in path.suppliers.background and not has_a_task


def was_cut_short(process: Process) -> bool:
    """So a wait that lasts to the end of the recording is not known to have ended."""
    return top_of(process.whole or process).facts.get("returned") is False


def timers_at(path: CriticalPath, moment: Moment) -> list[State]:
    """One thread for each place where threads may wake by themselves."""
    sites = {state.site: state for state in _states_at(moment)}
    return [
        state
        for state in sites.values()
        if is_heartbeat(path, state)
        or (waits_for_an_event(state) and not _says(path, state, _HAS_NO_TIMEOUT))
    ]


def may_be_woken(path: CriticalPath, moment: Moment, end: State, stuck: list[State]) -> bool:
    """`end` is where the critical path ends, and one of `stuck`."""
    states = _states_at(moment)
    if any(state.wait == "socket" for state in states):
        return True
    if any(not p.is_python and p.start_ns <= moment.time_ns < p.end_ns for p in path.job.processes):
        return True
    if any(s.wait == "pipe" and s.stack.own and not s.stack.marks & ~frames.SPAWN for s in states):
        return True
    if not (timers := timers_at(path, moment)):
        return False
    if any(state.keeps_waking for state in stuck) or _is_usual(path, end, stuck):
        return True
    # Only workers can end these two waits. If none has a task and the waiter goes on, it has given up.
    waits_in = end.stack.functions() if end.stack.marks & frames.POOL_WAIT else []
    if any(function.is_in("multiprocessing/pool.py") for function in waits_in):
        return any(state.stack.own and state.stack.marks & _OF_A_POOL for state in states)
    consumers = {state.member.group for state in stuck if state.stack.marks & frames.RECEIVE}
    is_join = consumers and any(function.name in _QUEUE_JOINS for function in waits_in)
    if is_join and all(waits_for_an_event(it) and it.member.group not in consumers for it in timers):
        return False
    return not end.is_last or any(_may_supply(path, timer, end) for timer in timers)


def _states_at(moment: Moment) -> list[State]:
    return [state for state in moment.all_states() if not state.member.process.is_helper]


def _says(path: CriticalPath, state: State, pattern: re.Pattern[str], count: int = 1) -> bool:
    """Of the source of `count` lines, from the user's own that is running."""
    if not state.stack.own or not (line := state.line):
        return False
    lines = (line._replace(line=line.line + offset) for offset in range(count))
    return any(map(pattern.search, source_of(lines, [state.member.process]).values()))


def _is_usual(path: CriticalPath, end: State, stuck: list[State]) -> bool:
    """It was waiting there when the recording began, or long waits there have ended before."""
    latest = {state.site: state for state in stuck}
    process = end.member.process.whole or end.member.process
    first_ns = next((row[0] for row in process.threads[0].segments), end.start_ns)
    # A new process can reach its wait before the first sample, but cannot have been there for long.
    is_new = process.facts.get("new") is True
    for state in (state for moment in path.moments for state in moment.all_states()):
        if state.site == end.site and state.start_ns <= first_ns and not is_new:
            return True
        last = latest.get(state.site)
        if last and state.end_ns <= last.start_ns and state.length_ns - state.blurred_ns > last.length_ns / 3:
            return True
    return False


def _may_supply(path: CriticalPath, timer: State, end: State) -> bool:
    """Whether the wait may have been for this timer, though it lasts to the end of the recording."""
    if not timer.stack.own:  # a library's monitor, unless it is to call the user's function
        is_timer = any(function.name == "Timer.run" for function in timer.stack.functions())
        return is_timer and not was_cut_short(end.member.process)
    # A heartbeat has woken often and brought nothing. One long sleep may be a slow producer's.
    is_harmless = timer.keeps_waking or _says(path, timer, _ENDS_THE_PROCESS, _WATCHDOG_LINES)
    return not (is_harmless and was_cut_short(end.member.process))
