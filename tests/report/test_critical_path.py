"""Causes that are found by following waits, in traces where every time is known, and their look-alikes."""

import pytest

from forksafe_prof._report.loading import open_job
from forksafe_prof._report.report import make_report
from tests.report.made_up import CHILD, MadeUp

CHILD_AT = ";".join(f"{name}:1" for name in CHILD.split(";"))
WORKER = f"{CHILD_AT};worker:1"
JOIN, MAP = "main:2;Thread.join:1", "main:2;ApplyResult.wait:1"
LOCK, GIL = {"subject": "lock 0x10"}, {"holds_gil": True}
LOOP = "main:1;BaseEventLoop._run_once:1"


def job(*main, cores=8, **facts):
    trace = MadeUp()
    trace.facts = {"cores": cores, "other_cpu_us": 0} | facts
    trace.process(1, "job.py", **trace.facts)
    return trace.states(1, *main)


def thread(trace, name, *parts, start=0):
    parts = [(f"Thread.run:1;{stack}", *rest) for stack, *rest in parts]
    return trace.states(1, *parts, thread=name, start=start)


def worker(trace, pid, *parts, role=None, under=WORKER):
    trace.process(pid, role or f"ForkPoolWorker-{pid}", 1, **trace.facts)
    return trace.states(pid, *((f"{under};{stack}", *rest) for stack, *rest in parts))


def found(trace, folder):
    """Each finding's kind, function and cost, to a tenth of a second."""
    findings = trace.report(folder)["findings"]
    return [(f["kind"], f["function"] and f["function"]["name"], round(f["cost_s"], 1)) for f in findings]


def first(trace, folder):
    return trace.report(folder)["findings"][0]


def in_turns(count, index, waiting, holding):
    """Four seconds in which `count` threads take turns of 100 ms."""
    turns = [holding if turn % count == index else waiting for turn in range(40)]
    return [(stack, 100, *rest) for stack, *rest in turns]


def test_a_heartbeat_and_an_idle_pool_take_no_share_of_the_hot_function(tmp_path):
    trace = job((MAP, 4000, "lock"))
    trace.source(tmp_path / "job.py", {12: "    return sorted(rows)"})
    thread(trace, "Thread-1", ("beat:30", 4000, "sleep"))
    for pid in (2, 3):
        worker(trace, pid, *[("task:5;rank:12", 360, "run"), ("task:6", 40, "run")] * 10)
    (finding,) = trace.report(tmp_path)["findings"]
    assert finding["title"] == (
        "90% of the job's time goes to rank (job.py:1), which computes in 2 workers (ForkPoolWorker-*)"
    )
    assert finding["hot_line"] == {
        "name": "rank",
        "file": trace.file,
        "line": 12,
        "source": "return sorted(rows)",
    }
    assert any("a total of 7.2 s" in line and "2 threads" in line for line in finding["evidence"])
    with open_job([str(tmp_path / "made-up.json")]) as opened:
        assert "sorted(rows)" not in str(make_report(opened, with_source=False))


@pytest.mark.parametrize(("holder", "cores", "cost_s"), [("sleep", 2, 3), ("run", 8, 3), ("run", 2, 2)])
def test_a_lock_costs_its_queue_as_far_as_there_are_cores_for_that(tmp_path, holder, cores, cost_s):
    trace = job((MAP, 4000, "lock"), cores=cores)
    waiting = "post_entry:10;SemLock.__enter__:1", "lock", {"subject": "semaphore 5"}
    for index in range(4):
        worker(trace, 2 + index, *in_turns(4, index, waiting, ("post_entry:11;confirm:20", holder)))
    assert found(trace, tmp_path) == [("lock-contention", "post_entry", cost_s)]
    finding = first(trace, tmp_path)
    doing = "sleeps" if holder == "sleep" else "computes"
    assert finding["hot_line"]["line"] == 11
    assert (
        "job.py waits in main (train.py:2) for 4 workers (ForkPoolWorker-*), where one waits in "
        f"post_entry (train.py:10) for a lock, whose holder {doing} in confirm (train.py:20)"
    ) in finding["evidence"]


