"""Reports on a stretch: all that they say is true of it, and its edges are no start or end of anything."""

import json

import pytest

from forksafe_prof._base.errors import UsageError
from forksafe_prof._report.loading import open_job
from forksafe_prof._report.report import make_report
from forksafe_prof._report.stretch import Wanted, select
from tests.report.made_up import MadeUp, losses, starved
from tests.report.test_critical_path import CHILD_AT, job, thread, worker
from tests.report.test_hangs import GET, START, TIMERS
from tests.report.test_kineto import torch_1_9

MS = 10**6


def report_on(trace, folder, start=None, end=None, steps=None):
    """Times are milliseconds."""
    path = trace.save(folder / "t.json") if isinstance(trace, MadeUp) else trace
    with open_job([str(path)]) as whole:
        return make_report(select(whole, Wanted(start and start * MS, end and end * MS, steps)))


def self_ms(role):
    times = ((row["name"], row["self"]) for row in role["by_self"])
    return {name: (round(1000 * it["running_s"]), round(1000 * it["waiting_s"])) for name, it in times}


def counter(trace, name, *readings):
    for time, value in readings:
        event = {"ph": "C", "name": name, "pid": 1, "tid": 1, "ts": 1000 * time, "args": {"value": value}}
        trace.events.append(event)


def in_three_parts():
    parts = ("main:1;load:5", 1000, "disk"), ("main:2;fit:9", 2000, "run"), ("main:3;save:12", 1000, "sleep")
    return worker(job(*parts), 2, ("early:20", 400, "run"))


@pytest.mark.parametrize(
    ("start", "end", "times", "text"),
    [
        (500, 1500, {"load": (0, 500), "fit": (500, 0)}, "from 0.5 s to 1.5 s of 4 s"),
        (-1200, None, {"fit": (200, 0), "save": (0, 1000)}, "from 2.8 s to 4 s of 4 s"),
        (2900, -900, {"fit": (100, 0), "save": (0, 100)}, "from 2.9 s to 3.1 s of 4 s"),
        (3500, 9000, {"save": (0, 500)}, "from 3.5 s to 4 s of 4 s"),
    ],
)
def test_the_tables_have_only_the_stretch_and_the_processes_alive_in_it(tmp_path, start, end, times, text):
    report = report_on(in_three_parts(), tmp_path, start, end)
    (role,) = report["roles"]
    assert self_ms(role) == times
    assert (report["processes"], report["stretch"]["text"]) == (1, text)
    assert report["duration_s"] == role["time_s"] == sum(map(sum, times.values())) / 1000


def test_steps_that_an_edge_cuts_are_not_whole(tmp_path):
    report = report_on(starved(), tmp_path, 250, 780)
    steps = report["roles"][0]["steps"]
    assert (steps["count"], steps["before_s"], steps["unfinished_s"]) == (4, 0.05, 0.08)
    assert "waited 360 ms of 400 ms in 4 steps" in losses(report)[0]["evidence"][0]


def test_each_rank_has_its_own_times_for_the_steps_and_a_loader_has_all_of_those(tmp_path):
    trace = MadeUp()
    for pid, start in ((1, 0), (2, 30)):
        trace.steps(trace.process(pid, f"rank {pid}"), 10, ("main;fit", 100, 100), start=start)
    trace.stacks(trace.process(3, "rank 1 / loader 0", 1), 0, ("decode", 1000, 1000))
    report = report_on(trace, tmp_path, steps=(2, 5))
    assert report["stretch"]["text"] == "steps 2 to 4, from 0.2 s to 0.53 s of 1.03 s"
    found = {
        role["role"]: (role["time_s"], role["steps"] and role["steps"]["count"]) for role in report["roles"]
    }
    assert found == {"rank 1": (0.3, 3), "rank 2": (0.3, 3), "rank 1 / loader 0": (0.33, None)}


def test_kinetos_steps_stay_whole_and_a_kernel_keeps_an_operator_from_before_the_stretch(tmp_path):
    path = torch_1_9(tmp_path / "k.json")
    report = report_on(path, tmp_path, steps=(1, 3))
    (role,), (gpu,) = report["roles"], report["gpus"]
    assert (role["steps"]["count"], role["steps"]["mean_s"]) == (2, 0.1)
    assert (gpu["time_s"], gpu["idle_s"]) == (0.2, 0.08)
    assert {row["name"]: row["time_s"] for row in gpu["by_operator"]} == {
        "aten::conv2d": 0.06,
        "ConvolutionBackward": 0.06,
    }
    (gpu,) = report_on(path, tmp_path, 125, 155)["gpus"]
    assert (gpu["time_s"], gpu["idle_s"]) == (0.03, 0.03)


