"""Other work on the machine, and cgroups' quotas, as the owner of a capture reads them."""

import os
from types import SimpleNamespace

import pytest

from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._control.local import cgroups, load
from forksafe_prof._export.resources import describe_load

WORKER = 10**8  # pids from here up are made up


class Machine:
    """Stands in for /proc and /sys/fs/cgroup. It has two cores, and a look is taken every second."""

    def __init__(self, monkeypatch, folder):
        self.now_ns, self.busy_s, self.processes, self.files = 100 * SECOND_NS, [1, 1], {}, {}
        self._load, self._path = load.Load(), folder / "worker.load"
        core = SimpleNamespace(now_ns=lambda: self.now_ns, read_file=self._read)
        monkeypatch.setattr(load, "core", core)
        monkeypatch.setattr(cgroups, "core", core)
        monkeypatch.setattr(load.procfs, "stat", self._stat)
        monkeypatch.setattr(load.os, "sched_getaffinity", lambda pid: self.processes[pid].cores)
        self.us, self.worker = self.start(os.getpid(), 1), self.start(WORKER, 1)

    def _read(self, path, limit):
        rows = (
            f"cpu{n} {round(s * 50)} 0 0 7 7 0 0 {round(s * 50)} 0 0\n" for n, s in enumerate(self.busy_s)
        )
        if (text := ({"/proc/stat": "".join(rows)} | self.files).get(path)) is None:
            raise FileNotFoundError(path)
        return text.encode()

    def _stat(self, pid):
        return SimpleNamespace(**vars(self.processes[pid])) if pid in self.processes else None

    def start(self, pid, ppid, cores=(0, 1)):
        times = {"start_ns": self.now_ns, "start_ticks": self.now_ns, "cpu_ns": 0, "reaped_cpu_ns": 0}
        self.processes[pid] = SimpleNamespace(pid=pid, ppid=ppid, cores=cores, **times)
        return self.processes[pid]

    def run(self, process, seconds):
        process.cpu_ns += round(seconds * SECOND_NS)
        self.busy_s[process.cores[0]] += seconds

    def reap(self, process):
        self.processes[process.ppid].reaped_cpu_ns += process.cpu_ns + process.reaped_cpu_ns
        del self.processes[process.pid]

    def look(self):
        self.now_ns += SECOND_NS
        with open(self._path, "ab") as file:
            file.write(self._load.look({"worker": WORKER}, self.processes)["worker"])

    def keys(self):
        return describe_load(str(self._path), 101 * SECOND_NS, self.now_ns)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


@pytest.mark.parametrize("other_s", [0, 0.4])
def test_the_job_its_ended_children_and_our_command_are_not_other_work(machine, other_s):
    machine.look()
    shell = machine.start(WORKER + 1, WORKER)
    compiler = machine.start(WORKER + 2, shell.pid)
    machine.run(compiler, 0.8)
    machine.run(machine.us, 0.2)
    machine.look()
    machine.run(compiler, 0.4)
    machine.reap(compiler)
    machine.reap(shell)
    machine.run(unseen := machine.start(WORKER + 3, WORKER), 0.2)
    machine.reap(unseen)
    machine.busy_s[1] += other_s
    machine.look()
    machine.run(machine.worker, 1)
    machine.look()
    assert machine.keys() == {"other_cpu_us": other_s * 1e6}


def test_only_the_cores_that_it_may_use_count(machine):
    machine.worker.cores = (0,)
    peer = machine.start(WORKER + 1, 1, cores=(1,))
    machine.look()
    machine.run(peer, 0.6)
    machine.busy_s = [machine.busy_s[0] + 0.2, machine.busy_s[1] + 0.4]
    machine.look()
    assert machine.keys() == {"other_cpu_us": 200_000}


def test_a_process_that_joins_late_was_not_other_work_before(machine):
    late = machine.start(WORKER + 1, 1)
    del machine.processes[late.pid]
    machine.look()
    machine.run(late, 1)
    machine.processes[late.pid] = late
    machine.look()
    assert machine.keys() == {"other_cpu_us": 0}


@pytest.mark.parametrize(
    "text", [None, "", "cpu0 0 0 0 0 0 0 0 0\ncpu1 0 0 0 0 0 0 0 0", "cpu0 1 1", "cpu0" + " 1" * 9]
)
def test_other_work_is_absent_if_proc_stat_cannot_tell(machine, text):
    machine.files["/proc/stat"] = text
    machine.look()
    machine.look()
    assert machine.keys() == {}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("summed_ms", "wall_ms"), [(500, 500), (1500, 750)], ids=["one core", "two cores"])
def test_an_ancestors_quota_and_the_wall_time_for_which_it_throttled(machine, version, summed_ms, wall_ms):
    def set_group(name, quota_us, periods, throttled_ns):
        if version == 2:
            files = {"max": f"{quota_us or 'max'} 100000\n"}
            files["stat"] = f"nr_throttled {periods}\nthrottled_usec {throttled_ns // 1000}\n"
        else:
            files = {"cfs_quota_us": f"{quota_us or -1}\n", "cfs_period_us": "100000\n"}
            files["stat"] = f"nr_throttled {periods}\nthrottled_time {throttled_ns}\n"
        root = "/sys/fs/cgroup" + "/cpu" * (version == 1)
        machine.files |= {f"{root}/{name}/cpu.{key}": text for key, text in files.items()}

    lines = "0::/a/b/c\n" if version == 2 else "3:cpuset:/\n2:cpu,cpuacct:/a/b/c\n0::/\n"
    machine.files[f"/proc/{WORKER}/cgroup"] = lines
    set_group("a/b/c", None, 0, 0)
    set_group("a/b", 400_000, 0, 0)
    set_group("a", 50_000, 3, SECOND_NS)
    machine.look()
    set_group("a", 50_000, 13, SECOND_NS + summed_ms * MS_NS)
    machine.look()
    assert machine.keys() == {"cpu_quota": 0.5, "throttled_us": wall_ms * 1000, "other_cpu_us": 0}


def test_a_trace_has_other_work_and_the_cpu_time_of_programs(lab):
    trace = lab.record("""
        import glob, os, subprocess
        from forksafe_prof._base import procfs
        from forksafe_prof._spool import layout
        def size(): return sum(map(os.path.getsize, glob.glob(os.environ["FSPROF_DIR"] + "/spools/*/*.load")))
        child = subprocess.Popen(["sh", "-c", "while :; do :; done"])
        wait_for(lambda: procfs.stat(child.pid).cpu_ns >= 50e6)
        before = size()
        wait_for(lambda: size() >= before + 3 * layout.LOAD.size)
        child.kill()
    """)
    (process,), (program,) = trace.processes.values(), trace.data["fsprof"]["programs"]
    assert process["other_cpu_us"] >= 0
    assert program["cpu_us"] >= 50_000
