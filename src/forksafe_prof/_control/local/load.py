"""What keeps a job from its cores: other work on the machine, and its cgroups' quotas."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from forksafe_prof._base import procfs
from forksafe_prof._base.units import MS_NS
from forksafe_prof._control.local import cgroups
from forksafe_prof._native import core
from forksafe_prof._spool import layout

Cores = frozenset[int]
_BUSY_COLUMNS = (1, 2, 3, 6, 7, 8)  # of /proc/stat: user, nice, system, irq, softirq and steal
# A start time is rounded down, and a process can be born between the search for children and our look.
_START_SLACK_NS = 100 * MS_NS


def _busy_ns_by_core() -> dict[int, int]:
    """Empty if /proc/stat cannot tell. Some sandboxes fill it with zeros."""
    try:
        rows = [line.split() for line in core.read_file("/proc/stat", 1 << 20).splitlines()]
        busy = {
            int(row[0][3:]): sum(int(row[column]) for column in _BUSY_COLUMNS) * procfs.TICK_NS
            for row in rows
            if row and row[0].startswith(b"cpu") and row[0] != b"cpu"
        }
    except (OSError, ValueError, IndexError):
        return {}
    return busy if any(busy.values()) else {}


@dataclass
class _Member:
    stat: procfs.Stat
    cores: Cores
    # The CPU time of descendants that have gone, which we have counted. The kernel adds it to this
    # process's `reaped_cpu_ns` when it waits for them, and it must not count a second time.
    counted_ns: int = 0


class JobCpu:
    """The CPU time of a job's processes. A process stays one of them until it has been waited for."""

    def __init__(self) -> None:
        self.members: dict[int, _Member] = {}
        self._looked_ns: int | None = None

    def used_ns(self, pids: Iterable[int]) -> Counter[Cores] | None:
        """Since the last call, by the cores that it may have been on.

        None if that is unknown, because a process that was already running then has only now been named.
        """
        before, now_ns = self.members, core.now_ns()
        # Parents are read first. Otherwise a child could be read both by itself and as part of its parent.
        known = sorted(before, key=lambda pid: (before[pid].stat.start_ticks, pid))
        found = {pid: member for pid in dict.fromkeys((*known, *pids)) if (member := _member(pid))}
        stayed = {
            p for p in before.keys() & found.keys() if before[p].stat.start_ticks == found[p].stat.start_ticks
        }
        for pid in reversed(known):
            if pid not in stayed and (parent := before.get((gone := before[pid]).stat.ppid)):
                parent.counted_ns += gone.stat.cpu_ns + gone.stat.reaped_cpu_ns + gone.counted_ns

        used: Counter[Cores] = Counter()
        is_known = True
        for pid, member in found.items():
            stat = member.stat
            if pid in stayed:
                old = before[pid]
                reaped_ns = stat.reaped_cpu_ns - old.stat.reaped_cpu_ns - old.counted_ns
                member.counted_ns = max(-reaped_ns, 0)
                used[member.cores] += stat.cpu_ns - old.stat.cpu_ns + max(reaped_ns, 0)
            elif self._looked_ns is not None and stat.start_ns > self._looked_ns - _START_SLACK_NS:
                used[member.cores] += stat.cpu_ns + stat.reaped_cpu_ns
            else:
                is_known = False
        self.members, self._looked_ns = found, now_ns
        return used if is_known else None


def _member(pid: int) -> _Member | None:
    try:
        return _Member(stat, frozenset(os.sched_getaffinity(pid))) if (stat := procfs.stat(pid)) else None
    except OSError:
        return None


@dataclass
class _Totals:
    groups: list[cgroups.Group]
    other_ns: int = 0
    throttled_ns: int = 0


class Load:
    def __init__(self) -> None:
        self._job = JobCpu()
        self._totals: dict[str, _Totals] = {}
        self._looked_ns = 0
        self._busy_ns: dict[int, int] = {}
        self._quotas: dict[cgroups.Group, cgroups.Quota] = {}

    def look(self, workers: dict[str, int], others: Iterable[int]) -> dict[str, bytes]:
        """From the pids of the workers and of the rest of the job, to `layout.LOAD` rows for each worker."""
        # We are not the job, but our time is no sign of a busy machine either.
        used_ns = self._job.used_ns((os.getpid(), *workers.values(), *others))
        now_ns, members = core.now_ns(), self._job.members
        cores = {worker: members[pid].cores for worker, pid in workers.items() if pid in members}
        other_ns = self._other_ns(set(cores.values()), used_ns)
        totals = {w: self._totals.get(w) or _Totals(cgroups.groups_of(workers[w])) for w in cores}
        groups = {group for total in totals.values() for group in total.groups}
        quotas = {group: quota for group in groups if (quota := cgroups.quota_of(group))}
        stopped_ns = {group: q.stopped_ns_since(self._quotas.get(group, q)) for group, q in quotas.items()}

        rows = dict.fromkeys(totals, b"")
        for worker, total in totals.items():
            limiting = quotas.keys() & total.groups
            facts = min((quotas[group].cores for group in limiting), default=0), cores[worker] in other_ns
            # A new worker's rows begin at the last look if they can, since it may not live until the next.
            if worker not in self._totals and self._looked_ns and limiting <= self._quotas.keys():
                rows[worker] += layout.LOAD.pack(self._looked_ns, 0, 0, *facts)
            total.other_ns += other_ns.get(cores[worker], 0)
            total.throttled_ns += max(map(stopped_ns.__getitem__, limiting), default=0)
            rows[worker] += layout.LOAD.pack(now_ns, total.other_ns, total.throttled_ns, *facts)
        self._totals, self._looked_ns, self._quotas = totals, now_ns, quotas
        return rows

    def _other_ns(self, wanted: set[Cores], used_ns: Counter[Cores] | None) -> dict[Cores, int]:
        """Since the last look. What may have been the job's own time is never given as other work."""
        before, self._busy_ns = self._busy_ns, _busy_ns_by_core()
        known = [cores for cores in wanted if cores <= self._busy_ns.keys()]
        if used_ns is None:
            return dict.fromkeys(known, 0)
        return {
            cores: sum(self._busy_ns[number] - before[number] for number in cores & before.keys())
            - sum(ns for its_cores, ns in used_ns.items() if not cores.isdisjoint(its_cores))
            for cores in known
        }
