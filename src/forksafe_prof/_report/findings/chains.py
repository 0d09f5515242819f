"""Puts a part of the critical path into words, and makes a finding of it."""

from functools import cache, lru_cache, partial

from forksafe_prof._base.units import MS_NS
from forksafe_prof._report import frames, totals
from forksafe_prof._report.findings.finding import Finding, duration, percent
from forksafe_prof._report.frames import Function
from forksafe_prof._report.model import Process
from forksafe_prof._report.path.activity import Activity
from forksafe_prof._report.path.following import RUNNING, Charge, CriticalPath, largest, split, total_ns
from forksafe_prof._report.path.moments import State
from forksafe_prof._report.stacks import Stack

_LEAST_SHARE = 0.2
_LEAST_OF_ALL = 0.05
_LEAST_NS = 100 * MS_NS
_MOST_NAMED = 16
_AWAITED = {"sleep": "a timer", "socket": "a socket", "pipe": "a pipe", "lock": "another task or an executor"}
_DOING = {
    RUNNING: "computes",
    "core": "queues for a core",
    "gil": "queues for the GIL",
    "lock": "waits for a lock",
    "pipe": "waits for a pipe",
    "socket": "waits for a socket",
    "disk": "waits for the disk",
    "child": "waits for a child program",
    "sleep": "sleeps",
}


def is_costly(path: CriticalPath, cost_ns: float, least_share: float = _LEAST_SHARE) -> bool:
    return cost_ns >= max(_LEAST_NS, least_share * path.own_ns, _LEAST_OF_ALL * path.job.duration_ns)


def share_of_time(path: CriticalPath, ns: float) -> str:
    whose = "the stretch's" if path.job.whole else "the job's"
    return f"{percent(min(ns / max(path.job.duration_ns, 1), 1))} of {whose} time"


def doing(charge: Charge) -> str:
    """What the thread at the end of the chain does, as in "it sleeps"."""
    end, marks = charge.end, charge.end.stack.marks
    if marks & frames.MANAGER_CALL and not charge.is_idle:
        return "calls a manager"
    if marks & frames.GPU_SYNC:
        return "waits for the GPU"
    if charge.doing == RUNNING and not end.member.thread.has_cpu_clock:
        return "runs"
    if charge.doing == RUNNING:
        return "passes data" if marks & frames.TRANSFER else _DOING[RUNNING]
    if end.activity is Activity.PROGRAM:
        program = program_of(end)
        return f"waits for the child program {program.role}" if program else _DOING["child"]
    if marks & frames.AWAIT and charge.doing in _AWAITED:
        return f"awaits {_AWAITED[charge.doing]}"
    if end.activity is Activity.PEERS:
        return "waits in a collective"
    if end.activity is Activity.WORKERS:
        return "waits for its workers"
    if end.activity is Activity.IDLE and marks & frames.TRANSFER:
        return f"waits for {'room in ' if marks & frames.SEND else ''}a queue or pipe"
    if end.activity is Activity.IDLE and end.wait == "lock":
        return "waits to be woken"
    if end.activity is Activity.WORK and end.native and charge.doing == "lock":
        return "waits for its native threads"
    return _DOING.get(charge.doing, "waits")


def usual_doing(charges: list[Charge]) -> str:
    return largest(charges, doing) or "waits"


def program_of(state: State) -> Process | None:
    """The program that a thread waits for. A short one may not have been seen; its like will do."""
    process = state.member.process
    program = process.program_during(state.start_ns, state.end_ns)
    named = (p for p in process.programs[:_MOST_NAMED] if state.subject == f"pid {p.facts.get('os_pid')}")
    program = next(named, program)
    if not program and len({program.role for program in process.programs[:_MOST_NAMED]}) == 1:
        program = process.programs[0]
    while program and program.role in ("sh", "bash", "dash") and program.children:
        program = max(program.children, key=_cpu_and_life)
    return program


def _cpu_and_life(program: Process) -> tuple[float, int]:
    """In a shell's pipeline, the one that computes holds up the rest."""
    cpu_us = program.facts.get("cpu_us")
    return cpu_us if isinstance(cpu_us, int | float) else 0, program.life_ns


_words_for = lru_cache(maxsize=4096)(Function.__str__)


def _place(state: State) -> str:
    return _words_for(state.line or state.function)


def chain_of(charges: list[Charge]) -> str:
    """The commonest way from the job's first thread to these charges. Empty if they are that thread's own."""
    by_route = split(charges, lambda c: tuple((k.waiter.member.group, k.waiter.activity) for k in c.chain))
    by_places = split(next(iter(by_route.values())), lambda c: (doing(c), *map(_place, c.states())))
    charge = next(iter(by_places.values()))[0]
    states = charge.states()
    if len(states) == 1:
        return ""
    text = str(states[0].member.group)
    if states[0].member.group.size > 1:
        text = f"each of {text}"
    for link, following in zip(charge.chain, states[1:], strict=True):
        group = following.member.group
        text += f" waits in {_place(link.waiter)} for "
        if link.waiter.activity is Activity.LOCK:
            text += "a lock, whose holder"
        elif link.waiter.activity is Activity.GIL:
            text += "the GIL, whose holder"
        elif link.waiter.activity is Activity.PEERS:
            text += f"{following.member.process.role}, which"
        else:
            text += f"{group}, {'which' if group.size == 1 else 'where one'}"
    return f"{text} {doing(charge)} in {_place(charge.end)}"


def main_function(charges: list[Charge]) -> tuple[Function, list[Charge]]:
    """Where most of them end, and those that end there."""
    return next(iter(split(charges, lambda charge: charge.end.function).items()))


def finding_of(kind: str, title: str, cost_ns: float, charges: list[Charge], advice: str) -> Finding:
    """It names the function in which most of the charges end."""
    function, inside = main_function(charges)
    whole_ns = total_ns(inside)
    evidence = [chain] if (chain := chain_of(inside)) else []
    parts = {name: total_ns(found) / max(whole_ns, 1) for name, found in split(inside, doing).items()}
    shares = [f"{name} for {percent(share)}" for name, share in parts.items() if share >= 0.05]
    detail = f"{function.name} is on the critical path for {duration(whole_ns)}"
    if len(shares) > 1:
        detail += f"; of that time it {', '.join(shares)}"
    call_in = cache(partial(_library_call, function))
    for callee, found in list(split(inside, lambda charge: call_in(charge.end.stack)).items())[:1]:
        if total_ns(found) > whole_ns / 2:
            detail += f"; {percent(total_ns(found) / max(whole_ns, 1))} of its time is in {callee}"
    # The largest group first, since titles name that one, and the tables are quoted for the first process.
    by_group = split(inside, lambda charge: charge.end.member.group).values()
    processes = list(dict.fromkeys(p for it in by_group for p in split(it, lambda c: c.end.member.process)))
    hot_line = largest(inside, lambda charge: charge.end.line)
    return Finding(kind, title, round(cost_ns), [*evidence, detail], advice, processes, function, hot_line)


def _library_call(function: Function, stack: Stack) -> Function | None:
    """What the user's function has called, past any decorators."""
    callee = None
    while stack.parent and stack.function != function:
        callee = callee if callee and totals.is_wrapper(stack.function) else stack.function
        stack = stack.parent
    return callee