def test_a_lock_that_one_thread_keeps_until_it_is_done_costs_as_much_as_a_fair_one(tmp_path):
    trace = job((JOIN, 4000, "lock"))
    thread(trace, "Thread-1", ("add:11", 2000, "sleep"))
    thread(trace, "Thread-2", *[("add:10", 500, "lock", {"subject": f"lock {n}"}) for n in range(4)])
    thread(trace, "Thread-2", ("add:11", 2000, "sleep"), start=2000)
    assert found(trace, tmp_path) == [("lock-contention", "add", 2)]


def test_a_holder_that_never_waits_is_told_from_a_heartbeat(tmp_path):
    trace = job()
    trace.source(tmp_path / "job.py", {10: "with cache_lock:"})
    trace.states(1, *[("lookup:10", 300, "lock", LOCK), ("render:15", 100, "run")] * 10)
    thread(trace, "Thread-1", ("beat:30", 4000, "sleep"))
    thread(trace, "Thread-2", *[("keep:40;refresh:50", 300, "socket"), ("keep:41", 100, "sleep")] * 10)
    assert found(trace, tmp_path) == [("lock-contention", "refresh", 3)]


@pytest.mark.parametrize("wait", ["take:10", "take:11;Semaphore.acquire:1"])
def test_a_queue_written_in_c_and_a_semaphore_are_no_contended_locks(tmp_path, wait):
    trace = job()
    trace.source(tmp_path / "job.py", {10: "item = inbox.get()", 11: "with limit:"})
    trace.states(1, (JOIN, 4000, "lock"))
    for index in range(2):
        thread(trace, f"Thread-{index}", *in_turns(2, index, (wait, "lock", LOCK), ("take:12", "sleep")))
    assert found(trace, tmp_path) == [("hot-spot", "take", 4)]


@pytest.mark.parametrize(("cores", "wanted"), [(8, ("gil-contention", 3)), (1, ("hot-spot", 4))])
def test_threads_lose_time_to_the_gil_only_if_there_are_cores_to_spare(tmp_path, cores, wanted):
    trace = job((JOIN, 4000, "lock"), cores=cores)
    for index in range(4):
        thread(trace, f"Thread-{index}", *in_turns(4, index, ("score:5", "gil"), ("score:5", "run", GIL)))
    assert found(trace, tmp_path) == [(wanted[0], "score", wanted[1])]


def test_the_thread_that_holds_the_gil_is_named_and_not_the_one_that_waits(tmp_path):
    trace = job(*[("reply:3", 90, "gil"), ("reply:4", 10, "socket")] * 40)
    thread(trace, "Thread-1", ("compress:9", 4000, "run", GIL))
    assert found(trace, tmp_path) == [("gil-contention", "compress", 3.6)]


def sharing(workers, share, **facts):
    """Workers that each get a share of a core."""
    trace = job((MAP, 4000, "lock"), **facts)
    for pid in range(2, 2 + workers):
        worker(trace, pid, ("square:5", 4000, "core", {"cpu_us": round(4e6 * share)}))
    return trace


@pytest.mark.parametrize(
    ("workers", "facts", "why"),
    [
        (4, {"cores": 1}, "4 busy workers or threads share 1 core"),
        (1, {"cores": 0.25, "throttled_us": 3e6}, "its cgroup is throttled to 0.25 cores"),
        (2, {"cores": 2, "other_cpu_us": 6e6}, "the machine was busy with other work"),
    ],
)
def test_a_queue_for_cores_is_put_down_to_its_cause(tmp_path, workers, facts, why):
    trace = sharing(workers, 0.25, **facts)
    assert found(trace, tmp_path) == [("cpu-starvation", "square", 3)]
    report = trace.report(tmp_path)
    assert why in report["findings"][0]["title"]
    assert ("The machine was busy" in str(report["notes"])) == ("other_cpu_us" in facts)


def test_two_workers_to_a_core_are_no_loss_unless_they_are_native_threads(tmp_path):
    assert found(sharing(4, 0.5, cores=2), tmp_path) == [("hot-spot", "square", 4)]
    trace = sharing(2, 0.5, cores=2)
    for pid in (2, 3):
        trace.slice(pid, "native_state", "running", 0, 4000, 50 + pid, cpu_us=2_000_000, wait="core")
    assert "2 of them native" in first(trace, tmp_path)["title"]


