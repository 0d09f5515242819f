"""Lines, states and native threads, from samples through the trace to the tables."""

import json
import random
import tracemalloc

import pytest

from forksafe_prof._report import stacks
from forksafe_prof._report.findings.finding import mostly_waits
from forksafe_prof._report.loading import open_job
from forksafe_prof._report.page import make_page
from forksafe_prof._report.stacks import Time
from forksafe_prof._spool.sample import WAITS
from tests.report.made_up import report_of, starved
from tests.report.sampled import Sampled, busy_job
from tests.support import Trace


def ms(time):
    """All that is not zero."""
    parts = {"running": time["running_s"], "native": time["native_running_s"], **time["waits_s"]}
    assert sum(time["waits_s"].values()) == pytest.approx(time["waiting_s"])
    return {name: round(1000 * seconds) for name, seconds in parts.items() if seconds}


def lines(role, kind):
    return {f"{row['name']}:{row['line']}": ms(row[kind]) for row in role["by_line"]}


def extents(events):
    return [(event["name"], event["ts"] / 1000, event["dur"] / 1000) for event in events]


def test_a_function_is_one_slice_and_its_lines_and_states_lie_under_it(tmp_path):
    job = Sampled().add("main:2;work:5", 10, 10).add("main:2;work:5", 10, 9).add("main:3;work:6", 10, 10)
    job.add("main:3;work:6;span:1", 30, 3, wait="gil", subject="Thread-1")
    trace = Trace(job.save(tmp_path / "t.json"))
    assert extents(trace.samples()) == [("main", 0, 60), ("work", 0, 60)]
    assert trace.samples(name="work")[0]["args"] == {
        "file": "/job/train.py",
        "line": 1,
        "cpu_start_us": 0,
        "cpu_us": 32000,
    }
    states = trace.find(cat="python_state")
    assert extents(states) == [
        ("line 5: running", 0, 20),
        ("line 6: running", 20, 10),
        ("line 6: waiting for the GIL", 30, 30),
    ]
    assert states[2]["args"].pop("stack") > 0
    assert states[2]["args"] == {"lines": "3 6", "cpu_us": 3000, "wait": "gil", "subject": "Thread-1"}
    assert {trace.track_name(event) for event in states + trace.samples()} == {"MainThread samples"}


def test_a_sample_that_the_window_cuts_keeps_its_share_of_the_cpu(tmp_path):
    role = Sampled().add("main:2", 1000, 500, native=800, wait="disk").role(tmp_path, window=(100, 300))
    assert lines(role, "self") == {"main:2": {"running": 100, "native": 160, "disk": 100}}


def test_waits_are_split_by_state_for_functions_and_lines(tmp_path):
    role = busy_job().role(tmp_path)
    by_total = {row["name"]: row for row in role["by_total"]}
    assert ms(by_total["main"]["total"]) == {
        "running": 350,
        "native": 700,
        "core": 60,
        "pipe": 190,
        "lock": 400,
    }
    assert ms(by_total["parse"]["self"]) == {"running": 340, "core": 60} and by_total["parse"]["line"] == 1
    assert list(by_total["main"]["self"]["waits_s"]) == list(WAITS)
    assert lines(role, "self")["parse:6"] == {"running": 240, "core": 60}
    assert lines(role, "self")["serve:12"] == {"gil": 100}


def test_the_users_line_comes_with_the_library_that_it_called_and_before_the_lines_that_led_to_it(tmp_path):
    job = Sampled().add("main:2;load:8;SimpleQueue.get:90", 600, wait="pipe").add("main:2;load:9", 395, 395)
    role = job.add("main:2;load:10", 5, 5).role(tmp_path)
    assert list(lines(role, "total").items()) == [
        ("load:8", {"pipe": 600}),
        ("load:9", {"running": 395}),
        ("SimpleQueue.get:90", {"pipe": 600}),
        ("main:2", {"running": 400, "pipe": 600}),
        ("load:10", {"running": 5}),
    ]
    assert lines(role, "self")["load:8"] == {}


