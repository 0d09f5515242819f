"""Older samples become coarse, and still tell the truth."""

import os
import random
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest

from forksafe_prof._report.loading import open_job
from forksafe_prof._report.report import make_report
from forksafe_prof._spool import layout
from forksafe_prof._thinning import history, rounds, totals
from forksafe_prof._thinning.moments import SHORTEST_PERIOD_NS, Cells
from tests.thinning.samplers import MS, Doing, Job, text


def busy(seed, leaves=9):
    chance = random.Random(seed)

    def threads(ms):
        stack = "main", f"caller{chance.randrange(5)}", f"leaf{int(leaves * chance.random() ** 2)}"
        return {"MainThread": Doing(stack, chance.choice(["core", "core", "pipe"]))}

    return threads


def truth_of(*workers):
    found = Counter()
    for worker in workers:
        for (_, stack, wait), ms in worker.truth.items():
            found[stack, wait] += ms
    return found


def size_of(job):
    return sum(file.stat().st_size for file in os.scandir(job.path))


@pytest.mark.parametrize("anew_every_ms", [0, 3000])
def test_totals_are_exact_after_many_rounds_and_the_end_is_whole(tmp_path, anew_every_ms):
    job = Job(tmp_path)
    workers = [job.add(busy(seed), anew_every_ms=anew_every_ms) for seed in range(3)]
    job.run_and_thin(60_000, states=600)
    assert job.capture.used_bytes() == size_of(job) < 300_000  # every sample would take 1.4 MB
    trace = job.export()
    for worker in workers:
        assert trace.totals_ms(worker.pid) == truth_of(worker)
        coarse, states = trace.coarse(worker.pid), trace.slices("python_state", worker.pid)
        assert coarse["ts"] == 0 and 50e6 < coarse["dur"] <= 55.01e6
        assert coarse["args"]["period_us"] == rounds.state_of(job.capture).period_ns / 1000 == 320_000
        assert states[0]["ts"] == 0 and all(a["ts"] + a["dur"] == b["ts"] for a, b in pairwise(states))
        assert sum(state["ts"] >= 55e6 for state in states) > 450
    assert 300 <= sum(state["ts"] < 55e6 for state in trace.slices("python_state")) <= 900
    assert [process["reason"] for process in trace.data["fsprof"]["processes"]] == [""] * 3
    assert all(("args" in frame) == (frame["dur"] >= 640_000) for frame in trace.slices("python_sample"))
    assert "one sample in 320 ms" in trace.data["fsprof"]["hosts"][0]["reason"]


def test_an_idle_worker_that_ended_lately_keeps_its_last_minute(tmp_path):
    job = Job(tmp_path)
    idle = job.add(lambda ms: {"MainThread": Doing(("read",), "pipe")}, end_ms=29_000)
    job.add(busy(0))
    job.run_until(30_000)
    job.thin(states=100)
    trace = job.export()
    assert not trace.coarse(idle.pid)
    assert "its first 25.0 s" in trace.data["fsprof"]["hosts"][0]["reason"]


def test_a_worker_that_is_thinned_before_its_first_sample_keeps_its_start(tmp_path):
    job = Job(tmp_path)
    job.add(busy(0))
    late = job.add(busy(1), start_ms=10_000)
    late.append(3, layout.PROCESS, 0, bytes(4))
    late.now_ms += 20
    job.run_until(20_000)
    job.thin(whole_ms=9990, states=100)
    job.run_and_thin(30_000, states=100)
    trace = job.export()
    assert trace.coarse(late.pid)["ts"] == trace.slices("fsprof", late.pid)[0]["ts"] == 10e6


def test_a_capture_within_its_allowance_is_left_alone(tmp_path):
    job = Job(tmp_path)
    job.add(busy(0))
    job.run_until(30_000)
    before = {path: path.read_bytes() for path in Path(job.path).iterdir()}
    job.thin()
    assert {path: path.read_bytes() for path in Path(job.path).iterdir()} == before
    assert job.export().data["fsprof"]["hosts"][0]["reason"] == ""


def test_workers_that_take_turns_still_do_in_coarse_samples(tmp_path):
    """Their loop's length divides the period, which would catch evenly spaced moments out."""
    job = Job(tmp_path)
    first, second = (
        job.add(lambda ms, turn=turn: {"MainThread": Doing(("work",) if turn(ms % 40) else ("wait",))})
        for turn in (lambda ms: ms < 10, lambda ms: ms >= 10)
    )
    job.run_and_thin(100_000, states=1000)
    trace = job.export()
    period_us = int(trace.coarse(first.pid)["args"]["period_us"])
    assert period_us >= 80_000

    def works(worker):
        found = (e for e in trace.slices("python_sample", worker.pid) if e["name"] == "work")
        times = (t for e in found for t in range(int(e["ts"]), int(e["ts"] + e["dur"]), 10_000))
        return {time for time in times if time < 90e6}

    assert not works(first) & works(second)
    assert len(works(first)) + len(works(second)) == 9000
    assert len(works(first)) / 9000 == pytest.approx(0.25, abs=0.05)