def test_starved_loaders_come_before_the_wait_for_data_and_nobody_says_to_add_workers(tmp_path):
    trace = job(*[("main:2;_BaseDataLoaderIter.__next__:1", 100, "pipe")] * 40, cores=1)
    for start in range(0, 4000, 100):
        trace.span(1, "wait for batch", start, 99)
    for pid in range(2, 6):
        making = "_MapDatasetFetcher.fetch:1;__getitem__:5", 4000, "core", {"cpu_us": 10**6}
        worker(trace, pid, making, role=f"loader {pid}", under=CHILD_AT)
    findings = trace.report(tmp_path)["findings"]
    assert [finding["kind"] for finding in findings] == ["cpu-starvation", "input-starvation"]
    assert all("would not help" in finding["advice"] for finding in findings)


@pytest.mark.parametrize(("others_ms", "wanted"), [(25, ("slow-stage", 3)), (90, ("hot-spot", 4))])
@pytest.mark.parametrize("loops", [("read:1", "tag:1", "write:1"), ("stage:1",) * 3])
def test_the_slowest_stage_costs_its_lead_over_the_next(tmp_path, loops, others_ms, wanted):
    trace = job((JOIN, 4000, "lock"))
    for index, work, wait in ((0, "fetch:3", "Queue.put:1"), (2, "store:9", "Queue.get:1")):
        turn = (
            (f"{loops[index]};{work}", others_ms, "sleep"),
            (f"{loops[index]};{wait}", 100 - others_ms, "lock"),
        )
        thread(trace, f"Thread-{index}", *turn * 40)
    thread(trace, "Thread-1", (f"{loops[1]};locate:6", 4000, "sleep", {"cpu_us": 20_000}))
    assert found(trace, tmp_path) == [(wanted[0], "locate", wanted[1])]


def test_a_parent_that_polls_waits_for_its_workers(tmp_path):
    trace = job(("main:7", 4000, "sleep"))
    worker(trace, 2, ("shard:5", 4000, "run"))
    worker(trace, 3, ("shard:5", 200, "run"), ("SimpleQueue.get:1", 3800, "pipe"))
    assert found(trace, tmp_path) == [("pool-uneven", "shard", 1.9)]


def test_short_tasks_that_came_one_by_one_do_not_hide_a_long_one_after_them(tmp_path):
    trace, idle = job((MAP, 4000, "lock")), "SimpleQueue.get:1"
    for index, length in enumerate((50, 50, 50, 3649)):
        before = 50 + 100 * index
        parts = (idle, before, "pipe"), ("shard:5", length, "run"), (idle, 4000 - before - length, "pipe")
        worker(trace, 2 + index, *parts)
    assert found(trace, tmp_path) == [("pool-uneven", "shard", 2.8)]


@pytest.mark.parametrize("last", [[(3900, 20), (3930, 20), (3960, 20)], [(3000, 20), (3030, 20), (3060, 20)]])
@pytest.mark.parametrize("long_ms", [3850, 4000])
def test_brief_work_by_the_others_does_not_hide_a_task_that_began_while_all_were_busy(
    tmp_path, last, long_ms
):
    """Such as their exits, one after another. The long task ends before them, or outlasts them."""
    trace, idle = job((MAP, 4000, "lock")), "SimpleQueue.get:1"
    worker(trace, 2, ("shard:5", long_ms, "run"), (idle, 4000.001 - long_ms, "pipe"))
    for pid, (at, length) in enumerate(last, 3):
        brief = (idle, at - 100, "pipe"), ("tidy:9", length, "run"), (idle, 4000 - at - length, "pipe")
        worker(trace, pid, ("shard:5", 100, "run"), *brief)
    assert found(trace, tmp_path)[0][:2] == ("pool-uneven", "shard")


def test_a_task_that_outlasts_a_lull_is_found_though_all_are_busy_again_before_it_ends(tmp_path):
    trace, idle = job((MAP, 4000, "lock")), "SimpleQueue.get:1"
    worker(trace, 2, ("shard:5", 4000, "run"))
    for pid, at in enumerate((1000, 2000, 3000), 3):
        brief = (idle, at - 100, "pipe"), ("tidy:9", 20, "run"), (idle, 3880 - at, "pipe")
        worker(trace, pid, ("shard:5", 100, "run"), *brief, ("shard:5", 100, "run"))
    assert found(trace, tmp_path) == [("pool-uneven", "shard", 2.8)]


