"""fsprof diff, on made-up traces whose true times are known. Times are milliseconds."""

import json
import random
from bisect import bisect_left
from itertools import accumulate, count

import pytest

from forksafe_prof._report.diff.comparison import compare
from forksafe_prof._report.loading import open_job
from tests.report.made_up import BACKWARD, MadeUp
from tests.support import ROOT

WHOLE = {"new": True, "returned": True, "cores": 2, "other_cpu_us": 0}
TIMED = {"returned": False}
TASK = "worker:1;task:2"
USUAL = {"parse": 30, "score": 20, "tidy": 10}


@pytest.fixture
def diff(tmp_path):
    numbers = count()

    def run(*traces):
        before, after = (str(trace.save(tmp_path / f"{next(numbers)}.json")) for trace in traces)
        with open_job([before]) as old, open_job([after]) as new:
            return compare(old, new)

    return run


def named(found, key="changes"):
    return [
        (change["name"], round(1000 * change["before_s"]), round(1000 * change["after_s"]))
        for change in found[key]
    ]


def sampled(parts, seed, period):
    """As the sampler would see them: what a look finds stands for the time since the look before."""
    chance, ends, now = random.Random(seed), list(accumulate(part[1] for part in parts)), 0
    while now < ends[-1]:
        look = min(now + round(period * chance.uniform(0.5, 1.5), 3), ends[-1])
        stack, _, wait = parts[bisect_left(ends, look)]
        yield stack, look - now, wait
        now = look


def pool(stages=USUAL, tasks=60, workers=2, script="job.py", first_pid=1, queued=0, seed=None, **more):
    """A stage is a stack, perhaps with `|wait`. Each also queues for a core `queued` times as long."""
    trace, period = MadeUp(), more.pop("period", 10)
    trace.file = f"/{first_pid}/{script}"
    parts = []
    for stage, length in stages.items():
        stack, _, wait = stage.partition("|")
        stack = ";".join([TASK, *(f"{name}:3" for name in stack.split(";"))])
        parts += [(stack, length, wait or "run")] + [(stack, queued * length, "core")] * bool(queued)
    parts *= tasks // workers
    length = sum(part[1] for part in parts)
    role = more.pop("role", "ForkPoolWorker")
    facts = more.pop("facts", WHOLE | {"other_cpu_us": 2000 * length * queued / (1 + queued)})
    trace.process(first_pid, script, **facts)
    trace.states(
        first_pid,
        (more.pop("parent", "main:1;Pool.map:2;ApplyResult.wait:3"), length, more.pop("wait", "lock")),
    )
    trace.states(first_pid, ("heartbeat:1", length, "sleep"), thread="beat")
    for number in range(1, workers + 1):
        pid = trace.process(first_pid + number, f"{role}-{number}", first_pid)
        trace.states(pid, *(parts if seed is None else sampled(parts, 10 * seed + number, period)))
    return trace


def test_the_function_is_named_and_not_its_callers_or_the_waits_that_follow(diff):
    found = diff(pool(), pool(USUAL | {"score": 24}))
    assert named(found) == [("score", 1200, 1440)]
    assert (found["per"], found["verdict"], found["before_s"], found["after_s"]) == (
        "run",
        "slower",
        1.8,
        1.92,
    )
    assert (found["changes"][0]["role"], found["changes"][0]["file"]) == ("ForkPoolWorker-*", "/1/job.py")


def test_the_parents_polling_is_a_wait(diff):
    polls = {"parent": "main:1", "wait": "sleep"}
    found = diff(pool(**polls), pool(USUAL | {"score": 40}, **polls))
    assert (named(found), named(found, "waits")) == ([("score", 1200, 2400)], [("main", 1800, 2400)])


def test_a_sleep_that_holds_the_job_up_is_the_functions_own(diff):
    before, after = (pool(USUAL | {"fetch|sleep": ms}) for ms in (20, 30))
    assert named(diff(before, after)) == [("fetch", 1200, 1800)]
    alone = [MadeUp(), MadeUp()]
    for trace, ms in zip(alone, (500, 900), strict=True):
        trace.states(trace.process(1, "job.py", **WHOLE), ("main:1;fetch:2", ms, "socket"))
    assert named(diff(*alone)) == [("fetch", 500, 900)]


