"""Reports on thinned traces: no length is taken from coarse samples, and no lost event is taken for none."""

import random
from itertools import accumulate

import pytest

from forksafe_prof._base.errors import UsageError
from forksafe_prof._report.diff.comparison import compare
from forksafe_prof._report.loading import open_job
from forksafe_prof._report.model import Totals
from forksafe_prof._report.report import make_report
from forksafe_prof._report.rows import Rows
from forksafe_prof._report.stretch import Wanted, select
from tests.report.made_up import CHILD, MadeUp, losses, starved
from tests.report.test_critical_path import LOOP, MAP, WORKER, job, thread
from tests.report.test_hangs import GET, START
from tests.report.test_stretch import MS, report_on, self_ms

PERIOD = 500


def coarse(parts, until, period=PERIOD):
    """What thinning makes of a thread's parts: each cell has the state of one moment, the same for all."""
    ends, moments = list(accumulate(part[1] for part in parts)), random.Random(1)
    found, before = [], None
    for start in range(0, until, period):
        moment = start + period * moments.random()
        index = next(index for index, end in enumerate(ends) if end > moment)
        stack, _, wait, *more = parts[index]
        if not found or (found[-1][0], found[-1][2]) != (stack, wait):
            found.append([stack, 0, wait, dict(*more)])
        elif index != before:
            found[-1][3]["woke_us"] = 1000 * found[-1][1]
        found[-1][1] += period
        before = index
    later = ((part, end) for part, end in zip(parts, ends, strict=True) if end > until)
    return found + [(stack, min(length, end - until), *rest) for (stack, length, *rest), end in later]


def mark_coarse(trace, until, period=PERIOD):
    for process in trace.processes:
        trace.slice(process["pid"], "fsprof", "coarse samples", 0, until, tid=10**7, period_us=1000 * period)
    return trace


def leave_out(trace, until, is_lost, category="user_annotation"):
    """Events that end by then and whose name is chosen."""
    kept, lost = [], {}
    for event in trace.events:
        name = event["name"].partition("#")[0]
        if event.get("cat") == category and event["ts"] + event["dur"] <= 1000 * until and is_lost(name):
            lost.setdefault((event["pid"], name), []).append(event["dur"])
        else:
            kept.append(event)
    trace.events = kept
    for (pid, name), lengths in lost.items():
        trace.slice(pid, "fsprof", f"left out: {name}", 0, until, tid=10**7 + 1)
        trace.events[-1]["args"] = {
            "cat": category,
            "name": name,
            "count": len(lengths),
            "total_us": sum(lengths),
        }
    return trace


def kinds(report):
    return [finding["kind"] for finding in losses(report)]


def test_a_hang_that_began_long_before_the_fine_samples_is_one_wait(tmp_path):
    work = [(GET, 1990, "lock"), ("drain:6", 10, "run")] * 10
    trace = job(*coarse([START, *work, (GET, 40_000, "lock")], 55_000), new=True, returned=False)
    beats = (("beat:30", length, "sleep", {"woke_us": 1000 * (length - 500)}) for length in (55_000, 5004))
    thread(trace, "Thread-1", *beats)
    (finding,) = losses(mark_coarse(trace, 55_000).report(tmp_path))
    assert finding["title"].startswith("It looks hung for 40 s, up to the end of the recording")


def test_many_short_waits_that_every_coarse_sample_finds_are_no_hang(tmp_path):
    parts = [(GET, 1999, "lock"), ("drain:6", 1, "run")] * 30
    assert not kinds(mark_coarse(job(*coarse(parts, 55_000)), 55_000).report(tmp_path))