def test_tasks_that_come_slowly_after_long_even_ones_are_not_uneven(tmp_path):
    trace, idle = job((MAP, 7020, "lock")), "SimpleQueue.get:1"
    for index in range(16):
        later = (
            (idle, 10 + 250 * index, "pipe"),
            ("shard:5", 250, "sleep"),
            (idle, 3760 - 250 * index, "pipe"),
        )
        worker(trace, 2 + index, ("shard:5", 3000, "sleep"), *later)
    assert {kind for kind, _, _ in found(trace, tmp_path)} == {"hot-spot"}


@pytest.mark.parametrize(("task_ms", "wanted"), [(100, []), (2100, [("pool-uneven", "shard", 1)])])
def test_a_worker_that_is_late_to_start_has_no_long_task(tmp_path, task_ms, wanted):
    trace, idle = job((MAP, 4000, "lock")), "SimpleQueue.get:1"
    worker(trace, 2, ("_find_and_load:1", 4000, "core"))
    for pid, length in enumerate((100, 100, task_ms), 3):
        worker(trace, pid, ("shard:5", length, "sleep"), (idle, 4000 - length, "pipe"))
    assert [it for it in found(trace, tmp_path) if it[0].startswith("pool-")] == wanted


def test_a_parent_that_polls_is_known_though_it_starts_slowly_and_its_children_end_slowly(tmp_path):
    trace = job(("main:1", 1500, "run"), ("main:5", 4000, "sleep"))
    for pid in (2, 3):
        trace.process(pid, "child.py", 1, **trace.facts)
        trace.states(pid, ("crunch:2", 3000, "run"), start=1700)
    assert found(trace, tmp_path)[0] == ("hot-spot", "crunch", 3)


@pytest.mark.parametrize("stack", ["<module>:8;_find_and_load:1", "main:2;parse:5"])
def test_a_finding_quotes_the_tables_of_the_workers_that_it_names(tmp_path, stack):
    """The parent does the same for longer than any one of them, and for less than all."""
    trace = job((stack, 1000, "run"), (MAP, 3000, "lock"))
    for pid in range(2, 6):
        trace.process(pid, f"Worker-{pid}", 1, **trace.facts)
        trace.states(pid, ("main:1", 1000, "sleep"), (stack.replace("<module>", f"load_{pid}"), 3000, "run"))
    finding = first(trace, tmp_path)
    assert finding["title"].endswith("in 4 workers (Worker-*)")
    assert finding["processes"][0]["role"].startswith("Worker-")
    assert any("a total of 12 s in Worker-*" in line for line in finding["evidence"])


def test_the_script_of_an_installed_command_is_not_the_users_code(tmp_path):
    trace = job()
    trace.file = "/env/bin/torchrun"
    trace.states(1, ("<module>:8;launch_agent:374", 4000, "run"))
    assert found(trace, tmp_path) == [("hot-spot", "launch_agent", 4)]


def test_a_lightly_loaded_service_has_lost_nothing(tmp_path):
    trace = job(*[("main:7;next_request:3", 160, "sleep"), (MAP, 40, "lock")] * 20)
    idle = "SimpleQueue.get:1"
    for pid, before in ((2, 160), (3, 360)):
        turn = (idle, before, "pipe"), ("answer:5", 40, "run"), (idle, 360.001 - before, "pipe")
        worker(trace, pid, *turn * 10)
    assert {kind for kind, _, _ in found(trace, tmp_path)} == {"hot-spot"}


@pytest.mark.parametrize("library", ["/env/site-packages/multiprocess/", "/env/site-packages/new_pool/"])
def test_a_pool_is_known_by_what_its_workers_do(tmp_path, library):
    trace = job((MAP, 4000, "lock"))
    worker(trace, 2, ("shard:5", 4000, "sleep"), role="forked child")
    worker(trace, 3, ("shard:5", 200, "sleep"), ("SimpleQueue.get:1", 3800, "pipe"), role="forked child")
    for event in trace.events:
        if "file" in event["args"]:
            event["args"]["file"] = event["args"]["file"].replace(
                "/usr/lib/python3.13/multiprocessing/", library
            )
    assert found(trace, tmp_path) == [("pool-uneven", "shard", 1.9)]


