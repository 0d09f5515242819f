"""Workers that came and went become a few, with all their time."""

import os
from collections import Counter
from pathlib import Path

from forksafe_prof._spool import bodies, layout
from forksafe_prof._thinning import history, rounds
from tests.thinning.samplers import Doing, Job, text


def add_pool(job, count, role="PoolWorker-{}", function="task"):
    """Three at a time, each for 200 ms, from 3 s into the capture."""
    doing = {"MainThread": Doing(("run", function))}
    starts_ms = (3000 + 70 * number for number in range(count))
    return [job.add(lambda ms: doing, role.format(ms), ms, ms + 200) for ms in starts_ms]


def times_by_role(trace):
    found = Counter()
    for process in trace.data["fsprof"]["processes"]:
        for (stack, _), ms in trace.totals_ms(process["pid"]).items():
            found[process["role"].partition("-")[0], stack[-1]] += ms
    return found


def test_short_lived_workers_of_a_role_fold_together(tmp_path):
    job = Job(tmp_path)
    add_pool(job, 150)
    add_pool(job, 100, "Checker-{}", "check")
    job.run_and_thin(16_000, every_ms=1000, whole_ms=3000, ended_workers=20)
    assert len(os.listdir(job.path)) < 100
    assert job.capture.used_bytes() == sum(f.stat().st_size for f in Path(job.path).glob("*.seg"))
    trace = job.export()
    processes = trace.data["fsprof"]["processes"]
    assert sum(process.get("folded", 1) for process in processes) == 250
    assert sum("folded" in process for process in processes) == 6
    assert times_by_role(trace) == {("PoolWorker", "task"): 150 * 200, ("Checker", "check"): 100 * 200}
    assert {process["reason"] for process in processes if "folded" not in process} == {""}
    (note,) = trace.data["fsprof"]["hosts"][0]["reason"].split("; ")
    assert note.endswith("workers that came and went are shown as 6")
    assert "no samples" not in "".join(process["reason"] for process in processes)


def test_a_few_ended_workers_stay_apart(tmp_path):
    job = Job(tmp_path)
    add_pool(job, 20)
    job.run_and_thin(16_000, whole_ms=3000, ended_workers=20)
    assert len(job.export().data["fsprof"]["processes"]) == 20


def test_a_span_that_a_folded_worker_left_open_ends_with_it(tmp_path):
    job = Job(tmp_path)
    for worker in add_pool(job, 30):
        worker.append(0, layout.SPAN_BEGIN, worker.pid, bodies.SPAN_BEGIN.pack(1, 0, 0, 0) + text("job"))
    job.run_and_thin(16_000, whole_ms=3000, ended_workers=5)
    spans = job.export().slices("user_annotation")
    assert [span["dur"] for span in spans] == [200_000] * 30
    assert len({(span["pid"], span["tid"]) for span in spans}) == 3


def test_a_fold_that_is_killed_before_it_deletes_leaves_nothing_twice(tmp_path, monkeypatch):
    job = Job(tmp_path)
    add_pool(job, 30)
    for module in (history, rounds):
        monkeypatch.setattr(module, "remove", lambda capture, files: None)
    job.run_until(16_000)
    job.thin(ended_workers=5)
    assert len(os.listdir(job.path)) > 60
    assert times_by_role(job.export()) == {("PoolWorker", "task"): 30 * 200}
