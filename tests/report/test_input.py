"""What `fsprof report` reads and writes, and the bound on its memory."""

import codecs
import gzip
import json
import os
import pty
import random
import subprocess
import tempfile
import tracemalloc

import pytest

from forksafe_prof import FsprofError
from forksafe_prof._cli import top_finding
from forksafe_prof._report import intervals, stacks
from forksafe_prof._report.loading import open_job
from forksafe_prof._report.page import make_page
from forksafe_prof._report.rows import Rows, Store
from tests.report.made_up import MadeUp, report_of, starved


def findings(lab, name):
    return json.loads(lab.fsprof("report", name, "--json").stdout)["findings"]


def test_a_trace_reads_the_same_however_it_was_saved(lab):
    trace = starved()
    clean = trace.save(lab.folder / "clean.json").read_bytes()
    quoted = json.loads(clean)
    for item in quoted["traceEvents"] + quoted["fsprof"]["processes"]:
        item.update({key: str(item[key]) for key in ("pid", "tid", "ppid") if key in item})
        item.get("args", {}).update({key: str(value) for key, value in item.get("args", {}).items()})
    forms = {"packed.json": gzip.compress(clean), "bom.gz": codecs.BOM_UTF8 + clean}
    wanted = findings(lab, "clean.json")
    for name, data in (forms | {"quoted.json": json.dumps(quoted).encode()}).items():
        (lab.folder / name).write_bytes(data)
        assert findings(lab, name) == wanted != []


def test_a_bare_list_with_named_pids_and_begin_and_end_events(tmp_path):
    def edge(phase, name, ms):
        return {"ph": phase, "name": name, "pid": "server", "tid": "io", "ts": 1.7e15 + 1000 * ms}

    events = [edge("B", "request", 0), edge("B", "parse", 2), edge("E", "", 9), edge("E", "", 10)]
    (tmp_path / "t.json").write_text(json.dumps(events))
    (role,) = report_of(tmp_path / "t.json")["roles"]
    assert role["role"] == "process server"
    assert [(row["name"], round(1000 * row["self"]["running_s"])) for row in role["by_self"]] == [
        ("parse", 7),
        ("request", 3),
    ]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b'{"traceEvents": [{"ph": "X", "na', "cut off"),
        (b'{"name": "package"}', "not a trace"),
        (b"\x89PNG\r\n", "not a trace"),
        (b"[]", "no timed events"),
        (b'{"traceEvents": [], "fsprof": {"version": 3}}', "newer forksafe-prof"),
    ],
)
def test_a_bad_file_gets_its_cause_and_nothing_is_written(lab, data, cause):
    (lab.folder / "bad.json").write_bytes(data)
    done = lab.fsprof("report", "bad.json", "--html", "t.html", code=1)
    assert done.stderr.startswith("fsprof: cannot read bad.json: ") and cause in done.stderr
    assert done.stdout == "" and os.listdir(lab.folder) == ["bad.json"]


def test_values_of_the_wrong_type_do_not_stop_the_report(tmp_path):
    chance = random.Random(7)
    for odd in (None, "x", -1, 1.5, True, [1], {"a": 1}, 10**400, float("nan")):
        trace = starved()
        trace.hosts = [odd, {"host": odd, "reason": odd}, {"outcome": odd}]
        trace.slice(1, "gc", "gc", 5, 1, generation=odd, collected=odd)
        trace.slice(0, "kernel", "k", 5, 1, device=odd, correlation=odd)
        trace.events.append({"ph": "C", "name": "CPU (%)", "pid": 1, "ts": 0, "args": {"value": odd}})
        for event in chance.sample(trace.events, 100):
            event["args"][chance.choice(["file", "line", "cpu_us", "cpu_start_us"])] = odd
        for key in ("pid", "ppid", "role", "host", "outcome", "reason", "dropped", "collectors", "rank"):
            pid = trace.process(100 + len(trace.processes), "odd", 1)
            trace.stacks(pid, 0, ("main", 5, 5))
            trace.processes[-1][key] = odd
        with open_job([str(trace.save(tmp_path / "t.json"))]) as job:
            page = make_page(job).decode()
        data = page.partition('type="application/json">')[2].partition("</script>")[0]
        assert (
            json.loads(data, parse_constant=pytest.fail)["report"]["findings"][0]["kind"]
            == "input-starvation"
        )


def test_names_stay_text_in_the_terminal(lab):
    starved("\x1b[2J[bold]x\ny\udc80", "\x1b]0;title\x07").save(lab.folder / "t.json")
    out = lab.fsprof("report", "t.json").stdout
    assert "\x1b" not in out and "\x07" not in out and out.count(r"\x1b[2J[bold]x\ny") >= 3


def test_stacks_for_other_tools_hold_all_the_time(lab):
    starved("de noise\n").save(lab.folder / "t.json")
    lab.fsprof("report", "t.json", "--collapsed", "t.txt", "--speedscope", "s.json")
    lines = (lab.folder / "t.txt").read_text().splitlines()
    assert "loader *;_MapDatasetFetcher.fetch (fetch.py:7);de noise  (train.py:7) 3800000" in lines
    assert sum(int(line.rpartition(" ")[2]) for line in lines) == 3 * 2_000_000
    speedscope = json.loads((lab.folder / "s.json").read_text())
    frames, (_, loader, _) = speedscope["shared"]["frames"], speedscope["profiles"]
    assert (
        loader["name"].startswith("loader 0 (pid 2)") and loader["endValue"] == sum(loader["weights"]) == 2e9
    )
    assert [frames[stack[-1]]["name"] for stack in loader["samples"]] == ["de noise\n", "flip"] * 10


