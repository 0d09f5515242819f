"""The owner's readings stay bounded however long a capture runs, and keep their totals and peaks."""

import os
import random
from pathlib import Path

import pytest

from forksafe_prof._base.units import MS_NS, SECOND_NS
from forksafe_prof._control.local import resources
from forksafe_prof._control.local.readings import MEMORY, RESOURCES, Readings
from forksafe_prof._export.resources import readings
from forksafe_prof._native import core
from forksafe_prof._spool import layout, owner
from forksafe_prof._spool.selection import Selection


def begin(tmp_path, **options):
    return owner.begin(str(tmp_path / "home"), Selection(), options, "")


def measure(capture, kept, workers, seconds, period_ms=100):
    """Returns the rows that each worker was given. Its memory is noise, with a spike in each ten minutes."""
    noise = random.Random(1)
    rows = []
    for ms in range(0, 1000 * seconds, period_ms):
        size = 10**9 + ms if ms % 600_000 == 50_000 else noise.randrange(10**6, 10**7)
        rows.append((capture.start_ns + ms * MS_NS, ms * MS_NS // 2, size, 3 * ms, 5 * ms))
        for worker in workers:
            kept.append(worker, RESOURCES, layout.RESOURCES.pack(*rows[-1]))
        kept.thin(rows[-1][0], may_touch_ended=True)
    kept.thin(rows[-1][0], may_touch_ended=True, is_last=True)
    return rows


def stored(capture, worker):
    return list(readings(f"{capture.path}/{worker}.res", layout.RESOURCES))


def spool_bytes(capture):
    return sum(path.stat().st_size for path in Path(capture.path).iterdir())


def test_a_capture_of_under_two_minutes_keeps_every_row(tmp_path):
    capture = begin(tmp_path)
    assert measure(capture, Readings(capture), ["1-1"], 119) == stored(capture, "1-1")


def test_an_hour_keeps_its_last_minute_its_ends_and_its_peaks_in_some_hundred_rows(tmp_path):
    capture = begin(tmp_path)
    given = measure(capture, Readings(capture), ["1-1"], 3600, period_ms=1000)
    rows = stored(capture, "1-1")
    assert rows[0] == given[0] and rows[-60:] == given[-60:] and set(rows) <= set(given)
    assert 100 < len(rows) - 61 <= 400 and sum(row[2] > 10**9 for row in rows) == 6
    assert capture.used_bytes() == spool_bytes(capture)


def test_many_workers_get_fewer_rows_each(tmp_path):
    capture = begin(tmp_path)
    measure(capture, Readings(capture), [f"{pid}-1" for pid in range(100)], 400, period_ms=5000)
    assert 12 < len(stored(capture, "7-1")) - 13 <= 50


def test_under_a_small_budget_readings_take_a_small_part_of_it(tmp_path):
    capture = begin(tmp_path, max_size="200KB")
    before = capture.used_bytes()
    given = measure(capture, Readings(capture), ["1-1", "2-1"], 60)
    rows = stored(capture, "1-1")
    assert capture.used_bytes() - before < 200_000 / 10
    assert rows[0] == given[0] and rows[-10:] == given[-10:] and max(row[2] for row in rows) > 10**9


@pytest.mark.parametrize("is_deleted", [False, True])
def test_an_ended_workers_files_are_made_sparser_once_and_never_made_again(tmp_path, is_deleted):
    capture = begin(tmp_path)
    kept, path = Readings(capture), Path(capture.path, "1-1.res")
    end_ns = measure(capture, kept, ["1-1"], 60)[-1][0]
    kept.note_end("1-1", end_ns)
    if is_deleted:
        path.unlink()
        kept.append("1-1", RESOURCES, bytes(layout.RESOURCES.size))
    kept.thin(end_ns + 3600 * SECOND_NS, may_touch_ended=False)
    assert is_deleted or len(stored(capture, "1-1")) == 600
    kept.thin(end_ns + 3600 * SECOND_NS, may_touch_ended=True)
    assert not path.exists() if is_deleted else 5 < len(stored(capture, "1-1")) < 40
    assert not kept._workers


def test_a_rare_walk_of_memory_is_kept(tmp_path):
    capture = begin(tmp_path)
    kept = Readings(capture)
    for second in range(1000):
        sizes = (9, 8, 7) if second == 123 else (0, 0, 0)
        kept.append(
            "1-1", MEMORY, layout.MEMORY.pack(capture.start_ns + second * SECOND_NS, 5, second, *sizes)
        )
    kept.thin(capture.start_ns + 1000 * SECOND_NS, may_touch_ended=True)
    rows = list(readings(f"{capture.path}/1-1.mem", layout.MEMORY))
    assert len(rows) < 500 and [row[3:] for row in rows if row[3]] == [(9, 8, 7)]


def test_the_owner_forgets_a_worker_whose_files_thinning_has_deleted(tmp_path, monkeypatch):
    capture = begin(tmp_path)
    worker = layout.worker_id(os.getpid(), 1)  # an earlier process with this pid
    segments = {worker: ["segment"]}
    monkeypatch.setattr(resources, "segments_by_worker", lambda path: segments)
    monkeypatch.setattr(resources, "namespace_of", lambda segment: capture.namespace)
    monitor = resources.ResourceMonitor(capture)
    due_ns = monitor.measure_if_due()
    assert monitor.has_ended(worker)
    segments.clear()
    core.FutexEvent().wait(0, due_ns)
    while monitor.measure_if_due() == due_ns:
        pass
    assert not monitor.has_ended(worker) and monitor.worker_count == 1