def test_a_thread_that_wakes_between_moments_does_not_look_hung(tmp_path):
    def threads(ms):
        fed = Doing(("handle",)) if ms % 1000 == 0 else Doing(("get",), "lock")
        return {"MainThread": Doing(("stuck",), "lock"), "fed": fed}

    job = Job(tmp_path)
    worker = job.add(threads, anew_every_ms=4000)
    job.add(busy(0))
    job.run_and_thin(100_000, states=30)
    trace = job.export()
    stacks, coarse = trace.stacks(worker.pid), trace.coarse(worker.pid)
    old = [state for state in trace.slices("python_state", worker.pid) if state["ts"] < coarse["dur"]]
    (stuck,) = (state for state in old if stacks[state["args"]["stack"]] == ("stuck",))
    fed = [state for state in old if stacks[state["args"]["stack"]] == ("get",)][-1]
    assert "woke_us" not in stuck["args"]
    assert fed["ts"] + fed["args"]["woke_us"] >= coarse["dur"] - 2 * coarse["args"]["period_us"]


@pytest.mark.parametrize("wake_ms", [23_980, 24_980])
def test_a_wake_after_the_last_moment_is_still_noted(tmp_path, wake_ms):
    job = Job(tmp_path)
    worker = job.add(lambda ms: {"MainThread": Doing(("get",), "lock", has_woken=ms == wake_ms)})
    job.add(lambda ms: {"MainThread": Doing((f"step{ms % 20}",))})
    for now_ms in range(1000, 30_001, 1000):  # only a segment that its writer has left is thinned
        job.run_until(now_ms)
        worker.append(3, layout.THREAD, worker.pid, text("MainThread") + bytes(20_000))
    job.thin(states=10)
    (state,) = job.export().slices("python_state", worker.pid)
    assert 0 <= state["args"]["woke_us"] / 1000 - wake_ms <= 20


def test_a_live_worker_that_was_idle_until_lately_is_not_coarse_until_then(tmp_path):
    job, work = Job(tmp_path), busy(0)
    worker = job.add(
        lambda ms: {"MainThread": Doing(("read",), "pipe")} if 20_000 < ms < 27_000 else work(ms)
    )
    job.run_until(30_000)
    job.thin(states=100)
    assert job.export().coarse(worker.pid)["dur"] <= 25e6


def test_a_gap_in_the_samples_is_still_told_after_many_rounds(tmp_path):
    job = Job(tmp_path)
    worker = job.add(busy(0), anew_every_ms=4000)
    job.run_until(1000)
    worker.now_ms = 4000
    job.run_and_thin(40_000, states=100)
    assert job.export().data["fsprof"]["processes"][0]["reason"].startswith("no samples for 3.0 s")


