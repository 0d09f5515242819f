"""Every thread of every worker of this host, now: from the worker if it answers, and else from the kernel."""

import json
import os
from typing import Any

from forksafe_prof._base.fields import Fields
from forksafe_prof._base.units import SECOND_NS
from forksafe_prof._control.daemon.remote import Daemon, ensure_running
from forksafe_prof._control.local.capturing import NoMatchError
from forksafe_prof._control.local.discovery import reports_from_outside, wait_for_workers
from forksafe_prof._spool.selection import Selection

StackData = dict[str, Any]

TIMEOUT_NS = 2 * SECOND_NS
_OF_A_STACK = ("frames", "depth", "cut_at", "torn")
_STATES = {"R": "running", "S": "sleeping", "D": "in uninterruptible sleep", "T": "stopped", "Z": "ended"}
_STATES |= {"t": "stopped by a debugger", "X": "ended", "I": "idle"}


def take_stacks(directory: str, selection: Selection, timeout_ns: int = TIMEOUT_NS) -> list[StackData]:
    """Plain data, which docs/hangs.md describes, in order of pid. Raises NoMatchError if there is none."""
    ensure_running(directory)
    with Daemon(directory) as daemon:
        python_processes = wait_for_workers(daemon, directory)
        reports = [report for report in daemon.ask("stacks", timeout_ns) if report["state"] != "exited"]
    reports += reports_from_outside(python_processes, reports)
    workers = [_worker(report) for report in reports if selection.includes_report(report)]
    if not workers:
        raise NoMatchError(reports, python_processes)
    return sorted(workers, key=lambda worker: worker["pid"])


def group_stacks(workers: list[StackData]) -> list[StackData]:
    """Threads with equal stacks, of any number of workers and hosts. The rarest come first."""
    groups: dict[str, StackData] = {}
    for worker in workers:
        for thread in worker["threads"] if worker["answered"] else ():
            stack = {name: thread[name] for name in _OF_A_STACK if name in thread}
            group = groups.setdefault(repr(stack), stack | {"threads": []})
            owner = {name: worker[name] for name in ("host", "pid", "role")}
            group["threads"].append(owner | {name: thread[name] for name in thread if name not in stack})
    return sorted(groups.values(), key=lambda group: len(group["threads"]))


def _worker(report: Fields) -> StackData:
    pid = int(report["pid"])
    worker: StackData = {"host": os.uname().nodename, "pid": pid, "ppid": int(report["ppid"])}
    worker |= {name: report.get(name, "") for name in ("role", "job", "command")}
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
            return worker | {"answered": True, "reason": ""} | found
        except (ValueError, LookupError, TypeError):
            reason = "its answer cannot be read"
    return _silent(worker, reason)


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
    return {"frames": frames, "depth": entry["depth"], "cut_at": cut_at, "torn": is_torn}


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
    unknown = {"interpreter": 0, "holds_gil": False, "frames": [], "depth": 0, "cut_at": 0, "torn": False}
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