def test_roles_and_functions_match_whatever_their_pids_counts_names_and_folders(diff):
    after = pool(USUAL | {"tidy": 5}, workers=4, script="after.py", first_pid=50, role="Cruncher")
    found = diff(pool(script="before.py"), after)
    assert named(found) == [("tidy", 600, 300)]
    assert (found["changes"][0]["file"], found["verdict"]) == ("/50/after.py", "faster")
    assert found["notes"] == ["Cruncher-*: 2 processes in BEFORE, and 4 in AFTER."]


def test_functions_of_one_name_stay_apart_by_the_ends_of_their_paths(diff):
    traces = [MadeUp(), MadeUp()]
    for trace, folder, lengths in zip(traces, ("/old", "/new"), ((400, 800), (400, 1200)), strict=True):
        trace.process(1, "job.py", **WHOLE)
        for start, package, length in zip((0, 400), "ab", lengths, strict=True):
            trace.file = f"{folder}/{package}/__init__.py"
            trace.states(1, ("load:1", length, "run"), start=start)
    found = diff(*traces)
    assert (named(found), found["changes"][0]["file"]) == ([("load", 800, 1200)], "/new/b/__init__.py")


def test_added_and_removed_functions_largest_first(diff):
    found = diff(pool(), pool({"parse": 30, "score": 20, "check": 15}))
    assert named(found) == [("check", 0, 900), ("tidy", 600, 0)]


def test_a_librarys_time_goes_to_its_caller_and_is_named_beside_it(diff):
    before, after = (pool(USUAL | {"score;Connection.send": ms}) for ms in (10, 20))
    (change,) = diff(before, after)["changes"]
    assert (change["name"], change["inside"]["name"]) == ("score", "Connection.send")


def test_a_small_change_in_a_library_is_not_hidden_by_its_large_caller(diff):
    before, after = (pool({"train": 100, "train;Tensor.backward": ms}) for ms in (5, 10))
    assert named(diff(before, after)) == [("Tensor.backward", 300, 600)]


@pytest.mark.parametrize(
    ("stack", "wait"), [("(torn stack):0", "other"), ("(torn stack):0;mapstar:3", "run")]
)
def test_a_torn_stack_is_no_new_function(diff, stack, wait):
    def torn(trace):
        for event in trace.states(1, (stack, 300, wait), thread="ending").events:
            event["args"] |= {"line": 0} if event["name"] == "(torn stack)" else {}
        return trace

    assert not diff(pool(), torn(pool()))["changes"]


def test_a_busier_machine_is_no_change(diff):
    found = diff(pool(), pool(queued=1))
    assert (found["verdict"], found["changes"], found["waits"], found["after_s"]) == ("same", [], [], 3.6)
    assert "0% of the cores' time in BEFORE, and 50% in AFTER" in found["notes"][0]
    assert named(diff(pool(), pool(USUAL | {"score": 26}, queued=1))) == [("score", 1200, 1560)]


def test_a_machine_that_is_a_little_slower_is_no_change(diff):
    assert not diff(pool(), pool({name: 1.1 * ms for name, ms in USUAL.items()}))["changes"]


def test_functions_that_all_changed_alike_are_said_to_have(diff):
    found = diff(pool(), pool(tasks=120))
    assert [name for name, *_ in named(found)] == list(USUAL)
    assert "all changed alike, by +100%" in found["notes"][0]


@pytest.mark.parametrize(("scale", "period"), [(1, 10), (0.02, 10), (1, 100)])
def test_sampling_noise_is_no_change(diff, scale, period):
    stages = {name: scale * ms for name, ms in USUAL.items()}
    traces = [pool(stages, round(80 / scale), seed=seed, period=period) for seed in range(10)]
    assert sum(bool(diff(*traces[n : n + 2])["changes"]) for n in range(9)) <= 1


def test_a_fifth_more_is_found_in_samples(diff):
    found = (diff(pool(tasks=80, seed=n), pool(USUAL | {"score": 24}, 80, seed=-1 - n)) for n in range(10))
    assert sum([name for name, *_ in named(it)[:1]] == ["score"] for it in found) >= 9


def test_an_import_must_change_by_much(diff):
    def importing(ms):
        trace = MadeUp()
        trace.process(1, "job.py", **WHOLE)
        return trace.states(1, ("main:1;_find_and_load:2", ms, "disk"), ("main:2", 500, "run"))

    same = diff(importing(1000), importing(1400))
    assert (same["changes"], same["verdict"]) == ([], "same")
    assert named(diff(importing(1000), importing(3000))) == [("import (finding and loading)", 1000, 3000)]


