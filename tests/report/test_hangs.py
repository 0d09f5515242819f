"""A thread that a timer feeds, and a hung one beside a heartbeat, are both found waiting by every sample."""

import pytest

from tests.report.test_critical_path import JOIN, LOCK, LOOP, MAP, first, found, job, thread, worker

GET, START = "drain:5;Queue.get:1", ("main:1", 4, "run")
WAKING = {"woke_us": 3_800_000}
TIMERS = [("beat:30", 4004, "sleep", WAKING), ("beat:30;Event.wait:1", 4004, "lock", WAKING)]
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
        ([(GET, 4004, "lock")], {"returned": False}, "hot-spot"),
        ([(GET, 4004, "lock")], {"returned": False, "new": True}, "hang"),
        ([(GET, 200, "lock"), START, (GET, 3800, "lock")], {"returned": False, "new": True}, "hang"),
        ([START, (GET, 1500, "lock"), START, (GET, 2496, "lock")], {"returned": False}, "hot-spot"),
    ],
)
def test_beside_a_timer_a_wait_is_a_hang_only_if_it_began_and_was_never_broken_or_ended(
    tmp_path, timer, waits, facts, kind
):
    finding = first(thread(job(*waits, **facts), "Thread-1", timer), tmp_path)
    assert finding["kind"] == kind
    assert kind != "hang" or finding["function"]["name"] == "drain"


@pytest.mark.parametrize(("line", "kind"), [("os._exit(1)", "hang"), ("items.put(batch)", "hot-spot")])
def test_one_long_sleep_is_a_slow_producers_unless_it_is_a_watchdogs(tmp_path, line, kind):
    trace = job(returned=False)
    trace.source(tmp_path / "job.py", {30: "time.sleep(5)", 31: line})
    trace.states(1, START, (GET, 4000, "lock"))
    assert kind_of(thread(trace, "Thread-1", ("later:30", 4004, "sleep")), tmp_path) == kind


@pytest.mark.parametrize(("entry", "kind"), [("TMonitor.run", "hang"), ("Timer.run", "hot-spot")])
def test_a_librarys_monitor_is_no_excuse_even_if_the_program_handles_ctrl_c(tmp_path, entry, kind):
    trace = job(START, (GET, 4000, "lock"), returned=True)
    assert kind_of(thread(trace, "Thread-1", (f"{entry}:1;Event.wait:1", 4004, "lock")), tmp_path) == kind


def test_a_signal_does_not_hide_a_lock_that_is_taken_twice(tmp_path):
    trace = job()
    trace.source(tmp_path / "job.py", {7: "with books:"})
    assert kind_of(trace.states(1, START, ("pay:7", 4000, "lock", LOCK | WAKING)), tmp_path) == "hang"


@pytest.mark.parametrize(("line", "kind"), [("stop.wait()", "hang"), ("stop.wait(60)", "hot-spot")])
def test_a_join_of_a_thread_that_waits_with_a_timeout_is_no_hang(tmp_path, line, kind):
    trace = job(returned=False)
    trace.source(tmp_path / "job.py", {30: line})
    trace.states(1, START, (JOIN, 4000, "lock"))
    assert kind_of(thread(trace, "Thread-1", ("poll:30;Event.wait:1", 4004, "lock")), tmp_path) == kind


@pytest.mark.parametrize(("timer", "kind"), list(zip(TIMERS, ["hot-spot", "hang"], strict=True)))
def test_a_join_of_a_queue_is_given_up_unless_a_consumer_may_be_asleep(tmp_path, timer, kind):
    trace = job(START, ("main:3;Queue.join:1;Event.wait:1", 4000, "lock"), returned=True)
    assert (
        kind_of(thread(thread(trace, "Thread-1", timer), "Thread-2", (GET, 4004, "lock")), tmp_path) == kind
    )


def test_a_heartbeat_cannot_answer_a_pool(tmp_path):
    trace = thread(job(START, (MAP, 4000, "lock"), returned=True), "Thread-1", TIMERS[0])
    worker(trace, 2, ("SimpleQueue.get:1", 4004, "pipe"))
    assert first(trace, tmp_path)["title"].endswith("no thread has work but to sleep in beat")


@pytest.mark.parametrize("timer", TIMERS)
def test_a_pools_only_worker_that_waits_for_a_timer_has_a_task(tmp_path, timer):
    trace = worker(job(START, (MAP, 4000, "lock"), returned=False), 2, timer)
    assert {kind for kind, _, _ in found(trace, tmp_path)} == {"hot-spot"}


@pytest.mark.parametrize(("returned", "kind"), [(False, "hang"), (True, "hot-spot")])
def test_one_task_at_a_lock_is_no_hang_if_the_program_returned(tmp_path, returned, kind):
    assert kind_of(job((f"{AWAIT};pay:4;Lock.acquire:1", 4000, "lock"), returned=returned), tmp_path) == kind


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
