"""The tables cover all of a role's time, and say what each share is of."""

import io
import re

import pytest

from forksafe_prof._cli.report_text import show_report
from forksafe_prof._cli.summary import CaptureSummary
from forksafe_prof._export.results import ProcessResult
from forksafe_prof._formats.conventions import BEGAN_EARLIER, UNFINISHED
from tests.report.made_up import CHILD, FILES, LIB, MadeUp, report_of
from tests.report.sampled import MS, PID, Sampled

STRETCHES = "before_s", "whole_s", "between_s", "unfinished_s", "after_s"


@pytest.fixture
def library(monkeypatch):
    """Puts functions in a library's file."""

    def put(names, file="/env/site-packages/frame/work.py"):
        for name in names.split():
            monkeypatch.setitem(FILES, name, file)

    return put


def text_of(report):
    file = io.StringIO()
    show_report(report, file)
    return "\n".join(" ".join(line.split()) for line in file.getvalue().splitlines())


def names(role, table):
    return [row["name"] for row in role[table]]


def stepping(last_ms, **marks):
    """A start of 100 ms, five steps of 20 ms, and final_eval, which lies in a step if that has `marks`."""
    trace = MadeUp()
    trace.stacks(trace.process(1, "train.py"), 0, ("main;set_up", 100, 100))
    trace.span(1, "ProfilerStep#0", 0, 100, **{BEGAN_EARLIER: True})
    trace.steps(1, 5, ("main;train", 20, 20), start=100)
    trace.stacks(1, 200, ("main;final_eval", last_ms, 0))
    if marks:
        trace.span(1, "ProfilerStep#6", 200, last_ms, **marks)
    return trace


def hung_with_a_helper():
    trace = stepping(9800, **{UNFINISHED: True})
    trace.stacks(trace.process(2, "resource tracker", 1), 0, ("socket.accept", 10_000, 20))
    return trace


def test_an_unfinished_step_is_the_longest_and_its_time_is_in_the_tables(tmp_path):
    report = hung_with_a_helper().report(tmp_path)
    role, steps = report["roles"][0], report["roles"][0]["steps"]
    assert (role["time_s"], names(role, "by_self")) == (10, ["final_eval", "set_up", "train"])
    assert [steps[key] for key in STRETCHES] == [0.1, 0.1, 0, 9.8, 0]
    assert (steps["count"], steps["mean_s"], steps["longest_s"]) == (5, 0.02, 9.8)
    text = text_of(report)
    assert "5 whole steps of 20 ms (longest 9.8 s, unfinished)" in text
    assert "9.8 s (98%) in an unfinished last step" in text and "train 100% (of the time in whole" in text
    assert text.count("98% 0 ms 9.8 s final_eval") == 2


def test_a_step_that_the_window_cut_short_is_not_the_longest(tmp_path):
    steps = stepping(15, **{UNFINISHED: True}).report(tmp_path)["roles"][0]["steps"]
    assert (steps["longest_s"], steps["longest_is_unfinished"], steps["unfinished_s"]) == (0.02, False, 0.015)


def test_time_outside_any_step_is_after_the_last_or_between(tmp_path):
    trace = stepping(800)
    assert [trace.report(tmp_path)["roles"][0]["steps"][key] for key in STRETCHES] == [0.1, 0.1, 0, 0, 0.8]
    trace.span(1, "ProfilerStep#6", 700, 100)
    assert [trace.report(tmp_path)["roles"][0]["steps"][key] for key in STRETCHES] == [0.1, 0.2, 0.5, 0, 0.2]


def test_a_recording_that_lies_inside_one_step_says_so(tmp_path):
    trace = MadeUp()
    trace.stacks(trace.process(1, "train.py"), 0, ("main;all_reduce", 5000, 0))
    trace.span(1, "ProfilerStep#7", 0, 5000, **{BEGAN_EARLIER: True, UNFINISHED: True})
    assert "Steps: 0 whole steps (longest 5 s, unfinished)" in text_of(trace.report(tmp_path))


def test_totals_show_where_a_framework_is_entered_and_where_its_time_branches(tmp_path, library):
    library("wraps.<locals>.wrapper Trainer.train _loop _run _after_step _evaluate Trainer.evaluate _batches")
    library("training_step _forward _save_checkpoint _write Loader.__call__ _load")
    loop = "<module>;wraps.<locals>.wrapper;Trainer.train;_run;_loop"
    trace = MadeUp()
    trace.stacks(
        trace.process(1, "train.py"),
        0,
        (f"{loop};_after_step;_evaluate;Trainer.evaluate;_batches", 450, 450),
        (f"{loop};_after_step;_save_checkpoint;_write", 150, 0),
        (f"{loop};training_step;_forward", 250, 250),
        ("<module>;Loader.__call__;_load", 150, 150),
    )
    assert names(trace.report(tmp_path)["roles"][0], "by_total") == [
        "<module>",
        "Trainer.train",
        "_after_step",
        "Trainer.evaluate",
        "training_step",
        "_save_checkpoint",
        "Loader.__call__",
    ]