@pytest.mark.parametrize("facts", [TIMED, {"end_us": 2_000_000}, WHOLE | {"collectors": {"flight": "ok"}}])
def test_a_timed_captures_length_says_nothing(diff, facts):
    same = diff(pool(facts=facts), pool(tasks=180, queued=1, facts=facts))
    assert (same["per"], same["verdict"], same["changes"]) == ("second", "unknown", [])
    found = diff(pool(facts=facts), pool(USUAL | {"score": 40}, 180, facts=facts))
    assert named(found) == [("score", 667, 1000)]


def training(steps=20, denoise=40, workers=2, kernel=20, warm_up=0, ahead=4, setup=100, backward=30):
    trace = MadeUp()
    trace.process(1, "train.py", **WHOLE)
    fetch = [
        (f"_MapDatasetFetcher.fetch;{name}", ms, ms) for name, ms in (("denoise", denoise), ("flip", 20))
    ]
    data = [("main;_BaseDataLoaderIter.__next__;SimpleQueue.get", denoise / 4, 0)] if workers else fetch
    start = trace.stacks(1, 0, ("main;setup", setup, setup))
    for number in range(steps):
        extra = warm_up * (number == 0)
        loaded = trace.stacks(1, start, *data)
        end = trace.stacks(1, loaded, (f"train;{BACKWARD}", backward + extra, backward + extra))
        trace.span(1, f"ProfilerStep#{number}", start, end - start, tid=2 * 10**7)
        for name in ("wait for batch", "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"):
            trace.span(1, name, start, loaded - start)
        trace.slice(1, "cpu_op", "aten::mm", loaded, backward - 10)
        trace.slice(1, "cpu_op", "aten::relu", loaded + backward - 10, 10)
        trace.slice(9, "kernel", "sgemm", loaded, kernel, device=0)
        trace.slice(1, "cuda_runtime", "cudaLaunchKernel", loaded, 0.01, correlation=number)
        start = end
    for pid in range(2, 2 + workers):
        trace.process(pid, f"loader {pid - 2}", 1)
        now = trace.stacks(pid, 0, ("SimpleQueue.get", 1, 0))
        for _ in range((steps + ahead) // workers):
            trace.span(pid, "produce batch", now, denoise + 20)
            now = trace.stacks(pid, now, *fetch)
        trace.stacks(pid, now, ("SimpleQueue.get", 1, 0))
    return trace


def test_a_slower_transform_is_named_for_one_step(diff):
    found = diff(training(20), training(40, denoise=60, workers=4))
    assert (found["per"], found["before_s"], found["after_s"]) == ("step", 0.04, 0.045)
    assert (named(found), found["changes"][0]["role"]) == ([("denoise", 40, 60)], "loader *")
    assert [times for _, *times in named(found, "phases")] == [[10, 15]]


def test_spans_divide_the_steps_only_if_both_runs_have_them(diff):
    def with_spans(trace):
        for step in [event for event in trace.events if event["name"].startswith("ProfilerStep#")]:
            trace.span(1, "learn", step["ts"] / 1000 + 10, step["dur"] / 1000 - 10)
        return trace

    slower = with_spans(training(backward=50))
    assert named(diff(with_spans(training()), slower), "phases") == [("learn", 30, 50)]
    assert named(diff(training(), slower), "phases") == [("backward", 30, 50)]


def test_step_counts_and_warm_up_change_nothing(diff):
    found = diff(training(6, warm_up=500), training(40, warm_up=500))
    assert (found["verdict"], found["changes"], found["runs_are_comparable"]) == ("same", [], False)
    assert found["before_s"] == found["after_s"] == 0.04


def test_work_that_moved_to_workers_is_one_change(diff):
    found = diff(training(workers=0), training())
    assert named(found) == [("denoise", 40, 0), ("flip", 20, 0)]
    assert {change["moved"] for change in found["changes"]} == {"loader *"}


def test_kernels_and_operators(diff):
    assert named(diff(training(), training(kernel=25))) == [("sgemm", 20, 25)]
    changes = diff(training(), training(backward=50))["changes"]
    assert {(it["kind"], it["name"]) for it in changes} == {("function", "train"), ("operator", "aten::mm")}


def test_a_change_outside_the_steps(diff):
    found = diff(training(), training(setup=900))
    assert (found["changes"], named(found, "outside_steps")) == ([], [("setup", 100, 900)])


def kineto(path, lengths, start=0, rank=None):
    """A step for each length of `aten::mm`."""
    trace = MadeUp()
    for number, length in enumerate(lengths):
        trace.span(7, f"ProfilerStep#{number}", start, length + 50)
        trace.slice(7, "cpu_op", "aten::mm", start, length)
        trace.slice(7, "cpu_op", "aten::add", start + length, 50)
        start += length + 50
    about = {} if rank is None else {"distributedInfo": {"rank": rank}}
    path.write_text(json.dumps({"traceEvents": trace.events, "host_name": "h"} | about))
    return path


def test_in_kinetos_traces_uneven_steps_are_the_noise(lab):
    def changes(*lengths):
        files = (kineto(lab.folder / f"{n}.json", it) for n, it in enumerate(lengths))
        found = json.loads(lab.fsprof("diff", *files, "--json").stdout)
        return found["verdict"], named(found)

    assert changes([50, 51, 49, 50], [80, 81, 79, 80]) == ("slower", [("aten::mm", 50, 80)])
    assert changes([50, 10, 90, 50], [80, 20, 140, 80]) == ("same", [])


def test_fail_over(lab):
    def run(before, after, limit, code):
        files = before.save(lab.folder / "a.json"), after.save(lab.folder / "b.json")
        return lab.fsprof("diff", *files, "--fail-over", limit, code=code)

    slower = pool(USUAL | {"sco\x1bre": 12})
    failed = run(pool(), slower, "19%", 3)
    assert "Run: 1.8 s -> 2.16 s (+20%), slower" in failed.stdout and "sco\\x1bre (job.py:1)" in failed.stdout
    assert "the run is 20.0% slower, which is over 19%" in failed.stderr
    run(pool(), slower, "20%", 0)
    run(training(), training(40), "10%", 0)
    assert "the step is" in run(training(40), training(backward=50), "10%", 3).stderr
    assert "the run is" in run(training(), training(setup=900), "10%", 3).stderr
    assert "timed capture" in run(pool(facts=TIMED), slower, "10%", 1).stderr
    assert "not a percentage" in run(pool(), slower, "0.1", 2).stderr


def test_a_trace_with_nothing_in_it_is_refused(lab):
    files = pool().save(lab.folder / "a.json"), MadeUp().save(lab.folder / "empty.json")
    assert "empty.json: no process recorded anything" in lab.fsprof("diff", *files, code=1).stderr


@pytest.mark.parametrize("path", sorted((ROOT / "tests/samples").glob("trace-*")), ids=lambda path: path.name)
def test_stored_traces(path):
    with open_job([str(path)]) as job, open_job([str(ROOT / "tests/samples/trace-v1.json")]) as other:
        assert not compare(job, job)["changes"]
        assert compare(job, other)["after_s"] > 0


def part(lab, name, pid, role, start, capture=None, **facts):
    trace = MadeUp()
    times = {"start_us": 1000 * start, "end_us": 1000 * (start + 100)}
    trace.stacks(trace.process(pid, role, os_pid=pid, **times, **facts), start, ("main", 100, 100))
    top = json.loads(trace.save(lab.folder / name).read_text())
    (lab.folder / name).write_text(json.dumps({"trace_id": capture or name, "host_name": "h"} | top))


@pytest.mark.parametrize(
    ("first", "second", "are_two_runs"),
    [
        ({"role": "before.py", "job": "a"}, {"role": "after.py", "job": "b"}, True),
        ({"role": "job.py", "job": "a"}, {"role": "job.py", "job": "a"}, True),
        ({"role": "rank 0"}, {"role": "rank 0"}, True),
        ({"role": "rank 0"}, {"role": "rank 1"}, False),
        ({"role": "job.py"}, {"role": "job.py", "start": 50}, False),
        ({"role": "a.py", "capture": "c"}, {"role": "b.py", "capture": "c"}, False),
        ({"role": "loader 0", "job": "a"}, {"role": "loader 0", "job": "a"}, False),
    ],
)
def test_report_and_merge_point_two_runs_to_diff(lab, first, second, are_two_runs):
    part(lab, "a.json", 1, start=0, **first)
    part(lab, "b.json", 2, **{"start": 5000} | second)
    for command in (["report"], ["merge", "-o", "all.json"]):
        notes = json.loads(lab.fsprof(*command, "a.json", "b.json", "--json").stdout)["notes"]
        assert any("`fsprof diff a.json b.json`" in note for note in notes) == are_two_runs


def test_the_report_of_two_runs_begins_by_saying_so(lab):
    files = (kineto(lab.folder / f"{start}.json", [50], start) for start in (0, 5000))
    first, *rest = lab.fsprof("report", *files).stdout.splitlines()
    assert "one begins 4.9 s after another ends" in first and "2 files: 5.1 s, 2 processes" in rest