def test_a_wait_for_a_batch_is_at_the_line_of_the_users_loop(tmp_path):
    job = Sampled().add("main:2;_BaseDataLoaderIter.__next__:70;SimpleQueue.get:90", 900, wait="pipe")
    assert next(iter(lines(job.add("main:3", 100, 100).role(tmp_path), "total"))) == "main:2"


def test_recursion_counts_once_and_a_comprehension_gives_its_function_its_line(tmp_path):
    job = Sampled().add("main:2;walk:5;walk:5;walk:6;walk.<locals>.<genexpr>:7", 100, 100)
    job.add("main:3;consume:9;main.<locals>.<genexpr>:3", 50, 50)
    job.add("main:4;BaseProcess._bootstrap:300;child:11", 20, 20)  # a forked child does not run main
    running = {line: time["running"] for line, time in lines(job.role(tmp_path), "total").items()}
    assert running == {
        "walk:7": 100,
        "walk:5": 100,
        "main:2": 100,
        "consume:9": 50,
        "main:3": 50,
        "child:11": 20,
    }


def test_native_threads_have_rows_and_the_table_adds_up_to_the_processes_cpu(tmp_path):
    role = busy_job().role(tmp_path)
    assert role["native_running_s"] == 0.8
    assert role["native_threads"] == [
        {"name": "polars-*", "count": 2, "running_s": 0.7},
        {"name": "gloo", "count": 1, "running_s": 0.1},
    ]
    by_self = {row["name"]: ms(row["self"]) for row in role["by_self"]}
    assert by_self["(native threads)"] == {"native": 100}
    assert sum(time.get("running", 0) + time.get("native", 0) for time in by_self.values()) == 350 + 800
    assert lines(role, "total")["query:10"] == {"native": 700, "lock": 400}
    trace = Trace(tmp_path / "t.json")
    states = [
        event for event in trace.find(cat="native_state") if trace.track_name(event) == "polars-20 native"
    ]
    assert extents(states) == [("waiting for a lock", 0, 600), ("running", 600, 400)]


def test_a_library_thread_that_native_threads_work_for_is_not_left_out_as_idle(tmp_path):
    job = Sampled().add("main:2", 100, wait="lock").add("collect:70", 100, tid=8, native=90, wait="lock")
    assert lines(job.role(tmp_path), "self")["collect:70"] == {"native": 90, "lock": 100}


def test_a_cut_stack_keeps_its_leaf_and_a_torn_one_says_so(tmp_path):
    deep = ";".join(["main:2", *["descend:4"] * 1100, "hot_leaf:7"])
    job = Sampled().add(deep, 500, 500, cut_at=64, cut=1372).add("numbers:9", 10, 10, is_torn=True)
    report = report_of(job.save(tmp_path / "t.json"))
    assert [row["name"] for row in report["roles"][0]["by_self"]] == ["hot_leaf", "numbers"]
    assert list(lines(report["roles"][0], "self"))[:2] == ["hot_leaf:7", "numbers:9"]
    cut, torn = report["notes"]
    assert cut.startswith("For 500 ms a stack was too deep") and torn.startswith("For 10 ms a stack was torn")
    names = [event["name"] for event in Trace(tmp_path / "t.json").samples()]
    assert names[63:66] == ["descend", "(1,372 frames cut)", "descend"]
    assert names[-3:] == ["hot_leaf", "(torn stack)", "numbers"]


def test_the_terminal_shows_what_each_row_waited_for_and_the_native_cpu(lab):
    busy_job().save(lab.folder / "t.json")
    shown = [" ".join(line.split()) for line in lab.fsprof("report", "t.json").stdout.splitlines()]
    assert "Native threads: 800 ms of CPU: polars-* (2) 700 ms, gloo (1) 100 ms" in shown
    table = shown[shown.index("SELF TOTAL CPU RUNNING NATIVE WAITING FOR LINE") + 1 :]
    assert table[:2] == [
        "45% 45% 0% 0 ms 0 ms 900 ms socket serve (train.py:13)",
        "0% 20% 61% 0 ms 700 ms 400 ms lock query (train.py:10)",
    ]


