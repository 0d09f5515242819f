"""Every thread of every worker of this host, now: from the worker if it answers, and else from the kernel."""

import json
import os
import time

from forksafe_prof._base.fields import Fields
from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._control.daemon.remote import Daemon, ensure_running
from forksafe_prof._control.local.capturing import NoMatchError
from forksafe_prof._control.local.discovery import first_environment, reports_from_outside, wait_for_workers
from forksafe_prof._control.local.stack_sources import Sources
from forksafe_prof._native import core
from forksafe_prof._report.live.idle import mark_idle
from forksafe_prof._report.live.places import StackData, locate, own_frame_at
from forksafe_prof._report.live.worlds import has_peers
from forksafe_prof._spool.selection import Selection

TIMEOUT_NS = 2 * SECOND_NS
_BETWEEN_LOOKS_NS = SECOND_NS
_OF_A_STACK = ("frames", "depth", "cut_at", "torn", "own_at", "sources")
_STATES = {"R": "running", "S": "sleeping", "D": "in uninterruptible sleep", "T": "stopped", "Z": "ended"}
_STATES |= {"t": "stopped by a debugger", "X": "ended", "I": "idle"}


def take_stacks(directory: str, selection: Selection, timeout_ns: int = TIMEOUT_NS) -> list[StackData]:
    """Plain data, which docs/hangs.md describes, in order of pid. Raises NoMatchError if there is none."""
    ensure_running(directory)
    with Daemon(directory) as daemon:
        python_processes = wait_for_workers(daemon, directory)
        reports = _ask(daemon, timeout_ns)
        reports += reports_from_outside(python_processes, reports)
        workers = [_worker(report) for report in reports if selection.includes_report(report)]
        if not workers:
            raise NoMatchError(reports, python_processes)
        if ranks := [worker for worker in workers if worker["answered"] and has_peers(worker)]:
            _look_again(daemon, ranks, timeout_ns)
    sources, by_pid = Sources(), {int(report["pid"]): report for report in reports}
    for worker in workers:
        sources.add_to(worker, int(by_pid[worker["pid"]].get("started_ns", 0)))
        mark_idle(worker)
    return sorted(workers, key=lambda worker: worker["pid"])


def group_stacks(workers: list[StackData]) -> list[StackData]:
    """Threads with equal stacks, of any number of workers and hosts. The rarest come first."""
    groups: dict[str, StackData] = {}
    for worker in workers:
        for thread in worker["threads"] if worker["answered"] else ():
            stack = {name: thread[name] for name in _OF_A_STACK if name in thread}
            group = groups.setdefault(repr(stack), stack | {"threads": []})
            owner = {name: worker[name] for name in ("host", "pid", "role", "step")}
            group["threads"].append(owner | {name: thread[name] for name in thread if name not in stack})
    return sorted(groups.values(), key=lambda group: len(group["threads"]))


def _ask(daemon: Daemon, timeout_ns: int) -> list[Fields]:
    return [report for report in daemon.ask("stacks", timeout_ns) if report["state"] != "exited"]


def _look_again(daemon: Daemon, ranks: list[StackData], timeout_ns: int) -> None:
    """Healthy ranks wait for each other all the time, so one look says nothing of who is stuck."""
    began_ns = core.now_ns()
    naps = {
        thread["tid"]: _naps(rank["pid"], thread["tid"])
        for rank in ranks
        for thread in rank["threads"]
        if thread["state"] == _STATES["S"]
    }
    time.sleep(_BETWEEN_LOOKS_NS / SECOND_NS)
    after_s = (core.now_ns() - began_ns) / SECOND_NS
    reports = {int(report["pid"]): report for report in _ask(daemon, timeout_ns)}
    for rank in ranks:
        if rank["pid"] not in reports or not (later := _worker(reports[rank["pid"]]))["answered"]:
            continue
        rank["second_look"] = {"after_s": after_s, "step": later["step"]}
        paths = {thread["tid"]: locate(thread).path for thread in later["threads"]}
        for thread in rank["threads"]:
            tid = thread["tid"]
            thread["moved"] = paths.get(tid) != locate(thread).path
            thread["slept"] = bool(naps.get(tid)) and naps[tid] == _naps(rank["pid"], tid)


def _naps(pid: int, tid: int) -> str:
    """How often a thread that is asleep has gone to sleep. It is empty if the thread is not asleep."""
    status = _read(f"/proc/{pid}/task/{tid}/status")
    count = status.partition("\nvoluntary_ctxt_switches:")[2].partition("\n")[0]
    return count if "\nState:\tS" in status else ""


