"""How often the owner of a capture reads its processes' CPU time and memory."""

import itertools
from types import SimpleNamespace

from forksafe_prof._control.local import resources
from forksafe_prof._spool import owner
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