@pytest.mark.parametrize("output", ["t.json", "other.json", "nowhere/t.html", "."])
def test_an_output_that_would_replace_a_trace_or_cannot_be_written_is_refused_first(lab, output):
    before = [starved().save(lab.folder / name).read_bytes() for name in ("t.json", "other.json")]
    assert "cannot write" in lab.fsprof("report", "t.json", "--html", output, code=2).stderr
    assert [(lab.folder / name).read_bytes() for name in ("t.json", "other.json")] == before


def test_progress_is_shown_on_a_terminal(lab):
    starved().save(lab.folder / "t.json")
    ours, theirs = pty.openpty()
    argv, env = [lab.python, "-m", "forksafe_prof", "report", "t.json"], lab.env | {"TERM": "xterm"}
    subprocess.run(argv, cwd=lab.folder, env=env, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as screen:
        shown = screen.read(65536)
    assert any(stage in shown for stage in (b"reading t.json", b"sorting", b"analysing"))


def test_the_report_is_the_same_when_rows_are_shuffled_and_go_through_the_disk(tmp_path):
    trace = starved()
    wanted = trace.report(tmp_path)
    chance, places = random.Random(1), {}
    # Of slices with equal times, the first is the outer, so those keep their order.
    trace.events.sort(key=lambda event: places.setdefault((event["ts"], event["dur"]), chance.random()))
    for held_rows in (1, 7, 100):
        assert trace.report(tmp_path, held_rows=held_rows) == wanted


def test_a_temporary_folder_that_cannot_take_the_rows_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(FsprofError, match=r"cannot sort this large trace.*Set TMPDIR"):
        starved().report(tmp_path, held_rows=7)


def test_memory_does_not_grow_with_the_trace(tmp_path):
    def peak(steps, held_rows):
        trace = MadeUp()
        trace.steps(
            trace.process(1, "train.py"), steps, ("main;read", 5, 0), ("main;Module._call_impl", 5, 5)
        )
        path = trace.save(tmp_path / "t.json")
        tracemalloc.start()
        try:
            assert report_of(path, held_rows=held_rows)["roles"][0]["steps"]["count"] == steps
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small, large, unbounded = peak(2000, 2000), peak(8000, 2000), peak(8000, 10**9)
    assert large < 1.2 * small and unbounded > 3 * large


def test_past_the_limit_on_stacks_no_time_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(stacks, "MOST_STACKS", 20)
    trace = MadeUp()
    trace.stacks(trace.process(1, "many.py"), 0, *((f"main;f{number}", 1, 1) for number in range(100)))
    report = trace.report(tmp_path)
    assert report["roles"][0]["by_total"][0]["total"]["running_s"] == 0.1 and "too many" in report["notes"][0]


def test_stretches_agree_with_sets():
    def moments(found):
        return [moment for start, end in found for moment in range(start, end)]

    chance, store = random.Random(3), Store(5)
    for _ in range(200):
        starts = ([chance.randrange(60) for _ in range(chance.randrange(12))] for _ in range(2))
        one, other = (
            Rows(store, [(start, start + chance.randrange(8)) for start in some]) for some in starts
        )
        first, second = set(moments(one)), set(moments(other))
        assert moments(intervals.union(one, other)) == sorted(first | second)
        one, other = Rows(store, intervals.union(one)), Rows(store, intervals.union(other))
        assert moments(intervals.common(one, other)) == sorted(first & second)
        assert moments(intervals.without(one, other)) == sorted(first - second)
        assert [moment for moment in moments(one.since(30)) if moment >= 30] == sorted(first - set(range(30)))
    store.close()


@pytest.mark.parametrize(("name", "value"), [("_BUDGET_S", -1), ("_MOST_BYTES", 1000)])
def test_the_end_of_a_capture_leaves_a_large_trace_for_later(tmp_path, monkeypatch, name, value):
    files = [str(starved().save(tmp_path / "t.json"))]
    assert top_finding.find(files).finding["kind"] == "input-starvation"
    monkeypatch.setattr(top_finding, name, value)
    assert top_finding.find(files) == (None, "it is too large to analyse at once")


def test_a_bug_in_the_analysis_does_not_change_how_a_run_ends(lab):
    broken = """
        import sys
        from forksafe_prof._report import findings
        from forksafe_prof._cli.main import main
        findings.find_all = lambda path, recent: 1 / 0
        sys.argv[1:] = ["run", "-o", "t.json", "--", sys.executable, "-c", "raise SystemExit(7)"]
        main()
    """
    ended = lab.start(broken).finish(7).stderr
    assert "No findings yet: ZeroDivisionError" in ended and "Traceback" not in ended
    assert lab.trace("t.json").roles() == ["python -c"]
