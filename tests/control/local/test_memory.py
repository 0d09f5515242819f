"""What the owner of a capture reads of its processes' memory, and what that may cost."""

import os
from collections import Counter
from threading import current_thread
from types import SimpleNamespace

import pytest

from forksafe_prof._base import procfs
from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._control.local import memory, private_memory
from forksafe_prof._spool import layout
from tests.patience import LONG_NS
from tests.support import wait_for

MB = 10**6


@pytest.mark.parametrize("is_walked", [True, False])
def test_the_private_size_of_a_forked_child_is_what_it_wrote(lab, monkeypatch, is_walked):
    program = lab.start("""
        import mmap, os
        data = mmap.mmap(-1, 200_000_000, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        unused = mmap.mmap(-1, 200_000_000, mmap.MAP_PRIVATE)
        if os.fork():
            os.wait()
        else:
            data[:50_000_000:4096] = bytes(len(range(0, 50_000_000, 4096)))
            tell(os.getpid())
            hear()
    """)
    pid = int(program.hear())
    monkeypatch.setattr(private_memory, "LARGEST_WALKED_BYTES", 10**12 * is_walked)
    resident, shared = procfs.resident_bytes(pid)
    sizes = private_memory.read_sizes(pid, resident, resident - shared)
    assert 45 * MB < sizes.private < 60 * MB
    assert sizes.private < sizes.proportional < sizes.resident if is_walked else not sizes.proportional
    assert (procfs.stat(pid).is_forked, procfs.stat(program.pid).is_forked) == (True, False)
    program.finish()
    assert private_memory.read_sizes(pid, resident, resident - shared) is None


class Job:
    """Forked workers on a made-up clock. A walk takes 8 ms, and a reading 0.05."""

    def __init__(self, monkeypatch, count, size=lambda seconds: 500 * MB, faults=lambda seconds: 0):
        self.now_ns, self.cpu_ns = SECOND_NS, Counter()  # by thread
        self.walk_wall_ns = 0

        def stat(pid):
            self.cpu_ns[current_thread()] += MS_NS // 20
            return SimpleNamespace(start_ticks=1, is_forked=True, faults=faults(self.now_ns / 1e9))

        def read_sizes(pid, resident, anonymous):
            self.cpu_ns[current_thread()] += 8 * MS_NS
            self.now_ns += self.walk_wall_ns
            return private_memory.Sizes(resident, MB, MB)

        monkeypatch.setattr(memory, "core", SimpleNamespace(now_ns=lambda: self.now_ns))
        monkeypatch.setattr(
            memory, "time", SimpleNamespace(thread_time_ns=lambda: self.cpu_ns[current_thread()])
        )
        monkeypatch.setattr(memory, "_WALK_DEADLINE_NS", LONG_NS)
        monkeypatch.setattr(memory, "read_sizes", read_sizes)
        monkeypatch.setattr(procfs, "stat", stat)
        monkeypatch.setattr(procfs, "resident_bytes", lambda pid: (round(size(self.now_ns / 1e9)), 0))
        self.watch = memory.MemoryWatch()
        for pid in range(count):
            self.watch.add(str(pid), pid)

    def run(self, seconds):
        """For each worker, how many readings and how many walks."""
        end_ns = self.now_ns + seconds * SECOND_NS
        while self.now_ns < end_ns:
            self.now_ns = self.watch.read(self.now_ns)
        rows = (list(layout.MEMORY.iter_unpack(data)) for data in self.watch.take_rows().values())
        return [(len(each), sum(bool(row[3]) for row in each)) for each in rows]


def copying(seconds):
    return round(seconds * 50_000)


def test_hundreds_of_busy_workers_are_all_walked_at_a_bounded_cost(monkeypatch):
    job = Job(monkeypatch, 300, size=lambda seconds: (500 + 10 * seconds) * MB, faults=copying)
    counts = job.run(240)
    assert min(walks for _, walks in counts) >= 1
    assert job.cpu_ns.total() < 0.02 * 240 * SECOND_NS


def test_walks_hold_one_process_for_a_small_share_of_its_time(monkeypatch):
    ((_, walks),) = Job(monkeypatch, 1, faults=copying).run(3)
    assert 8 <= walks <= 13


def test_walks_that_have_to_wait_for_a_core_are_rarer(monkeypatch):
    job = Job(monkeypatch, 1, faults=copying)
    job.walk_wall_ns = 40 * MS_NS
    assert job.run(3)[0][1] == 3


def test_a_process_that_does_not_change_is_seldom_walked(monkeypatch):
    assert Job(monkeypatch, 1).run(10) == [(102, 2)]


def test_a_walk_that_blocks_holds_up_nothing_else_and_counts_if_it_ends(monkeypatch, tmp_path):
    """A FIFO stands in for the file of a process whose mmap lock is held."""
    job, walked = Job(monkeypatch, 2), []
    os.mkfifo(tmp_path / "smaps_rollup")

    def read_sizes(pid, resident, anonymous):
        walked.append(pid)
        return private_memory.read_sizes(os.getpid() if pid else f"..{tmp_path}", MB, MB)

    monkeypatch.setattr(memory, "read_sizes", read_sizes)
    monkeypatch.setattr(memory, "_WALK_DEADLINE_NS", MS_NS)
    wait_for(lambda: job.run(1)[1][1] and 0 in walked)
    assert job.run(3)[0] == (30, 0)
    assert walked.count(0) == 1
    (tmp_path / "smaps_rollup").write_text("\nRss: 9 kB\nPss: 5 kB\nPrivate_Clean: 0 kB\nPrivate_Dirty: 1 kB")
    (tmp_path / "smaps_rollup").unlink()
    wait_for(lambda: job.run(1)[0][1])


def test_the_counters_are_still_read_if_no_thread_can_start(monkeypatch):
    def start(walk):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(memory._Walk, "start", start)
    assert Job(monkeypatch, 1).run(1) == [(11, 0)]


def test_a_process_is_followed_only_while_it_grows(monkeypatch):
    job = Job(monkeypatch, 1, size=lambda seconds: (500 + 30 * min(seconds, 4)) * MB)
    assert job.run(5)[0][0] > 500
    assert job.run(5)[0][0] <= 60


def test_a_parents_long_start_leaves_time_for_its_worker(monkeypatch):
    job = Job(monkeypatch, 1, size=lambda seconds: (500 + 30 * seconds) * MB, faults=copying)
    job.run(60)
    job.watch.remove("0")
    job.watch.add("1", 1)
    ((readings, walks),) = job.run(3)
    assert readings > 500
    assert walks >= 6