@pytest.mark.parametrize(("length", "blocked"), [(10, []), (100, ["blocked-loop"])])
def test_how_long_a_task_keeps_the_loop_is_told_from_fine_samples(tmp_path, length, blocked):
    task = (f"{LOOP};Handle._run:1;handle:7", length, "run", {"tasks": 50})
    parts = [task, (f"{LOOP};(await):0;handle:8", length, "socket", {"tasks": 50})] * (10_000 // length)
    report = mark_coarse(job(*coarse(parts, 18_000)), 18_000).report(tmp_path)
    assert kinds(report) == blocked
    for finding in losses(report):
        assert "it kept the loop for up to 100 ms at a time" in finding["evidence"]
        assert finding["cost_s"] == pytest.approx(10, rel=0.25)


def pool(*workers, until):
    trace = job((MAP, sum(part[1] for part in workers[0]), "lock"))
    for pid, parts in enumerate(workers, 2):
        trace.process(pid, f"ForkPoolWorker-{pid}", 1, **trace.facts)
        trace.states(pid, *((f"{WORKER};{stack}", *rest) for stack, *rest in coarse(parts, until)))
    return mark_coarse(trace, until)


def busy(length):
    return ("task:5", length, "run")


def idle(length):
    return ("SimpleQueue.get:1", length, "pipe")


def test_workers_that_take_short_tasks_in_turn_are_not_uneven(tmp_path):
    one = [busy(30), idle(20), busy(20), idle(10)] * 250
    other = [busy(10), idle(20), busy(20), idle(20), busy(10)] * 250
    assert "pool-uneven" not in kinds(pool(one, other, until=19_000).report(tmp_path))


def test_tails_that_are_shorter_than_a_coarse_sample_are_found_in_the_recent_stretch(tmp_path):
    (finding,) = losses(pool([busy(400)] * 75, [busy(80), idle(320)] * 75, until=26_000).report(tmp_path))
    assert (finding["kind"], finding["stretch"]["from_s"]) == ("pool-uneven", 26)


@pytest.mark.parametrize(("earlier", "found"), [(2, []), (70, ["input-starvation"])])
def test_the_recent_stretch_stands_for_the_whole_run_only_if_that_is_alike(tmp_path, earlier, found):
    trace, waits = job(), [earlier] * 90 + [90] * 10
    for number, wait in enumerate(waits):
        trace.span(1, f"ProfilerStep#{number}", 100 * number, 100, tid=2 * 10**7)
        trace.states(1, (GET, wait, "lock"), ("drain:6", 100 - wait, "run"), start=100 * number)
    assert kinds(leave_out(trace, 9000, bool).report(tmp_path)) == found


def test_what_makes_short_steps_slow_is_told_from_fine_samples(tmp_path):
    parts = ([("main:1;fit:5", 20, "run")] * 9 + [("main:2;report:8", 120, "run")]) * 60
    trace = job(*coarse(parts, 15_000))
    for number, end in enumerate(accumulate(part[1] for part in parts)):
        trace.span(1, f"ProfilerStep#{number}", end - parts[number][1], parts[number][1], tid=2 * 10**7)
    (finding,) = losses(mark_coarse(trace, 15_000).report(tmp_path))
    assert finding["title"].startswith("In the last 3 s: 10 slow steps of 100 cost 33% of the time")
    assert finding["function"]["name"] == "report"


def test_starvation_is_not_missed_where_its_waits_were_left_out(tmp_path):
    report = leave_out(starved(), 1500, lambda name: name == "wait for batch").report(tmp_path)
    (finding,) = losses(report)
    assert finding["title"].startswith("In the last 0.5 s: 90% of step time waits for data; loader workers")
    assert (finding["cost_s"], finding["stretch"]["from_s"]) == (0.45, 1.5)
    spans = {row["name"]: (row["count"], row["time_s"]) for row in report["roles"][0]["spans"]}
    assert spans == {"wait for batch": (20, 1.8)}


def test_steps_are_told_from_where_all_are_there(tmp_path):
    trace = leave_out(starved(), 1500, lambda name: name == "ProfilerStep")
    trace.hosts = [
        {"host": "h", "outcome": "traced", "reason": "to keep the capture small, some are missing"}
    ]
    report = trace.report(tmp_path)
    role = report["roles"][0]
    assert (role["steps"]["count"], role["steps"]["before_s"], role["recent"]["time_s"]) == (5, 0, 0.5)
    assert kinds(report) == ["input-starvation"]
    (note,) = report["notes"]
    assert "15 events from 0 s to 1.5 s are left out: ProfilerStep (15)" in note
    with pytest.raises(UsageError, match=r"where steps were left out.*all there from 15 to 19"):
        report_on(trace, tmp_path, steps=(10, 18))
    assert report_on(trace, tmp_path, steps=(15, 18))["roles"][0]["steps"]["count"] == 3
    early = report_on(trace, tmp_path, 200, 1200)
    assert (early["roles"][0]["steps"], kinds(early)) == (None, [])


def test_what_loaders_do_in_short_waits_is_not_told_from_coarse_samples(tmp_path):
    trace, fetch = job(("main:1", 20_000, "run")), "_MapDatasetFetcher.fetch:1"
    for number in range(200):
        trace.span(1, f"ProfilerStep#{number}", 100 * number, 100, tid=2 * 10**7)
        trace.span(1, "wait for batch", 100 * number, 30)
    parts = [(f"{fetch};decode:4", 30, "run"), (f"{fetch};augment:9", 70, "run")] * 200
    trace.states(trace.process(2, "loader 0", 1), *coarse(parts, 18_000))
    (finding,) = losses(mark_coarse(trace, 18_000).report(tmp_path))
    assert (finding["cost_s"], finding["function"]["name"]) == (6, "decode")
    assert any("told from the 600 ms" in line for line in finding["evidence"])


def test_collections_that_were_left_out_still_count(tmp_path):
    trace = job(("main:1", 2000, "run"))
    for start in range(0, 2000, 10):
        trace.slice(1, "gc", "gc generation 0", start, 3, generation=0, collected=0, thread=1)
    (finding,) = losses(leave_out(trace, 1800, bool, "gc").report(tmp_path))
    assert finding["evidence"][0] == "200 collections took 600 ms, the longest 3 ms"


def test_an_operator_that_was_left_out_is_not_its_callers_self_time(tmp_path):
    trace = job(("main:1", 2000, "run"))
    for start in range(0, 2000, 100):
        trace.slice(1, "cpu_op", "aten::linear", start, 50)
        trace.slice(1, "cpu_op", "aten::addmm", start + 5, 40)
    (role,) = leave_out(trace, 1500, lambda name: name == "aten::addmm", "cpu_op").report(tmp_path)["roles"]
    found = [(row["name"], row["count"], row["self_s"]) for row in role["operators"]]
    assert found == [("aten::addmm", 20, 0.8), ("aten::linear", 20, 0.2)]


def test_a_gpu_is_not_idle_where_its_kernels_were_left_out(tmp_path):
    trace = job(("main:1", 2000, "run"))
    for number in range(200):
        trace.slice(1, "cuda_runtime", "cudaLaunchKernel", 10 * number, 0.01, correlation=number)
        trace.slice(
            1, "kernel", "gemm" if number else "first", 10 * number, 9, 7, device=0, correlation=number
        )
    report = leave_out(trace, 1500, lambda name: name == "gemm", "kernel").report(tmp_path)
    (gpu,) = report["gpus"]
    assert not kinds(report)
    assert (gpu["idle_s"], gpu["recent"]["text"]) == (0.049, "the last 0.5 s")
    assert any("GPU 0 is busy for 90% of the time" in finding["title"] for finding in report["findings"])


def test_exact_calls_that_were_left_out_are_not_their_callers_time(tmp_path):
    trace = MadeUp()
    trace.slice(trace.process(1, "job.py"), "python_function", "main", 0, 2000, file="/job/a.py", line=1)
    for start in range(0, 2000, 10):
        trace.slice(1, "python_function", "parse", start, 9, file="/job/a.py", line=5)
    report = leave_out(trace, 1500, bool, "python_function").report(tmp_path)
    (role,) = report["roles"]
    assert report["findings"][0]["function"]["name"] == role["by_self"][0]["name"] == "parse"
    assert (role["time_s"], role["thread_time_s"]) == (2, 0.5)
    (finding,) = report_on(trace, tmp_path, end=1000)["findings"]
    assert finding["function"]["name"] == "main"
    assert "that includes the short calls in it that were left out" in finding["evidence"]


def test_a_stretch_of_coarse_samples_says_how_few_it_has(tmp_path):
    parts = [("main:1", 30, "run"), ("main:2", 30, "run")] * 200
    trace = mark_coarse(job(*coarse(parts, 10_000)), 10_000)
    assert "count every sample" in report_on(trace, tmp_path, end=11_000)["notes"][0]
    assert "rest on about 6 samples of each thread" in report_on(trace, tmp_path, 2000, 5000)["notes"][0]
    assert report_on(trace, tmp_path, 10_500)["thinned"] is None


def test_a_process_that_was_idle_and_coarse_to_the_end_leaves_the_others_their_recent_stretch(tmp_path):
    trace = leave_out(starved(), 1500, lambda name: name == "wait for batch")
    trace.states(trace.process(9, "resource tracker", 1), ("Connection.recv:1", 2000, "pipe"))
    trace.slice(9, "fsprof", "coarse samples", 0, 2000, tid=10**7, period_us=100_000)
    assert kinds(trace.report(tmp_path)) == ["input-starvation"]


def test_folded_workers_are_counted_and_were_not_idle_between_their_lives(tmp_path):
    trace = job(*[("main:1;prepare:4", 900, "run"), ("main:2;BaseProcess.join:1", 100, "child")] * 10)
    stack = ";".join(f"{name}:1" for name in (*CHILD.split(";"), "task"))
    for pid in (2, 3):
        trace.process(pid, f"Process-{pid}", 1, folded=10, **trace.facts)
        for start in range(900, 10_000, 1000):
            trace.states(pid, (stack, 100, "run"), start=start)
    report = trace.report(tmp_path)
    assert (report["processes"], report["roles"][1]["processes"], report["roles"][1]["time_s"]) == (21, 20, 2)
    assert not kinds(report)


def test_diff_takes_no_chance_of_coarse_samples_for_a_change(tmp_path):
    parts = [("main:1;parse:4", 30, "run"), ("main:2;score:9", 70, "run")] * 200
    lucky = [("main:1;parse:4", 1000, "run"), ("main:2;score:9", 1000, "run")] * 4
    before = job(*parts).save(tmp_path / "before.json")
    after = mark_coarse(job(*lucky, *lucky, *parts[320:]), 16_000, 1000).save(tmp_path / "after.json")
    with open_job([str(before)]) as old, open_job([str(after)]) as new:
        assert compare(old, new)["changes"] == []


def test_diff_compares_the_steps_that_are_all_there(tmp_path):
    before = starved().save(tmp_path / "before.json")
    after = leave_out(starved(), 1500, lambda name: name != "produce batch").save(tmp_path / "after.json")
    with open_job([str(before)]) as old, open_job([str(after)]) as new:
        found = compare(old, new)
    assert (found["per"], found["verdict"], found["changes"]) == ("step", "same", [])
    assert (found["after"]["steps"], found["after"]["duration_s"]) == (20, 2)


@pytest.mark.parametrize(
    ("start", "end", "times"),
    [
        (0, 5000, {"parse": (700, 0), "score": (300, 0), "rest": (0, 4000)}),
        (200, 5000, {"parse": (800, 0), "rest": (0, 4000)}),
        (0, 800, {"parse": (800, 0)}),
    ],
)
def test_only_a_stretch_that_holds_all_that_is_blurred_has_the_totals(tmp_path, start, end, times):
    trace = mark_coarse(job(("parse:1", 1000, "run"), ("rest:2", 9000, "sleep")), 10_000)
    with open_job([str(trace.save(tmp_path / "t.json"))]) as whole:
        rows = (
            (
                whole.stacks.stack_of([(name, trace.file, 1)]).number,
                0,
                wait,
                ms * MS,
                ms * MS * (wait == "core"),
                0,
            )
            for name, wait, ms in (("parse", "core", 700), ("score", "core", 300), ("rest", "sleep", 9000))
        )
        whole.processes[0].threads[0].totals = Totals(10_000 * MS, Rows(whole.store, rows))
        assert self_ms(make_report(select(whole, Wanted(start * MS, end * MS)))["roles"][0]) == times
