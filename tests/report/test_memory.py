"""A role's memory, and the finding `memory-growth`."""

import json
import math
import random

import pytest

from forksafe_prof._formats.conventions import ANONYMOUS, FAULTED, PRIVATE, PROPORTIONAL, RESIDENT
from forksafe_prof._report.findings import memory
from forksafe_prof._report.loading import open_job
from tests.report.made_up import MadeUp
from tests.report.sampled import PID, Sampled

LIFE_MS = 4000


def counters(pid, sizes, period_ms=100):
    """`sizes` has, for each counter, a function from seconds to MB."""
    return [
        {"ph": "C", "name": name, "pid": pid, "tid": pid, "ts": ms * 1000, "args": {"value": size(ms / 1000)}}
        for name, size in sizes.items()
        for ms in range(0, LIFE_MS + 1, period_ms)
    ]


def job_of(sizes, count=1, parts=(("main;work", LIFE_MS, LIFE_MS),), **facts):
    trace = MadeUp()
    for pid in range(1, count + 1):
        trace.process(pid, f"worker {pid}", **facts)
        trace.stacks(pid, 0, *parts)
        trace.events += counters(pid, sizes)
    return trace


def taking(size):
    return dict.fromkeys((ANONYMOUS, RESIDENT, PRIVATE, PROPORTIONAL, FAULTED), size)


def copying(size):
    return taking(lambda s: 500) | {PRIVATE: size, FAULTED: size}


def growth_in(trace, folder):
    return [finding for finding in trace.report(folder)["findings"] if finding["kind"] == "memory-growth"]


LEAKS = {
    "steady": lambda s: 20 + 25 * s,
    "in steps": lambda s: 20 + 12 * math.floor(s / 0.4),
    "faster and faster": lambda s: 20 + 10 * s * s,
    "after a load": lambda s: 20 + 400 * min(s, 1) + 40 * s,
    "under temporaries": lambda s: 20 + 30 * s + 200 * (round(s * 10) % 3 == 1),
    "freed at the exit": lambda s: 20 + 30 * s * (s < 3.85),
}
HEALTHY = {
    "flat": lambda s: 500,
    "a load": lambda s: 20 + 200 * min(s, 2),
    "a long load": lambda s: 20 + 200 * min(s, 3) + s,
    "a load, and a creep": lambda s: 20 + 100 * min(s, 0.5) + 10 * s,
    "one allocation": lambda s: 20 + s + 500 * (s > 2),
    "one allocation at the end": lambda s: 20 + s + 500 * (s > 3.8),
    "a cache that fills": lambda s: 20 + 1000 * (1 - math.exp(-s)),
    "a sawtooth": lambda s: 20 + 300 * (s % 0.7),
    "two long teeth": lambda s: 20 + 100 * (s % 2.01),
    "modest results": lambda s: 20 + 12 * s,
    "a small share": lambda s: 5000 + 30 * s,
}


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_found(tmp_path, name):
    (finding,) = growth_in(job_of(taking(LEAKS[name])), tmp_path)
    assert "keeps taking new memory" in finding["title"]
    assert (finding["function"]["name"], finding["cost_s"]) == ("work", 0)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_growth_is_no_finding(tmp_path, name):
    assert not growth_in(job_of(taking(HEALTHY[name])), tmp_path)


def test_a_slow_exit_does_not_hide_a_leak(tmp_path):
    assert growth_in(job_of(taking(lambda s: 20 + 50 * min(s, 3)), parts=[("main", 3000, 3000)]), tmp_path)


@pytest.mark.parametrize("function", ["_find_and_load", "_compile"])
def test_imports_and_compiling_are_no_leak(tmp_path, function):
    parts = (f"main;{function}", 3800, 3800), ("main;work", 200, 200)
    assert not growth_in(job_of(taking(LEAKS["steady"]), parts=parts), tmp_path)


def test_reading_a_mapped_file_is_no_leak_and_no_copy(tmp_path):
    assert not growth_in(job_of(taking(LEAKS["steady"]) | {ANONYMOUS: lambda s: 10}, forked=True), tmp_path)


def test_the_leaks_of_a_pool_add_up(tmp_path):
    (finding,) = growth_in(job_of(taking(lambda s: 10 + 6.5 * s), count=4, forked=True), tmp_path)
    assert len(finding["processes"]) == 4
    assert "104 MB in all" in finding["evidence"][2]


@pytest.mark.parametrize("size", [lambda s: 5 + 80 * s, lambda s: 325 - 320 * math.exp(-2 * s)])
def test_copy_on_write_is_told_from_a_leak(tmp_path, size):
    (finding,) = growth_in(job_of(copying(size), forked=True), tmp_path)
    assert "by copy-on-write: 320 MB" in finding["title"]


@pytest.mark.parametrize(
    ("sizes", "forked"),
    [
        (copying(lambda s: 5 + 2 * s), True),
        (copying(lambda s: 5 + s + 100 * (s > 2)), True),
        (copying(lambda s: 5 + 80 * s), False),
        (copying(lambda s: 5 + 80 * s) | {FAULTED: lambda s: 1}, True),
    ],
    ids=["a few MB", "one collection", "the parent of one that copies", "its parent writes"],
)
def test_other_changes_in_private_size_are_no_finding(tmp_path, sizes, forked):
    assert not growth_in(job_of(sizes, count=16, forked=forked), tmp_path)