@pytest.mark.parametrize(
    ("part", "words"),
    [("SimpleQueue.get:1", "large arguments of"), ("Connection.send:1", "large results of")],
)
def test_large_arguments_are_told_from_large_results(tmp_path, part, words):
    trace = job((MAP, 4000, "lock"))
    for pid in (2, 3):
        worker(trace, pid, *[(part, 80, "run"), ("total:5", 20, "run")] * 40)
    assert found(trace, tmp_path) == [("pool-overhead", "total", 3.2)]
    assert words in first(trace, tmp_path)["title"]


@pytest.mark.parametrize("share", [1, 0.05])
@pytest.mark.parametrize(("task", "is_found"), [(("run", 20), True), (("sleep", 400), False)])
def test_a_busy_machine_neither_hides_nor_invents_the_cost_of_passing_tasks(tmp_path, share, task, is_found):
    def part(stack, wait, ms):
        """What runs gets only a share of a core, and takes that much longer."""
        return (stack, ms / share, "core", {"cpu_us": 1000 * ms}) if wait == "run" else (stack, ms, wait)

    parts = [part("SimpleQueue.get:1", "run", 80), part("total:5", *task)] * 10
    length = sum(ms for _, ms, *_ in parts)
    trace = job((MAP, length, "lock"), cores=2, other_cpu_us=2000 * length * (1 - share))
    for pid in (2, 3):
        worker(trace, pid, *parts)
    assert (first(trace, tmp_path)["kind"] == "pool-overhead") == is_found