def test_speedscope_gets_the_line_that_ran_in_each_frame(lab):
    busy_job().save(lab.folder / "t.json")
    lab.fsprof("report", "t.json", "--speedscope", "s.json")
    data = json.loads((lab.folder / "s.json").read_text())
    frames, (main, _) = data["shared"]["frames"], data["profiles"]
    found = [[frames[number]["line"] for number in stack] for stack in main["samples"]]
    assert found == [[2, 5], [2, 6], [3, 8, 90], [4, 10, 70]] and main["weights"] == [1e8, 3e8, 2e8, 4e8]


def test_a_trace_with_no_states_has_no_lines_and_does_not_say_why_it_waited(tmp_path):
    trainer, _ = starved().report(tmp_path)["roles"]
    assert (trainer["by_line"], trainer["native_running_s"]) == ([], 0)
    assert ms(trainer["by_total"][0]["total"]) == {"running": 80, "other": 1800}


def test_both_formats_a_merge_and_any_order_of_events_give_the_same_tables(lab):
    wanted = report_of(busy_job().save(lab.folder / "t.json"))["roles"]
    busy_job().save(lab.folder / "t.pftrace")
    lab.fsprof("merge", "t.pftrace", "-o", "merged.json")
    data, chance, places = Trace(lab.folder / "t.json").data, random.Random(1), {}
    data["traceEvents"].sort(
        key=lambda e: places.setdefault((e["ts"], e.get("dur"), e.get("cat")), chance.random())
    )
    (lab.folder / "shuffled.json").write_text(json.dumps(data))
    for name in ("t.pftrace", "merged.json", "shuffled.json"):
        assert report_of(lab.folder / name, held_rows=3)["roles"] == wanted, name


@pytest.mark.parametrize("odd", [None, "x", "1 2 3 4 5", "\0", -1, 1.5, True, [1], {"a": 1}, 10**400])
def test_states_with_values_of_the_wrong_type_do_not_stop_the_report(tmp_path, odd):
    for key in ("lines", "cpu_us", "native_us", "wait", "subject", "holds_gil", "file", "sha256", "cut_us"):
        data = Trace(busy_job().save(tmp_path / "t.json")).data
        for holder in [event["args"] for event in data["traceEvents"]] + data["fsprof"]["processes"]:
            holder[key] = odd
        (tmp_path / "t.json").write_text(json.dumps(data))
        with open_job([str(tmp_path / "t.json")]) as job:
            assert b'"name":"parse"' in make_page(job)


def test_past_the_limit_on_lines_the_functions_are_still_right(tmp_path, monkeypatch):
    monkeypatch.setattr(stacks, "MOST_STACKS", 20)
    job = Sampled()
    for line in range(1, 101):
        job.add(f"main:2;work:{line}", 1, 1)
    report = report_of(job.save(tmp_path / "t.json"))
    assert ms(report["roles"][0]["by_self"][0]["self"]) == {"running": 100}
    assert lines(report["roles"][0], "total")["main:2"] == {"running": 100} and "lines" in report["notes"][0]


def test_memory_does_not_grow_with_the_number_of_states(tmp_path):
    def peak(count):
        job = Sampled()
        for number in range(count):
            job.add(f"main:2;work:{5 + number % 7}", 1, 1)
        path = job.save(tmp_path / "t.json")
        tracemalloc.start()
        try:
            assert len(report_of(path, held_rows=2000)["roles"][0]["by_line"]) == 8
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(5000)
    assert peak(20_000) < 1.2 * small


def test_queueing_for_a_core_or_the_gil_or_native_threads_is_not_the_wait_that_more_workers_would_hide():
    assert mostly_waits(Time(100, 5, waits_ns={"socket": 95})) and mostly_waits(Time(100, 5))
    assert not mostly_waits(Time(100, 5, waits_ns={"core": 50, "gil": 45}))
    assert not mostly_waits(Time(100, 5, native_ns=180, waits_ns={"lock": 95}))
