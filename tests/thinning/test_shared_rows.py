"""Threads that come and go share rows in the trace."""

from collections import Counter
from itertools import chain, cycle, pairwise

import pytest

from forksafe_prof._spool import bodies, layout
from tests.report.made_up import report_of
from tests.thinning.samplers import Doing, Job, text

REQUESTS, EVERY_MS, LIFE_MS = 1200, 20, 50
END_MS = REQUESTS * EVERY_MS + 200
LONG, UNFINISHED = 300, 990  # requests that take half of the run, and whose span never ends


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    """Request N runs the function `workN`, in the span `spanN`. Thread ids are used again after 500."""

    def threads(now_ms):
        found = {"MainThread": Doing(("serve",))}
        for number in {LONG, *range(max(now_ms // EVERY_MS - 3, 0), min(now_ms // EVERY_MS + 1, REQUESTS))}:
            age_ms, life_ms = now_ms - number * EVERY_MS, 9000 if number == LONG else LIFE_MS
            name = f"Thread-{number} (request)"
            if 0 <= age_ms < life_ms:
                found[name] = Doing((f"work{number}",))
            if age_ms == 10:
                worker.append(0, layout.THREAD, worker._tids[name], text(name))
                begin = bodies.SPAN_BEGIN.pack(number, 0, 0, 0) + text(f"span{number}")
                worker.append(0, layout.SPAN_BEGIN, worker._tids[name], begin)
            if age_ms == life_ms - 10 and number != UNFINISHED:
                worker.append(0, layout.SPAN_END, worker._tids[name], bodies.U64.pack(number))
        return found

    job = Job(tmp_path_factory.mktemp("requests"))
    job.pids = chain([1000], cycle(range(2000, 2500)))
    worker = job.add(threads, anew_every_ms=3000)
    job.run_until(END_MS)
    return job.export()


def rows_of(trace, category, prefix):
    """The name of the row of each request."""
    names = {event["tid"]: event["args"]["name"] for event in trace.events if event["name"] == "thread_name"}
    slices = (event for event in trace.slices(category) if event["name"].startswith(prefix))
    return {int(event["name"].removeprefix(prefix)): names[event["tid"]] for event in slices}


def test_a_threads_spans_and_samples_share_rows_with_threads_that_ran_at_other_times(trace):
    spans, samples = rows_of(trace, "user_annotation", "span"), rows_of(trace, "python_sample", "work")
    assert len(spans) == REQUESTS
    shared = {number: row for number, row in spans.items() if "#" in row}
    assert len(shared) > 550 and set(shared.values()) == {f"Thread-* (request) #{n}" for n in (1, 2, 3)}
    assert {number: f"{row} samples" for number, row in shared.items()}.items() <= samples.items()
    for row in set(shared.values()):
        numbers = sorted(number for number in shared if shared[number] == row)
        assert all((after - before) * EVERY_MS > LIFE_MS for before, after in pairwise(numbers))
    sampled_ms = Counter()
    for event in trace.slices("python_sample"):
        sampled_ms[event["name"]] += event["dur"] / 1000
    assert {sampled_ms[f"work{number}"] for number in range(REQUESTS) if number != LONG} == {LIFE_MS}


def test_a_long_lived_thread_keeps_its_row(trace):
    spans = rows_of(trace, "user_annotation", "span")
    assert [number for number in (LONG - 1, LONG, UNFINISHED) if "#" in spans[number]] == [LONG - 1]


def test_the_report_counts_every_thread_on_a_shared_row(trace):
    shared = sum("#" in row for row in rows_of(trace, "python_sample", "work").values())
    own = {event["tid"] for event in trace.slices("python_sample")}
    (role,) = report_of(trace.path)["roles"]
    assert role["threads"] == len(own) - 3 + shared