def test_of_rare_stacks_none_gains_on_average():
    nodes = [(0, number // 2, 1) for number in range(2000)]
    rows = {(number, 0, 0): [1 + 8 * (number % 2), 0, 0] for number in range(2000)}
    totals.limit([rows], 1000, nodes)
    assert len(rows) <= 1000
    assert sum(sums[0] for key, sums in rows.items() if key[0] % 2) == pytest.approx(9000, abs=500)


def test_with_too_many_stacks_waits_stay_exact_and_self_times_within_half_a_point(tmp_path):
    job = Job(tmp_path)
    worker = job.add(busy(0, leaves=600))
    job.run_and_thin(200_000, every_ms=20_000, states=100, totals=1500)
    trace, truth = job.export(), truth_of(worker)
    found = trace.totals_ms(worker.pid)
    assert len(found) < 2000 < 4000 < len(truth)
    for key, most_ms in ((lambda stack, wait: wait, 0.01), (lambda stack, wait: stack[2], 1000)):
        errors = Counter()
        for row in truth.keys() | found.keys():
            errors[key(*row)] += found[row] - truth[row]
        assert max(map(abs, errors.values())) <= most_ms
    # With so few rows left, chance alone moves a caller's share by about a point.
    for caller in {stack[1] for stack, _ in truth}:
        assert abs(sum(found[row] - truth[row] for row in truth if row[0][1] == caller)) < 4000


def test_the_report_has_the_shares_of_every_sample(tmp_path):
    job = Job(tmp_path)
    worker = job.add(busy(0))
    job.run_and_thin(60_000, states=20)
    with open_job([job.export().path]) as loaded:
        (role,) = make_report(loaded)["roles"]
    truth = Counter()
    for (stack, wait), ms in truth_of(worker).items():
        truth[stack[-1], "running_s" if wait == "core" else "waiting_s"] += ms / 1000
    found = {
        (row["name"], key): row["self"][key] for row in role["by_self"] for key in ("running_s", "waiting_s")
    }
    assert found == pytest.approx(truth, abs=0.001)


def test_threads_that_came_and_went_share_rows(tmp_path):
    def threads(ms):
        requests = {f"Thread-{ms // 30 + n} (request)": Doing(("request",)) for n in range(2)}
        return {
            "MainThread": Doing(("serve",), "socket"),
            "Thread-0 (beat)": Doing(("beat",), "sleep"),
        } | requests

    job = Job(tmp_path)
    worker = job.add(threads)
    job.run_and_thin(60_000, whole_ms=1000, states=1000)
    trace = job.export()
    assert trace.totals_ms(worker.pid) == truth_of(worker)
    names = {e["tid"]: e["args"]["name"] for e in trace.events if e["name"] == "thread_name"}
    old = {names[state["tid"]] for state in trace.slices("python_state") if state["ts"] < 50e6}
    assert old == {"MainThread samples", "Thread-0 (beat) samples", "Thread-* (request) samples"}
    requests = (e for e in trace.slices("python_sample") if e["name"] == "request")
    assert sum(request["dur"] for request in requests) == pytest.approx(120e6, rel=0.01)
    with open_job([trace.path]) as loaded:
        assert make_report(loaded)["roles"][0]["threads"] == len({name for name, _, _ in worker.truth})
    assert len(names) < 250  # of 2,000 threads


def test_a_round_that_is_killed_before_it_deletes_leaves_nothing_twice(tmp_path, monkeypatch):
    job = Job(tmp_path)
    worker = job.add(busy(0))
    with monkeypatch.context() as patch:
        patch.setattr(history, "remove", lambda capture, files: None)
        patch.setattr(rounds, "remove", lambda capture, files: None)
        job.run_and_thin(30_000, states=100)
    assert Path(job.path, f"{worker.id}-3-0.seg").exists()
    assert job.export().totals_ms(worker.pid) == truth_of(worker)
    job.thin(states=100)
    assert not Path(job.path, f"{worker.id}-3-0.seg").exists()
    trace = job.export()
    assert trace.totals_ms(worker.pid) == truth_of(worker)
    assert "missing" not in trace.data["fsprof"]["hosts"][0]["reason"]


def test_a_deleted_thinned_segment_is_noticed(tmp_path):
    job = Job(tmp_path)
    worker = job.add(busy(0))
    job.run_and_thin(30_000, states=100)
    os.unlink(f"{job.path}/{worker.id}-3-{layout.THINNED_SEQUENCE}.seg")
    assert "1 of the spool's files were deleted" in job.export().data["fsprof"]["hosts"][0]["reason"]


def test_damage_costs_only_its_own_worker_and_is_still_reported(tmp_path):
    job = Job(tmp_path)
    bad_record, bad_file, sound = (job.add(busy(seed)) for seed in range(3))
    job.run_until(1000)
    bad_record.append(3, layout.STATE, bad_record.pid, b"short")
    job.run_until(30_000)
    os.truncate(f"{job.path}/{bad_file.id}-3-2.seg", 10_000)
    job.run_and_thin(40_000, states=100)
    trace = job.export()
    reasons = {process["pid"]: process["reason"] for process in trace.data["fsprof"]["processes"]}
    assert reasons[bad_record.pid] == "1 records could not be read"
    assert "is cut short" in reasons[bad_file.pid]
    assert trace.coarse(sound.pid) and trace.totals_ms(bad_record.pid) == truth_of(bad_record)


def test_a_spool_that_is_filling_up_keeps_less_than_a_minute_whole(tmp_path):
    job = Job(tmp_path, max_bytes=1_000_000)
    workers = [job.add(busy(seed)) for seed in range(4)]
    for now_ms in range(2000, 50_001, 2000):
        job.run_until(now_ms)
        assert size_of(job) < 700_000
        job.thin(whole_ms=60_000)
    trace = job.export()
    for worker in workers:
        assert trace.totals_ms(worker.pid) == truth_of(worker)
        assert trace.coarse(worker.pid)["dur"] < 49e6


def test_a_coarser_moment_is_one_of_the_finer_ones_on_any_host():
    here, there = Cells(8 * SHORTEST_PERIOD_NS, 10**18), Cells(16 * SHORTEST_PERIOD_NS, 10**18 + 12_345)
    for time_ns in range(0, 20_000 * MS, 333 * MS):
        moment_ns = there.next_from(time_ns)[0] + 12_345
        assert here.next_from(moment_ns)[0] == moment_ns