def test_the_users_functions_that_only_pass_time_on_make_room_for_those_that_spend_it(lab):
    trace, outer = MadeUp(), "<module>;main;run;launch;loop"
    trace.stacks(trace.process(1, "job.py"), 0, (f"{outer};parse", 700, 700), (f"{outer};store", 300, 0))
    trace.save(lab.folder / "t.json")
    table = lab.fsprof("report", "t.json", "--top", 3).stdout.partition("\nTOTAL")[2]
    assert re.findall(r"(\S+) \(train.py", table) == ["loop", "parse", "store"]


def many_waiters():
    job = Sampled().add("main:2;crunch:5", 1000, 900, wait="core")
    for tid in range(100, 400):
        job.add(f"listen{tid % 12}:8", 1000, tid=tid, wait="socket")
    return job


def test_hundreds_of_waiting_threads_neither_pass_100_percent_nor_bury_the_work(tmp_path):
    report = report_of(many_waiters().save(tmp_path / "t.json"))
    (role,) = report["roles"]
    assert (role["time_s"], role["threads"], role["thread_time_s"]) == (1, 301, 301)
    assert names(role, "by_self")[0] == names(role, "by_line")[0] == "crunch"
    assert "crunch" in names(role, "by_total")[:2] and role["by_self"][1]["self"]["waiting_s"] == 25
    text = text_of(report | {"findings": []})
    assert "are of the 301 s of 301 threads together; CPU is of the 900 ms of CPU time" in text
    assert "0% 100% 900 ms 100 ms core crunch" in text
    assert max(map(int, re.findall(r"(\d+)%", text))) == 100


def test_library_threads_that_queue_for_the_gil_or_run_a_pools_tasks_are_not_left_out(tmp_path, library):
    library("_WorkItem.run", f"{LIB}concurrent/futures/thread.py")
    trace = MadeUp()
    trace.stacks(trace.process(1, "job.py"), 0, ("main", 1000, 0))
    trace.thread(1, 2, "pool", ("_WorkItem.run", 1000, 0))
    trace.thread(1, 3, "server", ("socket.accept", 1000, 0))
    assert set(names(trace.report(tmp_path)["roles"][0], "by_self")) == {"main", "_WorkItem.run"}
    job = Sampled().add("main:2", 1000).add("collect:70", 1000, 10, tid=8, wait="gil")
    assert "collect" in names(job.role(tmp_path), "by_self")


def test_a_function_that_uses_several_cores_is_shown_in_cores(tmp_path):
    job, summary = Sampled().add("main:2", 1000, 1000, native=6500), CaptureSummary()
    job.add_native(20, "blas", 1000, 0).save(tmp_path / "t.json")
    summary.top_functions = job.top
    process = ProcessResult(PID, PID, 0, "h", recorded_ns=(0, 1000 * MS))
    assert summary.row(0, process)[-1] == "main 7.5 cores (line 2)"


@pytest.mark.parametrize(
    ("role", "parent", "parts", "is_idle"),
    [
        ("nanny", 1, [("socket.accept", 10_000, 50)], True),
        ("launcher", 0, [("_find_and_load", 2000, 2000), ("socket.accept", 8000, 50)], True),
        ("ForkPoolWorker-1", 1, [(f"{CHILD};worker;SimpleQueue.get", 10_000, 0)], True),
        ("ForkPoolWorker-1", 1, [(f"{CHILD};worker;mapstar;socket.accept", 10_000, 0)], False),
        ("server", 0, [("socket.accept", 10_000, 0)], False),
        ("child", 1, [("serve;socket.accept", 10_000, 0)], False),
        ("manager", 1, [("socket.accept", 10_000, 2000)], False),
        ("child", 1, [("_find_and_load", 9000, 9000), ("socket.accept", 1000, 0)], False),
    ],
)
def test_only_a_helper_that_waits_in_library_code_gets_a_line(tmp_path, role, parent, parts, is_idle):
    trace = MadeUp()
    trace.stacks(trace.process(1, "job.py"), 0, ("Thread.join", 10_000, 0))
    trace.stacks(trace.process(2, role, parent), 0, *parts)
    report = trace.report(tmp_path)
    assert [(one["idle"], bool(one["by_self"])) for one in report["roles"]] == [
        (False, True),
        (is_idle, True),
    ]
    text = text_of(report)
    assert (
        (f"Idle: {role}: 1 process, 10 s in all; waited in" in text) == is_idle == (f"== {role}" not in text)
    )


def test_a_hot_spot_takes_time_and_costs_none(tmp_path):
    finding = {"title": "It is hot", "cost_s": 2.1, "evidence": [], "advice": "Cool it."}
    findings = [finding | {"kind": kind} for kind in ("hot-spot", "compile")]
    text = text_of(stepping(10).report(tmp_path) | {"findings": findings})
    assert "1. It is hot [takes 2.1 s]" in text and "2. It is hot [costs 2.1 s]" in text


def test_coroutines_that_wait_have_rows(tmp_path, library):
    library("(await)", "")
    library("run _run_once sleep", f"{LIB}asyncio/base_events.py")
    trace, loop = MadeUp(), "<module>;run;_run_once"
    parts = (f"{loop};(await);handle;fetch;sleep", 800, 0), (f"{loop};handle;parse", 200, 200)
    trace.stacks(trace.process(1, "job.py"), 0, *parts)
    (role,) = trace.report(tmp_path)["roles"]
    assert {"fetch", "parse"} <= set(names(role, "by_total")) and names(role, "by_self") == ["sleep", "parse"]
