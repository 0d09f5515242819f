"""Workers that came and went become a few, with all their time."""

import os
import re
from collections import Counter
from pathlib import Path

import pytest

from forksafe_prof._report.loading import open_job
from forksafe_prof._report.report import make_report
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.segments import segment_files
from forksafe_prof._thinning import history, rounds
from tests.thinning.samplers import MS, START, Doing, Job, Trace, text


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
    assert job.capture.used_bytes() == sum(f.stat().st_size for f in Path(job.path).iterdir())
    trace = job.export()
    processes = trace.data["fsprof"]["processes"]
    assert sum(process.get("folded", 1) for process in processes) == 250
    assert sum("folded" in process for process in processes) == 6
    assert times_by_role(trace) == {("PoolWorker", "task"): 150 * 200, ("Checker", "check"): 100 * 200}
    assert {process["reason"] for process in processes if "folded" not in process} == {""}
    (note,) = trace.data["fsprof"]["hosts"][0]["reason"].split("; ")
    assert note.endswith("workers that came and went are shown as 6")
    assert "no samples" not in "".join(process["reason"] for process in processes)


def test_workers_that_others_refer_to_or_that_step_stay_apart(tmp_path):
    job = Job(tmp_path)
    early = job.add(lambda ms: {"MainThread": Doing(("task",))}, "PoolWorker-0", 100, 300)
    stepping, parent, child = add_pool(job, 30)[10:13]
    stepping.append(0, layout.STEP, stepping.pid, bodies.STEP.pack(0, 0))
    child.ppid = parent.pid
    job.run_until(16_000)
    job.thin(ended_workers=5)
    apart = {
        process["pid"] for process in job.export().data["fsprof"]["processes"] if "folded" not in process
    }
    assert apart == {early.pid, stepping.pid, parent.pid, child.pid}


def test_the_time_between_folded_workers_is_no_gap_in_their_samples(tmp_path):
    job = Job(tmp_path)
    for ms in range(3000, 9000, 1000):
        job.add(lambda ms: {"MainThread": Doing(("task",))}, "worker", ms, ms + 100)
    job.run_until(16_000)
    job.thin(ended_workers=5)
    (process,) = job.export().data["fsprof"]["processes"]
    assert process["reason"] == "it stands for 6 workers that ran one after another"


def test_the_report_counts_folded_workers_and_their_threads_once_each(tmp_path):
    job = Job(tmp_path)
    doing = {"MainThread": Doing(("task",)), "Thread-1 (feed)": Doing(("feed",), "lock")}
    for ms in range(3000, 18_000, 100):
        job.add(lambda ms: doing, "worker", ms, ms + 50)
    job.run_and_thin(20_000, every_ms=2000, whole_ms=1000, ended_workers=5)
    path = Path(job.export().path)
    path.write_text(re.sub(r'("folded": )(\d+)', r'\1"\2"', path.read_text()))  # as another tool may save it
    with open_job([str(path)]) as loaded:
        (role,) = make_report(loaded)["roles"]
    assert (role["processes"], role["threads"]) == (150, 300)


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


def killed_in_a_fold(folder, monkeypatch, renames):
    """Nine workers, which fold into three. Each of those takes two renames."""
    job, rename, done = Job(folder), os.rename, []
    for worker in add_pool(job, 9):
        Path(job.path, f"{worker.id}.res").write_bytes(b"")
    job.run_until(16_000)

    def rename_and_die(*paths):
        done.append(rename(*paths))
        if len(done) == renames:
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "rename", rename_and_die)
        job.thin(ended_workers=5)
    return job


@pytest.mark.parametrize("renames", [1, 2, 3])
def test_recover_shows_no_worker_with_anothers_time_after_a_kill_in_a_fold(lab, monkeypatch, renames):
    job = killed_in_a_fold(lab.folder, monkeypatch, renames)
    job.capture.control.stop(layout.STOP_OWNER, START + job.now_ms * MS)
    lab.fsprof("recover", job.path, "-o", "t.json")
    trace = Trace(lab.folder / "t.json")
    processes = trace.data["fsprof"]["processes"]
    counts = [each.get("folded", 1) for each in processes]
    assert sum(counts) == 9 and counts.count(3) == (renames + 1) // 2
    assert [trace.totals_ms(each["pid"]).total() for each in processes] == [200 * count for count in counts]


@pytest.mark.parametrize("renames", [1, 2])
def test_the_next_round_finishes_a_fold_that_was_killed(tmp_path, monkeypatch, renames):
    job = killed_in_a_fold(tmp_path, monkeypatch, renames)
    job.thin(ended_workers=5)
    assert not list(Path(job.path).glob("*.res"))
    assert job.capture.used_bytes() == sum(f.stat().st_size for f in Path(job.path).iterdir())
    trace = job.export()
    processes = trace.data["fsprof"]["processes"]
    assert [(each.get("folded"), trace.totals_ms(each["pid"]).total()) for each in processes] == [
        (3, 600)
    ] * 3


def test_a_worker_that_ended_while_it_made_a_segment_stops_no_round_and_keeps_no_budget(tmp_path):
    job = Job(tmp_path)
    first, second, third, *_ = add_pool(job, 30)
    job.run_until(16_000)
    Path(job.path, f"{first.id}-3-0.seg").write_bytes(b"")  # its bytes are still counted
    Path(job.path, f"{second.id}-3-1.seg").write_bytes(b"")
    Path(job.path, f"{third.id}-0-1.seg").write_bytes(bytes(4096))
    job.capture.control.adjust(4096, 0, 0)  # this one counts as made, in place of the first
    Path(job.path, f"{first.id}-0-{layout.THINNED_SEQUENCE}.seg.tmp").write_bytes(b"a killed round's")
    job.thin(ended_workers=5)
    assert job.capture.used_bytes() == sum(f.stat().st_size for f in Path(job.path).iterdir())
    segments = list(Path(job.path).glob("*.seg"))
    assert len(segments) == job.capture.segments_made() - job.capture.segments_removed() == 7
    trace = job.export()
    assert len(trace.data["fsprof"]["processes"]) == 4
    assert times_by_role(trace) == {("PoolWorker", "task"): 29 * 200}


def test_workers_that_ended_before_a_first_sample_are_not_said_to_have_been_stopped(tmp_path):
    job = Job(tmp_path)
    add_pool(job, 30)
    job.run_until(16_000)
    history.remove(job.capture, (f for fs in segment_files(job.path).values() for f in fs if f.writer == 3))
    job.thin(ended_workers=5)
    reasons = [process["reason"] for process in job.export().data["fsprof"]["processes"]]
    assert reasons == ["it stands for 30 workers that ran one after another"]