def _worker(report: Fields) -> StackData:
    pid = int(report["pid"])
    worker: StackData = {"host": os.uname().nodename, "pid": pid, "ppid": int(report["ppid"])}
    worker |= {name: report.get(name, "") for name in ("role", "job", "command")}
    worker |= _membership(report) | {"step": None, "step_age_s": None, "second_look": None}
    reason = report.get("reason") or "its forksafe-prof cannot report stacks"
    if "answer.threads" in report:
        own_pid = int(report["worker"].partition("-")[0])  # differs from `pid` inside a container
        try:
            answer = json.loads(report["answer.threads"])
            if "fault" in answer:
                return _silent(worker, answer["fault"])
            threads = _threads(answer)
            forks = [_fork(fork) for fork in json.loads(report["answer.forks"])]
            loops = {(loop["tid"], loop["interpreter"]): _tasks(loop) for loop in answer.get("loops", ())}
            for thread in threads:
                thread |= _kernel_state(pid if pid == own_pid else 0, thread["tid"])
                thread |= loops.get((thread["tid"], thread["interpreter"]), {})
            found = {"threads": threads, "threads_left_out": answer["left_out"], "forks": forks}
            return worker | _step(report) | {"answered": True, "reason": ""} | found
        except (ValueError, LookupError, TypeError):
            reason = "its answer cannot be read"
    return _silent(worker, reason)


def _membership(report: Fields) -> StackData:
    numbers = {name: report.get(name, "") for name in ("rank", "world_size")}
    environment = first_environment(int(report["pid"])) if numbers["rank"] else {}
    host, port = environment.get("MASTER_ADDR"), environment.get("MASTER_PORT")
    return {name: int(text) if text.isdecimal() else None for name, text in numbers.items()} | {
        "backend": report.get("backend", ""),
        "master": f"{host}:{port}" if host and port else "",
    }


def _step(report: Fields) -> StackData:
    """Only of a report that is an answer: a silent worker's is the last that it sent."""
    age_ns = report.get("answer.step_age_ns")
    return {
        "step": int(report.get("step", 0)) or None,
        "step_age_s": int(age_ns) / SECOND_NS if age_ns else None,
    }


def _silent(worker: StackData, reason: str) -> StackData:
    silence = {"answered": False, "reason": reason, "threads_left_out": 0, "forks": []}
    return worker | silence | {"threads": _kernel_threads(worker["pid"])}


def _threads(answer: StackData) -> list[StackData]:
    threads: list[StackData] = []
    for entry in answer["threads"]:
        stack = answer["threads"][entry["like"]] if "like" in entry else entry
        # Earlier releases send the names apart.
        name = entry["name"] if "name" in entry else answer["names"].get(str(entry["key"]), "")
        threads.append(
            {"tid": entry["tid"], "name": name, "interpreter": entry.get("interpreter", 0)}
            | {"holds_gil": entry.get("gil", False)}
            | _stack(stack)
        )
    return threads


def _stack(entry: StackData) -> StackData:
    frames = [{"name": name, "file": file, "line": line} for name, file, line in reversed(entry["frames"])]
    cut_at, is_torn = entry.get("cut_at", 0), entry.get("torn", False)
    stack = {"frames": frames, "depth": entry["depth"], "cut_at": cut_at, "torn": is_torn}
    return stack | {"own_at": own_frame_at(frames)}


def _tasks(loop: StackData) -> StackData:
    """The rarest stacks come first."""
    groups: list[StackData] = []
    for entry in loop["tasks"]:
        if "like" not in entry:
            groups.append({"kind": loop["kind"], "count": loop["counts"][len(groups)], "names": []})
            groups[-1] |= _stack(entry)
        if entry["name"]:
            groups[entry.get("like", -1)]["names"].append(entry["name"])
    groups.sort(key=lambda group: (group["count"], repr(group["frames"])))
    return {"tasks": groups, "tasks_left_out": loop["left_out"], "tasks_unread": loop.get("unread", False)}


def _fork(fork: StackData) -> StackData:
    """With no note, as after a fork from C, `forker` is None."""
    note = fork.get("note", {"threads": [], "left_out": 0})
    threads = _threads(note)
    return {
        "parent": fork["parent"],
        "age_s": fork["age_ns"] / SECOND_NS,
        "forker": threads[0] if threads else None,
        "other_threads": threads[1:],
        "threads_left_out": note["left_out"],
    }


def _kernel_threads(pid: int) -> list[StackData]:
    try:
        tids = sorted(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []
    names = {tid: _read(f"/proc/{pid}/task/{tid}/comm").rstrip("\n") for tid in tids}
    unknown = {"interpreter": 0, "holds_gil": False} | _stack({"frames": [], "depth": 0})
    return [
        {"tid": tid, "name": name} | unknown | _kernel_state(pid, tid)
        for tid, name in names.items()
        if not name.startswith("fsprof-")
    ]


def _kernel_state(pid: int, tid: int) -> StackData:
    """`wchan` is the kernel function that it sleeps in. Both are empty where /proc does not say."""
    letter = _read(f"/proc/{pid}/task/{tid}/stat").rpartition(")")[2][1:2]
    wchan = _read(f"/proc/{pid}/task/{tid}/wchan").strip()
    return {"state": _STATES.get(letter, letter), "wchan": "" if wchan == "0" else wchan}


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
