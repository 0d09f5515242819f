"""The CPU quotas that hold for a process, and for how long they have stopped it."""

from typing import NamedTuple

from forksafe_prof._native import core

_ROOT = "/sys/fs/cgroup"


class Group(NamedTuple):
    folder: str
    is_version_2: bool


class Quota(NamedTuple):
    """One cgroup's setting, and its counters so far."""

    allowed_ns: int  # of CPU time in each period
    period_ns: int
    throttled_periods: int
    throttled_ns: int  # the sum over all cores

    @property
    def cores(self) -> float:
        return self.allowed_ns / self.period_ns

    def stopped_ns_since(self, before: "Quota") -> int:
        """In wall time. In a period in which it is throttled, each core that the group wants either runs,
        which uses up the quota, or is throttled. So those two times together tell how many cores that is."""
        periods = self.throttled_periods - before.throttled_periods
        throttled_ns = max(self.throttled_ns - before.throttled_ns, 0)
        wanted = self.cores + throttled_ns / max(periods, 1) / self.period_ns
        return round(throttled_ns / max(wanted, 1))


def _read(path: str) -> str:
    return core.read_file(path, 1 << 16).decode(errors="surrogateescape")


def groups_of(pid: int) -> list[Group]:
    """Its cgroup for the CPU, and all above that.

    In a container some of the folders may not exist, and the root is the container's own group.
    """
    try:
        lines = [line.split(":", 2) for line in _read(f"/proc/{pid}/cgroup").splitlines()]
    except OSError:
        return []
    paths = {name: line[2] for line in lines if len(line) == 3 for name in line[1].split(",")}
    is_version_2 = "cpu" not in paths
    if (path := paths.get("" if is_version_2 else "cpu")) is None:
        return []
    parts = [_ROOT if is_version_2 else f"{_ROOT}/cpu", *filter(None, path.split("/"))]
    if ".." in parts:  # it is outside our cgroup namespace, so none of the groups that we see holds it
        return []
    return [Group("/".join(parts[:length]), is_version_2) for length in range(len(parts), 0, -1)]


def quota_of(group: Group) -> Quota | None:
    try:
        if group.is_version_2:
            allowed_us, period_us = map(int, _read(f"{group.folder}/cpu.max").split())
        else:
            allowed_us = int(_read(f"{group.folder}/cpu.cfs_quota_us"))
            period_us = int(_read(f"{group.folder}/cpu.cfs_period_us"))
        if allowed_us <= 0 or period_us <= 0:
            return None
        counters = dict(line.split() for line in _read(f"{group.folder}/cpu.stat").splitlines())
        name, unit_ns = ("throttled_usec", 1000) if group.is_version_2 else ("throttled_time", 1)
        throttled_ns = int(counters[name]) * unit_ns
        return Quota(allowed_us * 1000, period_us * 1000, int(counters["nr_throttled"]), throttled_ns)
    except (OSError, ValueError, KeyError):  # version 2 says "max" for no quota
        return None
