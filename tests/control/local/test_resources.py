"""How often the owner of a capture reads its processes' CPU time and memory, and what it writes."""

import itertools
import os
from types import SimpleNamespace

from forksafe_prof._control.local import resources
from forksafe_prof._native import core
from forksafe_prof._spool import layout, owner
from forksafe_prof._spool.selection import Selection

MS_NS = 1_000_000


def test_costly_readings_become_rare_but_a_short_capture_still_gets_several(tmp_path, monkeypatch):
    capture = owner.begin(str(tmp_path / "home"), Selection(), {}, "")
    capture.start_ns = 0
    times_ns = [0]
    cpu_clock = itertools.count(step=8 * MS_NS)
    monkeypatch.setattr(resources, "core", SimpleNamespace(now_ns=lambda: times_ns[-1]))
    monkeypatch.setattr(resources, "time", SimpleNamespace(thread_time_ns=lambda: next(cpu_clock)))
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda pid: {0, 1})
    monitor = resources.ResourceMonitor(capture)
    for _ in range(7):
        times_ns.append(monitor.measure_if_due())
    assert [each // MS_NS for each in times_ns] == [0, 100, 200, 400, 800, 1600, 2600, 3600]


def test_no_reading_is_written_once_the_disks_margin_is_reached(tmp_path, monkeypatch):
    capture = owner.begin(str(tmp_path / "home"), Selection(), {}, "")
    worker = layout.worker_id(os.getpid(), core.now_ns())
    monkeypatch.setattr(resources, "segments_by_worker", lambda path: {worker: ["segment"]})
    monkeypatch.setattr(resources, "namespace_of", lambda segment: capture.namespace)
    monkeypatch.setattr(capture, "segments_made", lambda: 1)
    monkeypatch.setattr(resources, "_ROUND_BYTES", 2**64)
    monitor = resources.ResourceMonitor(capture)
    monitor.watch()
    monitor.settle()
    assert (monitor.worker_count, capture.control.stop_reason()) == (1, layout.STOP_DISK)
    assert os.listdir(capture.path) == ["control"]


def test_a_write_that_is_cut_short_leaves_no_part_of_a_row(lab):
    out = lab.run("""
        import os, resource
        from forksafe_prof._control.local.readings import MEMORY, Readings
        from forksafe_prof._spool import owner
        from forksafe_prof._spool.selection import Selection
        capture = owner.begin(os.environ["FSPROF_DIR"], Selection(), {}, "")
        readings = Readings(capture)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        for _ in range(3):
            readings.append("worker", MEMORY, bytes(48))
        tell(os.path.getsize(f"{capture.path}/worker.mem"))
    """)
    assert out == "96\n"
