"""A thread that a timer feeds, and a hung one beside a heartbeat, are both found waiting by every sample."""

import pytest

from tests.report.test_critical_path import JOIN, LOOP, MAP, first, found, job, thread, worker

GET, START = "drain:5;Queue.get:1", ("main:1", 4, "run")
TIMERS = [("beat:30", 4004, "sleep"), ("beat:30;Event.wait:1", 4004, "lock")]
AWAIT = f"{LOOP};(await):0"


def kind_of(trace, folder):
    return first(trace, folder)["kind"]


@pytest.mark.parametrize("timer", TIMERS)
@pytest.mark.parametrize(
    ("waits", "facts", "kind"),
    [
        ([START, (GET, 4000, "lock")], {"returned": False}, "hang"),
        ([START, (GET, 4000, "lock", {"woke_us": 500_000})], {"returned": False}, "hang"),
        ([START, (GET, 4000, "lock", {"woke_us": 3_500_000})], {"returned": False}, "hot-spot"),
        ([START, (GET, 4000, "lock")], {"returned": True}, "hot-spot"),
        ([START, (GET, 4000, "lock")], {}, "hot-spot"),  # a trace that cannot tell
        ([(GET, 200, "lock"), START, (GET, 3800, "lock")], {"returned": False}, "hot-spot"),
        ([START, (GET, 1500, "lock"), START, (GET, 2496, "lock")], {"returned": False}, "hot-spot"),
    ],
)
def test_beside_a_timer_a_wait_is_a_hang_only_if_it_began_and_was_never_broken_or_ended(
    tmp_path, timer, waits, facts, kind
):
    finding = first(thread(job(*waits, **facts), "Thread-1", timer), tmp_path)
    assert finding["kind"] == kind
    assert kind != "hang" or finding["function"]["name"] == "drain"


@pytest.mark.parametrize(("line", "kind"), [("stop.wait()", "hang"), ("stop.wait(60)", "hot-spot")])
def test_a_join_of_a_thread_that_waits_with_a_timeout_is_no_hang(tmp_path, line, kind):
    trace = job(returned=False)
    trace.source(tmp_path / "job.py", {30: line})
    trace.states(1, START, (JOIN, 4000, "lock"))
    assert kind_of(thread(trace, "Thread-1", ("poll:30;Event.wait:1", 4004, "lock")), tmp_path) == kind


def test_a_heartbeat_cannot_answer_a_pool(tmp_path):
    trace = thread(job(START, (MAP, 4000, "lock"), returned=True), "Thread-1", TIMERS[0])
    worker(trace, 2, ("SimpleQueue.get:1", 4004, "pipe"))
    assert first(trace, tmp_path)["title"].endswith("no thread has work but to sleep in beat")


def test_a_pools_only_worker_that_sleeps_is_no_heartbeat(tmp_path):
    trace = worker(job(START, (MAP, 4000, "lock"), returned=False), 2, ("fetch:9", 4004, "sleep"))
    assert found(trace, tmp_path) == [("hot-spot", "fetch", 4)]


@pytest.mark.parametrize(
    ("wait", "more", "after", "kind"),
    [
        ("Lock.acquire", {}, [], "hang"),
        ("Lock.acquire", {"woke_us": 1}, [], "hot-spot"),
        ("Lock.acquire", {}, [("main:9", 1000, "run")], "hot-spot"),
        ("Condition.wait", {}, [], "hot-spot"),  # a callback may be about to end it
    ],
)
def test_tasks_that_all_wait_for_a_lock_to_the_end_are_a_hang(tmp_path, wait, more, after, kind):
    turns = [(f"{AWAIT};{task};{wait}:1", 100, "lock", more) for task in ("pay:4", "audit:8")]
    finding = first(job(*turns * 20, *after), tmp_path)
    assert finding["kind"] == kind
    assert kind != "hang" or all(f"{name} (train.py:1)" in finding["title"] for name in ("pay", "audit"))