@pytest.mark.parametrize(("cpu_us", "kind"), [(400_000, "pool-overhead"), (1000, "hot-spot")])
def test_round_trips_to_a_manager_are_told_from_a_wait_on_its_queue(tmp_path, cpu_us, kind):
    call = "tally:5;BaseProxy._callmethod:1;Connection.recv:1"
    trace = job(*[(call, 200, "socket", {"cpu_us": cpu_us // 20}), ("tally:6", 1, "run")] * 20)
    assert first(trace, tmp_path)["kind"] == kind


def test_a_child_program_and_the_disk_are_named(tmp_path):
    trace = job(("pack:4;Popen.wait:1", 3000, "child", {"subject": "pid 9"}), ("save:8", 1000, "disk"))
    trace.process(9, "gzip", 1, os_pid=9)
    trace.slice(9, "process", "gzip", 0, 3000)
    assert [finding["title"] for finding in trace.report(tmp_path)["findings"]] == [
        "75% of the job's time goes to pack (train.py:1), which waits for the child program gzip in job.py",
        "25% of the job's time goes to save (train.py:1), which waits for the disk in job.py",
    ]


@pytest.mark.parametrize(
    ("length", "wait", "tasks", "wanted"),
    [
        (30, "sleep", 10, ("blocked-loop", "check", 2.7)),
        (150, "run", 10, ("blocked-loop", "check", 2.7)),
        (15, "run", 10, ("hot-spot", "check", 3)),
        (150, "sleep", 1, ("hot-spot", "check", 3)),
    ],
)
def test_a_loop_is_blocked_by_any_wait_or_a_long_computation_if_it_has_other_tasks(
    tmp_path, length, wait, tasks, wanted
):
    turn = (
        (f"{LOOP};Handle._run:1;visit:3;check:9", length, wait, {"tasks": tasks}),
        (f"{LOOP};(await):0;visit:4", length / 3, "socket", {"tasks": tasks}),
    )
    assert found(job(*turn * (3000 // length)), tmp_path)[0] == wanted


def stepping(*lengths):
    """Each step trains for 20 ms, and saves for the rest."""
    trace, start = job(), 0
    for number, length in enumerate(lengths):
        parts = [("main:3;train:9", 20, "run")] + [("main:4;save:20", length - 20, "disk")] * (length > 20)
        trace.states(1, *parts, start=start)
        trace.span(1, f"ProfilerStep#{number}", start, length, tid=2 * 10**7)
        start += length
    return trace


def test_rare_slow_steps_are_named_before_the_work_of_every_step_and_a_warm_up_is_not(tmp_path):
    assert found(stepping(*([20] * 24 + [320]) * 5), tmp_path) == [
        ("slow-steps", "save", 1.5),
        ("hot-spot", "train", 2.5),
    ]
    assert found(stepping(1520, *[20] * 124), tmp_path) == [
        ("hot-spot", "train", 2.5),
        ("hot-spot", "save", 1.5),
    ]


def test_time_after_the_last_step_is_found(tmp_path):
    trace = stepping(*[20] * 5).states(1, ("main:5;final_eval:30", 5900, "sleep"), start=100)
    finding = first(trace, tmp_path)
    assert finding["title"].startswith("98% of the job's time goes to final_eval")
    assert "100% of its 5.9 s comes after the last whole step" in finding["evidence"]


@pytest.mark.parametrize("main", [(JOIN, 4000, "lock"), ("main:9", 4000, "sleep")])
def test_a_deadlock_is_a_hang_whatever_the_first_thread_does(tmp_path, main):
    trace = job()
    trace.source(tmp_path / "job.py", {11: "with books:", 21: "with cash:"})
    trace.states(1, main)
    thread(trace, "Thread-1", ("pay:10", 500, "run"), ("pay:11", 3500, "lock", LOCK))
    thread(
        trace, "Thread-2", ("audit:20", 600, "sleep"), ("audit:21", 3400, "lock", {"subject": "lock 0x20"})
    )
    finding = first(trace, tmp_path)
    assert (finding["kind"], finding["function"]["name"], finding["hot_line"]["line"]) == ("hang", "pay", 11)
    assert "audit (job.py:1)" in finding["title"]


@pytest.mark.parametrize(("listener", "kind"), [(False, "hang"), (True, "hot-spot")])
def test_a_queue_that_nobody_can_fill_is_a_hang_and_an_idle_service_is_not(tmp_path, listener, kind):
    trace = job((JOIN, 4000, "lock"))
    thread(trace, "Thread-1", ("drain:6", 500, "run"), ("drain:5;Queue.get:1", 3500, "lock"))
    if listener:
        thread(trace, "Thread-2", ("listen:9;socket.accept:1", 4000, "socket"))
    assert found(trace, tmp_path)[0][:2] == (kind, "drain")


@pytest.mark.parametrize("wait", [(MAP, 4000, "lock"), ("main:2;Event.wait:1", 4000, "lock")])
def test_a_wait_for_workers_that_were_not_traced_or_for_an_event_is_no_hang(tmp_path, wait):
    assert found(job(wait), tmp_path) == [("hot-spot", "main", 4)]


def ranks(path, *threads):
    trace = MadeUp()
    for rank in range(len(threads)):
        trace.process(1 + rank, f"rank {rank}", cores=8)
    trace.source(path / "job.py", {4: "total = comm.allreduce(part)"})
    for rank, parts in enumerate(threads):
        trace.states(1 + rank, *parts)
    return trace


def test_a_rank_that_never_joins_a_collective_is_a_hang(tmp_path):
    trace = ranks(tmp_path, [("main:5;all_reduce:1", 4000, "lock")], [("main:3;read_shard:9", 4000, "disk")])
    finding = first(trace, tmp_path)
    assert (finding["kind"], finding["function"]["name"]) == ("hang", "read_shard")
    assert "rank 0 waits in a collective that rank 1 has not joined" in finding["title"]


def test_a_rank_that_spins_in_an_mpi_call_waits_for_the_late_one(tmp_path):
    prompt = [("main:3;solve:9", 20, "run"), ("main:4", 80, "run")] * 40
    trace = ranks(tmp_path, prompt, [("main:3;solve:9", 4000, "run")])
    assert found(trace, tmp_path) == [("straggler", "solve", 3.2)]
    assert first(trace, tmp_path)["title"].startswith("rank 1 is late")


def test_a_trace_with_no_stacks_says_that_it_cannot_tell(tmp_path):
    trace = MadeUp()
    trace.slice(trace.process(1, "job.py"), "fsprof", "recording", 0, 4000)
    assert found(trace, tmp_path) == [("hot-spot", None, 4)]


def test_an_await_leads_to_its_executor_and_a_timer_to_nobody(tmp_path):
    for wait, wanted in (("lock", "lay_out"), ("sleep", "render")):
        trace = job((f"{LOOP};(await):0;render:4", 4000, wait, {"tasks": 3}))
        worker(trace, 2, ("lay_out:5", 4000, "run"))
        assert found(trace, tmp_path) == [("hot-spot", wanted, 4)]


def test_a_long_sleep_is_not_put_down_to_a_thread_that_ticks_meanwhile(tmp_path):
    trace = job(("download:3", 4000, "sleep"))
    thread(trace, "Thread-1", *[("monitor:9", 95, "sleep"), ("monitor:10", 5, "run")] * 40)
    assert found(trace, tmp_path) == [("hot-spot", "download", 4)]


def test_a_join_leads_to_the_child_that_is_joined_and_not_to_a_busy_daemon(tmp_path):
    trace = job(("main:2;BaseProcess.join:1", 3900, "child", {"subject": "pid 3"}), ("main:3", 100, "run"))
    worker(trace, 2, ("spin:5", 4000, "run"), role="Process-1", under=CHILD_AT)
    worker(trace, 3, ("fetch:9", 3900, "sleep", {"cpu_us": 20_000}), role="Process-2", under=CHILD_AT)
    assert found(trace, tmp_path) == [("hot-spot", "fetch", 3.9)]


def test_a_read_of_a_child_programs_output_is_a_wait_for_it(tmp_path):
    trace = job(("drain:4", 4000, "pipe"))
    trace.slice(trace.process(9, "gzip", 1), "process", "gzip", 0, 4000)
    assert "drain (train.py:1), which waits for the child program gzip" in first(trace, tmp_path)["title"]


@pytest.mark.parametrize(
    ("main", "other"),
    [
        (("rebuild:5", 4000, "run"), ("lookup:10", 4000, "lock", LOCK)),
        (("lookup:10", 4000, "lock"), ("beat:30", 4000, "sleep")),  # on a file, which another job may hold
        ((JOIN, 4000, "lock"), ("fetch:7", 4000, "socket")),
        (("main:2;Queue.get:1", 4000, "lock"), ("poll:8;Event.wait:1", 4000, "lock")),
        (("main:2;Queue.get:1", 4000, "lock"), ("read_input:8", 4000, "pipe")),
    ],
)
def test_a_long_wait_that_something_can_end_is_no_hang(tmp_path, main, other):
    trace = job()
    trace.source(tmp_path / "job.py", {10: "with cache_lock:"})
    thread(trace.states(1, main), "Thread-1", other)
    assert {kind for kind, _, _ in found(trace, tmp_path)} == {"hot-spot"}


def test_a_source_that_keeps_a_pace_is_no_slow_stage(tmp_path):
    trace = job(*[("main:2;Queue.get:1", 90, "lock"), ("main:3;show:9", 10, "run")] * 40)
    thread(trace, "Thread-1", ("camera:5", 4000, "sleep", {"cpu_us": 20_000}))
    thread(trace, "Thread-2", *[("detect:7;Queue.get:1", 80, "lock"), ("detect:8", 20, "run")] * 40)
    assert {kind for kind, _, _ in found(trace, tmp_path)} == {"hot-spot"}


@pytest.mark.parametrize(("between", "kind"), [("main:4", "hot-spot"), ("main:4;fetch:9", "pool-idle")])
def test_a_parent_that_keeps_a_pace_between_bursts_leaves_no_pool_idle(tmp_path, between, kind):
    trace = job(*[(MAP, 50, "lock"), (between, 450, "sleep")] * 8)
    for pid in (2, 3):
        worker(trace, pid, *[("serve:5", 50, "run"), ("SimpleQueue.get:1", 450, "pipe")] * 8)
    assert found(trace, tmp_path)[0][0] == kind


@pytest.mark.parametrize(("line", "kind"), [(3, "worker-start-up"), (9, "hot-spot")])
def test_a_pools_initializer_is_told_from_a_first_task_by_the_line_that_calls_it(tmp_path, line, kind):
    trace = job((MAP, 4000, "lock"))
    for pid in (2, 3):
        parts = (f"worker:{line};learn:5", 3000, "run"), ("worker:9;classify:7", 1000, "run")
        worker(trace, pid, *parts, ("worker:12;Result.__del__:2", 10, "run"), under=CHILD_AT)
    assert found(trace, tmp_path)[0][:2] == (kind, "learn")


def test_a_thread_that_only_joins_now_and_then_is_no_stage(tmp_path):
    trace = job(("main:2;Thread.join:1", 4000, "lock", {"cpu_us": 3_000_000}))
    assert found(trace, tmp_path) == [("hot-spot", "main", 4)]


def test_time_that_is_spread_over_many_functions_goes_to_their_caller(tmp_path):
    trace = job(*[(f"main:2;convert:5;rule{number}:9", 100, "run") for number in range(40)])
    assert found(trace, tmp_path) == [("hot-spot", "convert", 4)]


def test_a_join_of_a_queue_whose_consumers_wait_for_more_is_a_hang(tmp_path):
    trace = job(("main:2", 500, "run"), ("main:3;Queue.join:1;Event.wait:1", 3500, "lock"))
    thread(trace, "Thread-1", ("consume:6", 500, "run"), ("consume:5;Queue.get:1", 3500, "lock"))
    assert found(trace, tmp_path) == [("hang", "consume", 3.5)]


def test_the_path_goes_through_a_lock_to_the_server_that_its_holder_calls(tmp_path):
    trace = job((JOIN, 4000, "lock"))
    for index in range(4):
        turns = in_turns(4, index, ("quote:10", "lock", LOCK), ("quote:11", "socket"))
        thread(trace, f"Thread-{index}", *turns)
    thread(trace, "Thread-9", *[("serve:20", 98, "sleep"), ("serve:19;socket.accept:1", 2, "socket")] * 40)
    assert found(trace, tmp_path) == [("lock-contention", "quote", 3)]


def test_a_long_import_does_not_hide_starved_workers(tmp_path):
    trace = job(("main:1;_find_and_load:1", 12_000, "run"), (MAP, 4000, "lock"), cores=1)
    for pid in range(2, 6):
        trace.process(pid, f"ForkPoolWorker-{pid}", 1, **trace.facts)
        trace.states(pid, (f"{WORKER};square:5", 4000, "core", {"cpu_us": 10**6}), start=12_000)
    assert found(trace, tmp_path)[0] == ("cpu-starvation", "square", 3)


def test_workers_that_are_pinned_to_one_of_many_cores_are_starved(tmp_path):
    trace = sharing(4, 0.25, cores=1)
    trace.processes[0]["cores"] = 64
    assert "4 busy workers or threads share 1 core" in first(trace, tmp_path)["title"]


def test_a_child_that_cannot_end_is_not_put_in_the_code_that_forked_it(tmp_path):
    trace = job(("main:3;collect:9;BaseProcess.join:1", 4000, "child"))
    worker(trace, 2, ("_exit_function:1;Thread.join:1", 4000, "lock"), role="Process-1", under="main:2")
    assert found(trace, tmp_path) == [("hang", "collect", 4)]


def test_a_parent_that_queues_for_the_gil_to_take_results_loses_no_more_than_its_workers(tmp_path):
    trace = job((MAP, 4000, "gil"), cores=2)
    for index in range(4):
        thread(trace, f"Thread-{index}", *in_turns(4, index, ("score:5", "gil"), ("score:5", "run", GIL)))
    assert found(trace, tmp_path)[0] == ("gil-contention", "score", 2)


def test_workers_that_import_for_long_do_not_hide_uneven_work(tmp_path):
    trace = job((MAP, 14_000, "lock"))
    importing = "_find_and_load:1", 10_000, "run"
    worker(trace, 2, importing, ("shard:5", 4000, "sleep"))
    worker(trace, 3, importing, ("shard:5", 200, "sleep"), ("SimpleQueue.get:1", 3800, "pipe"))
    assert ("pool-uneven", "shard", 1.9) in found(trace, tmp_path)
