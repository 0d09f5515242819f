"""Traces with very many threads, spans or processes."""

import json
import random
import tracemalloc

import pytest

from forksafe_prof import FsprofError
from forksafe_prof._report import contents, model, page
from forksafe_prof._report.loading import open_job
from tests.report.made_up import MadeUp, report_of

AT_ONCE = 4


@pytest.fixture
def low_limits(monkeypatch):
    def lower():
        monkeypatch.setattr(contents, "_CROWD", 100)
        monkeypatch.setattr(contents, "MOST_TRACKS", 200)

    return lower


def server(requests, name="Thread-{} (serve)", ids=10**6, has_samples=True):
    """A thread for each request, of which four run at a time. Thread ids are used again after `ids`."""
    trace = MadeUp()
    trace.process(1, "server.py")
    if has_samples:
        trace.states(1, ("main:1;socket.accept:2", 10 * requests + 30, "socket"))
        trace.states(1, ("flush:4", 10 * requests, "run"), thread="flusher-1")
    for number in range(requests):
        thread, start, tid = name.format(number % ids), 10 * number, 100 + number % ids
        trace.name_row(1, tid, thread)
        trace.span(1, "request", start, 38, tid=tid)
        trace.span(1, "query", start + 1, 20, tid=tid)
        if has_samples:
            trace._rows[1, thread] = 4 * 10**7 + tid
            trace.states(
                1, ("serve:1;query:7", 30, "socket"), ("serve:2", 8, "run"), thread=thread, start=start
            )
            trace.name_row(1, 5 * 10**7 + tid, "blas native")
            trace.slice(1, "native_state", "running", start, 15, 5 * 10**7 + tid, cpu_us=2000, wait="core")
    return trace


@pytest.mark.parametrize(
    ("name", "ids", "family"),
    [
        ("Thread-{} (serve)", 10**6, "Thread-* (serve)"),
        ("Thread-{} (serve)", 97, "Thread-* (serve)"),
        ("worker", 10**6, "worker"),
        ("job 7f{:06x}-beef-0a1b", 10**6, "job *"),
    ],
)
def test_threads_that_come_and_go_are_folded_with_all_their_time(tmp_path, low_limits, name, ids, family):
    path = server(300, name, ids).save(tmp_path / "t.json")
    wanted = report_of(path)
    low_limits()
    found = report_of(path, held_rows=500)
    assert found["roles"] == wanted["roles"] and found["roles"][0]["threads"] == 2 + min(ids, 300)
    assert found["roles"][0]["native_threads"] == [{"name": "blas", "count": min(ids, 300), "running_s": 0.6}]
    assert [(it["kind"], it["cost_s"]) for it in found["findings"]] == [
        (it["kind"], pytest.approx(it["cost_s"], rel=0.02)) for it in wanted["findings"]
    ]
    with open_job([str(path)]) as job:
        names = [thread.name for thread in job.processes[0].threads]
    assert names == ["MainThread", "flusher-1", *[family] * AT_ONCE]


def test_threads_that_have_only_spans_are_folded_too(tmp_path, low_limits):
    low_limits()
    (role,) = server(300, has_samples=False).report(tmp_path)["roles"]
    assert role["threads"] == 300
    assert {row["name"]: row["self"]["running_s"] for row in role["by_self"]} == {"query": 6, "request": 5.4}


def test_a_folded_threads_tracks_stay_together(tmp_path, low_limits):
    """Or its calls to a GPU would be taken for those of autograd's threads, which have no samples."""
    trace = server(300)
    for number in range(300):
        trace.slice(
            1, "cuda_runtime", "cudaLaunchKernel", 10 * number + 31, 1, 100 + number, correlation=number
        )
        trace.slice(9, "kernel", "gemm", 10 * number + 33, 5, correlation=number, device=0)
    wanted = trace.report(tmp_path)["gpus"]
    low_limits()
    assert trace.report(tmp_path)["gpus"] == wanted and "serve" in str(wanted)


def test_threads_whose_names_have_nothing_in_common_are_folded_past_a_limit(
    tmp_path, low_limits, monkeypatch
):
    trace, chance = MadeUp(), random.Random(1)
    trace.states(trace.process(1, "server.py"), ("main:1", 3000, "run"))
    for number in range(300):
        name = "".join(chance.choices("ABCGHJK", k=12))
        trace.states(1, ("serve:1", 10, "run"), thread=name, start=10 * number)
    low_limits()
    monkeypatch.setattr("forksafe_prof._report.folding._MOST_FAMILIES", 10)
    with open_job([str(trace.save(tmp_path / "t.json"))]) as job:
        first, *_, last = job.processes[0].threads
        assert (first.name, last.name, last.count) == ("MainThread", "other threads", 291)


def test_too_many_threads_at_one_time_are_refused_with_the_limit(tmp_path, low_limits):
    trace = MadeUp()
    for number in range(300):
        trace.span(1, "request", 0, 10, tid=100 + number)
    low_limits()
    with pytest.raises(FsprofError, match="over 200 processes and rows of threads"):
        trace.report(tmp_path)


def test_memory_does_not_grow_with_the_threads(tmp_path, low_limits):
    def peak(requests):
        path = server(requests).save(tmp_path / "t.json")
        tracemalloc.start()
        try:
            assert report_of(path, held_rows=2000)["roles"][0]["threads"] == requests + 2
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    low_limits()
    assert peak(1400) < 1.4 * peak(500)


@pytest.mark.parametrize("held_rows", [50, 10**6])
def test_spans_are_the_same_as_totals_and_as_rows(tmp_path, held_rows):
    chance, trace, wanted = random.Random(2), MadeUp(), []
    trace.states(trace.process(1, "a.py"), ("main:1", 5, "run"))
    for _ in range(3000):
        name, start, length = chance.choice("abc"), chance.randrange(10**12), chance.randrange(10**7)
        event = {"ph": "X", "cat": "user_annotation", "name": name, "pid": 1, "tid": 1}
        trace.events.append(event | {"ts": start / 1000, "dur": length / 1000})
        wanted.append((start, start + length, name))
    path = trace.save(tmp_path / "t.json")
    spans = report_of(path, held_rows=held_rows)["roles"][0]["spans"]
    for row in spans:
        lengths = [end - start for start, end, name in wanted if name == row["name"]]
        assert (row["count"], row["time_s"]) == (len(lengths), sum(lengths) / 1e9)
    with open_job([str(path)], held_rows=held_rows) as job:
        rows = job.processes[0].rows(model.SPANS)
        assert len(spans) == 3 and len(rows) == 3000 and job.end_ns == max(row[1] for row in wanted)
        assert [(*row[:2], job.stacks.functions[row[2]].name) for row in rows] == sorted(wanted)
        assert len(rows) == 3000


def test_the_page_of_many_short_lived_workers_has_one_role_and_few_rows(tmp_path, monkeypatch):
    trace = MadeUp()
    trace.states(trace.process(1, "pool.py"), ("main:1;Pool.map:2", 3000, "lock"))
    for number in range(300):
        pid = trace.process(2 + number, f"ForkPoolWorker-{number}", 1)
        trace.states(pid, ("worker:1;task:2", 10, "run"), start=10 * number)
    monkeypatch.setattr(page, "MOST_PROCESSES", 20)
    with open_job([str(trace.save(tmp_path / "t.json"))]) as job:
        text = page.make_page(job).decode()
    data = json.loads(text.partition('type="application/json">')[2].partition("</script>")[0])
    assert (len(data["processes"]), data["left_out"], len(data["flames"])) == (20, 281, 2)