@pytest.mark.parametrize(
    ("wanted", "problem"),
    [
        ({"start": 900, "end": 300}, "--from, at 0.9 s, is not before --to, at 0.3 s"),
        ({"start": 2000}, "--from 2 s is at or past the end"),
        ({"end": -2500}, "--to is at or before the start"),
        ({"steps": (20, None)}, "--steps 20: names no step"),
        ({"steps": (7, 7)}, "--steps 7:7 is empty"),
        ({"steps": (1, 5), "end": 900}, "not both"),
    ],
)
def test_a_bad_stretch_is_refused_with_what_the_trace_has(tmp_path, wanted, problem):
    with pytest.raises(UsageError, match=f"{problem}.*The trace lasts 2 s, and has steps 0 to 19$"):
        report_on(starved(), tmp_path, **wanted)


def test_a_counter_carries_its_value_in_and_sums_over_the_recording_are_not_the_stretchs(tmp_path):
    trace = job(("main:1", 4000, "run"), torn_us=50_000, cores=1, other_cpu_us=1_600_000)
    counter(trace, "memory (MB)", (0, 10), (900, 70), (1500, 80), (2500, 500))
    report = report_on(trace, tmp_path, 1000, 2000)
    memory = report["roles"][0]["memory"]
    assert [memory[f"resident_{at}_bytes"] / 1e6 for at in ("start", "end", "peak")] == [70, 80, 80]
    (note,) = report["notes"]
    assert "took 40% of" in note
    assert "on average over its whole recording" in note


@pytest.mark.parametrize(("after", "kind"), [([], "hang"), ([("main:1", 3000, "run")], "hot-spot")])
def test_a_wait_that_the_stretch_cuts_is_judged_by_its_real_start_and_end(tmp_path, after, kind):
    trace = job(START, (GET, 4000, "lock"), *after, returned=False)
    beat = (TIMERS[0][0], 4004 + 3000 * len(after), *TIMERS[0][2:])
    finding = report_on(thread(trace, "Thread-1", beat), tmp_path, 1000, 3000)["findings"][0]
    assert (finding["kind"], finding["cost_s"]) == (kind, 2)
    assert kind != "hang" or "up to the end of the stretch" in finding["title"]


@pytest.mark.parametrize(("length", "start", "end"), [(9000, None, 1500), (500, 500, None)])
def test_the_edges_of_a_stretch_are_not_the_start_or_the_end_of_a_worker(tmp_path, length, start, end):
    importing, task = ("_find_and_load:1", 1000, "run"), ("task:5", length, "run")
    trace = job(("main:2;ApplyResult.wait:1", 1000 + length, "lock"))
    for pid in (2, 3):
        worker(trace, pid, *((importing, task) if end else (task, importing)), under=CHILD_AT)
    assert not losses(report_on(trace, tmp_path, start, end))


def test_every_output_of_the_command_is_of_the_stretch(lab):
    trace = in_three_parts().save(lab.folder / "t.json")
    outputs = {kind: lab.folder / f"out.{kind}" for kind in ("html", "speedscope", "collapsed")}
    flags = [word for kind, path in outputs.items() for word in (f"--{kind}", path)]
    text = lab.fsprof("report", trace, "--from", "-1.2s", *flags).stdout
    assert "\nStretch: from 2.8 s to 4 s of 4 s\n" in text
    assert sorted(outputs["collapsed"].read_text().splitlines()) == [
        "job.py;main (train.py:1);fit (train.py:1) 200000",
        "job.py;main (train.py:1);save (train.py:1) 1000000",
    ]
    speedscope = json.loads(outputs["speedscope"].read_text())
    assert speedscope["name"] == "t.json, from 2.8 s to 4 s of 4 s"
    assert {frame["name"] for frame in speedscope["shared"]["frames"]} == {"main", "fit", "save"}
    assert '"text":"from 2.8 s to 4 s of 4 s"' in outputs["html"].read_text()


def test_the_command_takes_steps_as_a_slice(lab):
    trace = starved().save(lab.folder / "t.json")
    for text, wanted in (("7", [7, 7]), (":3", [0, 2]), ("18:", [18, 19])):
        stretch = json.loads(lab.fsprof("report", trace, "--json", "--steps", text).stdout)["stretch"]
        assert [stretch["first_step"], stretch["last_step"]] == wanted
    assert "such as 100:110" in lab.fsprof("view", trace, "--steps", "1-5", code=2).stderr