def test_a_trace_with_only_the_resident_size_says_what_it_can(tmp_path):
    trace = job_of({RESIDENT: LEAKS["steady"]})
    (finding,) = growth_in(trace, tmp_path)
    assert "keeps growing in resident size" in finding["title"]
    found = trace.report(tmp_path)["roles"][0]["memory"]
    assert (found["resident_end_bytes"], found["private_end_bytes"]) == (120e6, None)


def test_a_role_shows_its_largest_process_before_it_frees_everything_at_exit(tmp_path):
    trace = job_of({}, count=2, parts=[("main", 3800, 3800)])
    trace.events += counters(1, taking(lambda s: 50))
    trace.events += counters(2, taking(lambda s: 10 + 10 * s + 60 * (s == 1) - 40 * (s > 3.8)))
    found = trace.report(tmp_path)["roles"][0]["memory"]
    assert [found[f"private_{when}_bytes"] for when in ("start", "end", "peak")] == [10e6, 48e6, 80e6]
    assert found["pid"] == 2


def finding_of_a_loop(folder, round_ms, reading_ms):
    """Each round ends with a tenth of its time in `keep`, whose line 9 allocates. Looks come at random."""
    job, chance, now_ms = Sampled(), random.Random(1), 0
    while now_ms < LIFE_MS:
        now_ms += (gap_ms := chance.randint(5, 15))
        is_keeping = (now_ms + chance.random() - 1) / round_ms % 1 > 0.9
        job.add("main:3;keep:9" if is_keeping else "main:2;crunch:6", gap_ms, gap_ms)

    def size(seconds):
        rounds, part = divmod(seconds * 1000 / round_ms, 1)
        return 20 + (rounds + max(part - 0.9, 0) * 10) * round_ms / 25

    path = job.save(folder / "t.json")
    data = json.loads(path.read_text())
    data["traceEvents"] += counters(PID, {ANONYMOUS: size}, reading_ms)
    path.write_text(json.dumps(data))
    with open_job([str(path)]) as opened:
        (finding,) = memory.find(opened)
    return finding


@pytest.mark.parametrize(("round_ms", "reading_ms"), [(15, 4), (50, 4), (500, 100)])
def test_the_function_that_allocates_is_blamed_and_not_the_one_that_takes_the_time(
    tmp_path, round_ms, reading_ms
):
    finding = finding_of_a_loop(tmp_path, round_ms, reading_ms)
    assert (finding.function.name, finding.hot_line.name, finding.hot_line.line) == ("keep", "keep", 9)


def test_functions_that_take_turns_too_fast_to_tell_are_both_named(tmp_path):
    finding = finding_of_a_loop(tmp_path, 1, 4)
    assert (finding.function.name, finding.hot_line) == ("main", None)
    assert finding.evidence[-1].endswith("makes it grow: crunch (train.py:1), keep (train.py:1)")


def test_a_real_child_that_copies_its_parents_pages(lab):
    lab.hang_s *= 2  # it waits for seven walks, which are rarer on a busy machine
    lab.record("""
        import glob, mmap, os, time
        from forksafe_prof._spool import layout
        PART = 16_000_000
        def private_bytes():
            paths = glob.glob(f"{os.environ['FSPROF_DIR']}/spools/*/{os.getpid()}-*.mem")
            rows = open(paths[0], "rb").read() if paths else b""
            whole = rows[: len(rows) - len(rows) % layout.MEMORY.size]
            return max((row[4] for row in layout.MEMORY.iter_unpack(whole)), default=0)
        data = mmap.mmap(-1, 6 * PART, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        if os.fork():
            os.wait()
        else:
            wait_for(private_bytes)
            for end in range(PART, len(data) + 1, PART):
                data[end - PART : end : 4000] = bytes(PART // 4000)
                wait_for(lambda: private_bytes() >= end)
                time.sleep(0.25)  # it has to last
    """)
    report = json.loads(lab.fsprof("report", "run.json", "--json").stdout)
    (finding,) = (each for each in report["findings"] if each["kind"] == "memory-growth")
    assert "copy-on-write" in finding["title"]
    (found,) = (role["memory"] for role in report["roles"] if role["role"] == finding["processes"][0]["role"])
    assert found["private_start_bytes"] < 16e6 < 96e6 <= found["private_peak_bytes"]
    assert found["private_peak_bytes"] <= found["proportional_peak_bytes"] <= found["resident_peak_bytes"]
    assert "\nMemory: private " in lab.fsprof("report", "run.json").stdout


@pytest.mark.parametrize(
    ("leak", "saves_ms", "count"),
    [(0, [3950], 0), (0, range(390, 4000, 400), 0), (40, range(390, 4000, 400), 1)],
)
def test_operators_that_wait_to_be_saved_are_no_leak_and_hide_none(tmp_path, leak, saves_ms, count):
    def size(s):
        return 20 + leak * s + 40 * (s - max((ms / 1000 for ms in saves_ms if ms < 1000 * s), default=0))

    trace = job_of(taking(size))
    for ms in saves_ms:
        trace.span(1, "fsprof: save operators", ms, 5)
    assert len(growth_in(trace, tmp_path)) == count
