"""Each finding's figures, and the cases that look like one and are not."""

import json

import pytest

from tests.report.made_up import BACKWARD, CHILD, MadeUp, losses, report_of, starved
from tests.support import ROOT


def titles(trace, folder):
    return [finding["title"] for finding in losses(trace.report(folder))]


def test_starvation_names_the_function_that_the_comprehension_is_in(tmp_path):
    report = starved().report(tmp_path)
    (finding,) = losses(report)
    title = (
        "90% of step time waits for data; loader workers spend 100% of that time in slow_denoise (train.py:7)"
    )
    assert (finding["title"], finding["cost_s"]) == (title, 1.8)
    trainer, loaders = report["roles"]
    assert {part["name"]: part["time_s"] for part in trainer["steps"]["split"]} == {
        "wait for data": 1.8,
        "backward": 0.12,
        "forward": 0.08,
    }
    assert trainer["by_total"][0]["total"].items() >= {"running_s": 0.08, "waiting_s": 1.8}.items()
    assert (loaders["role"], loaders["pids"]) == ("loader *", [2, 3])
    assert loaders["by_self"][0]["self"].items() >= {"running_s": 3.8, "waiting_s": 0}.items()


def test_a_wait_for_new_workers_is_not_blamed_on_the_dataset(tmp_path):
    trace = MadeUp()
    trace.process(1, "train.py")
    trace.steps(1, 5, ("main;SimpleQueue.get", 200, 0), (BACKWARD, 100, 100))
    for epoch in range(5):
        trace.span(1, "wait for batch", 300 * epoch, 200)
        pid = trace.process(10 + epoch, "loader 0", 1)
        trace.stacks(pid, 300 * epoch, ("open_index", 190, 190), ("_MapDatasetFetcher.fetch;flip", 10, 10))
        trace.span(pid, "produce batch", 300 * epoch + 190, 10)
    (finding,) = losses(trace.report(tmp_path))
    assert "persistent_workers" in finding["advice"] and finding["function"]["name"] == "open_index"


def test_the_first_step_is_not_counted(tmp_path):
    trace = MadeUp()
    trace.process(1, "train.py")
    trace.span(1, "ProfilerStep#0", 0, 5000, **{"fsprof.began_earlier": True})
    trace.span(1, "wait for batch", 0, 4000)
    trace.steps(1, 10, (BACKWARD, 100, 100), start=5000)
    assert titles(trace, tmp_path) == []


def ranks(*steps, hosts=1):
    trace = MadeUp()
    for rank, parts in enumerate(steps):
        host = f"node{rank * hosts // len(steps)}"
        trace.process(rank + 1, f"rank {rank}", host=host, job=f"made up on {host}")
        trace.steps(rank + 1, 50, *parts)
    return trace


PROMPT = (("main;read_shard", 1, 0), (f"main;{BACKWARD}", 29, 5))
LATE = (("main;read_shard", 21, 0), (f"main;{BACKWARD}", 9, 5))


def test_the_late_rank_is_blamed_across_hosts_and_not_those_that_wait(tmp_path):
    (finding,) = ranks(PROMPT, PROMPT, PROMPT, LATE, hosts=2).report(tmp_path)["findings"]
    assert finding["title"] == (
        "rank 3 on node1 is late, which costs 67% of step time; "
        "it spends 21 ms a step in read_shard (train.py:7)"
    )
    assert finding["processes"] == [{"pid": 4, "host": "node1", "role": "rank 3"}] and finding["cost_s"] == 1


def test_most_ranks_can_be_late_at_once(tmp_path):
    (finding,) = ranks(PROMPT, LATE, LATE, LATE).report(tmp_path)["findings"]
    assert [process["role"] for process in finding["processes"]] == ["rank 1", "rank 2", "rank 3"]


def test_a_rank_that_computes_more_in_backward_is_late(tmp_path):
    (title,) = titles(ranks([(f"main;{BACKWARD}", 40, 10)], [(f"main;{BACKWARD}", 40, 38)]), tmp_path)
    assert title.startswith("rank 1 is late, which costs 70%")


def test_a_rank_that_got_less_of_a_busy_machine_is_not_blamed(tmp_path):
    lucky = (("main;augment", 20, 10), ("main;all_reduce", 30, 0))
    unlucky = (("main;augment", 45, 10), ("main;all_reduce", 5, 0))
    assert titles(ranks(lucky, unlucky), tmp_path) == []
    overworked = (("main;augment", 45, 22), ("main;all_reduce", 5, 0))
    assert "45 ms a step in augment" in titles(ranks(lucky, overworked), tmp_path)[0]


def test_a_rank_that_overslept_a_little_is_not_blamed_for_using_no_cpu_like_its_peer(tmp_path):
    lucky = (("main;pause", 20, 0), ("main;all_reduce", 10, 0))
    unlucky = (("main;pause", 28, 0), ("main;all_reduce", 2, 0))
    assert titles(ranks(lucky, unlucky), tmp_path) == []


def test_with_no_stacks_the_collectives_still_show_the_late_rank(tmp_path):
    trace = MadeUp()
    for rank, arrives in enumerate((6, 26)):
        pid = trace.process(rank + 1, f"rank {rank}")
        for start in range(0, 600, 30):
            trace.span(pid, f"ProfilerStep#{start // 30}", start, 30)
            trace.slice(pid, "cpu_op", "aten::mm", start + arrives - 5, 5)
            trace.span(pid, "gloo:all_reduce", start + arrives, 30 - arrives, tid=77)
    assert titles(trace, tmp_path) == [
        "rank 1 is late, which costs 67% of step time; "
        "it spends 21 ms a step in code outside spans and operators"
    ]


def test_equal_ranks_on_a_slow_network_and_ranks_of_two_jobs_have_no_straggler(tmp_path):
    assert titles(ranks(PROMPT, PROMPT), tmp_path) == []
    trace = ranks(PROMPT, PROMPT, LATE, LATE, hosts=2)
    for process in trace.processes:
        process["role"] = f"rank {process['pid'] % 2}"
    assert titles(trace, tmp_path) == []


def kineto(path, rank, *kernels, cpu=()):
    """Twenty steps of 10 ms, laid out as torch.profiler lays them out. Kernels are (name, start, length)."""
    trace = MadeUp()
    trace.slice("Spans", "Trace", "PyTorch Profiler (0)", 0, 200, tid="PyTorch Profiler")
    for step in range(20):
        trace.span(4242, f"ProfilerStep#{step}", 10 * step, 10)
        for name, start, length in cpu:
            trace.slice(4242, "python_function", name, 10 * step + start, length)
        for name, start, length in kernels:
            number = len(trace.events)
            trace.slice(
                4242, "cuda_runtime", "cudaLaunchKernel", 10 * step + start, 0.004, correlation=number
            )
            trace.slice(0, "kernel", name, 10 * step + start, length, tid=7, device=0, correlation=number)
    path.write_text(json.dumps({"distributedInfo": {"rank": rank}, "traceEvents": trace.events}))
    return path


def test_an_idle_gpu_is_put_down_to_what_the_cpu_did_in_the_gaps(tmp_path):
    cpu = [("train.py(30): log_metrics", 2, 6), ("json/encoder.py(183): encode", 2.5, 5)]
    report = report_of(kineto(tmp_path / "t.json", 0, ("gemm", 0, 2), ("gemm", 8, 2), cpu=cpu))
    (finding,) = losses(report)
    assert finding["title"] == (
        "GPU 0 of rank 0 is idle 60% of the time; "
        "meanwhile the CPU spends 100% of that time in log_metrics (train.py:30)"
    )
    assert report["gpus"][0]["kernels"] == [{"name": "gemm", "count": 40, "time_s": 0.08}]


def test_a_gpu_that_waits_for_launches_and_a_busy_one(tmp_path):
    tiny = [("add", number / 50, 0.005) for number in range(500)]
    (finding,) = losses(report_of(kineto(tmp_path / "t.json", 0, *tiny)))
    assert "CUDA graphs" in finding["advice"]
    (finding,) = report_of(kineto(tmp_path / "t.json", 0, ("gemm", 0, 9)))["findings"]
    assert (finding["kind"], finding["title"]) == (
        "hot-spot",
        "GPU 0 is busy for 90% of the job's time, longest in gemm",
    )


def test_the_rank_with_the_shortest_collective_kernels_is_the_late_one(tmp_path):
    prompt = kineto(tmp_path / "0.json", 0, ("gemm", 0, 4), ("ncclDevKernel_AllReduce", 4, 6))
    late = kineto(tmp_path / "1.json", 1, ("gemm", 0, 9), ("ncclDevKernel_AllReduce", 9, 1))
    assert [finding["title"] for finding in losses(report_of(prompt, late))] == [
        "rank 1 is late, which costs 50% of step time; its kernels take 9 ms a step, the others' 4 ms"
    ]


def test_a_gpu_that_waits_for_data_gets_one_finding_which_names_the_cause(tmp_path):
    trace = starved()
    trace.events.append({"ph": "M", "name": "process_name", "pid": 99, "args": {"name": "train.py / GPU 0"}})
    for step in range(20):
        trace.slice(99, "kernel", "gemm", 100 * step + 90, 10, device=0)
    report = trace.report(tmp_path)
    assert [finding["kind"] for finding in losses(report)] == ["input-starvation"]
    assert (report["gpus"][0]["role"], report["gpus"][0]["idle_s"]) == ("train.py", 1.71)


def test_compile_time_is_split_into_queue_job_and_compiler(tmp_path):
    trace = MadeUp()
    (
        trace.process(1, "train.py"),
        trace.process(2, "compile sidecar", 1),
        trace.process(3, "compile worker 0", 2),
    )
    trace.stacks(1, 0, ("main;_compile", 4000, 100), (f"main;{BACKWARD}", 1000, 1000))
    trace.stacks(2, 0, ("SimpleQueue.get", 5000, 0))
    for job in range(4):
        trace.events.append({"ph": "i", "name": f"submit compile job {job}", "pid": 1, "tid": 1, "ts": 0})
        trace.span(3, "compile job", 1000 * job, 1000)
        trace.span(3, "run g++", 1000 * job + 100, 800, command="g++ k.cpp")
    (finding,) = losses(trace.report(tmp_path))
    assert finding["title"] == (
        "Compiling takes 80% of the time of train.py; a job is queued for 1.5 s and runs for 1 s; "
        "g++ runs for 3.2 s in all"
    )
    assert "TORCHINDUCTOR_COMPILE_THREADS" in finding["advice"]


def test_collections_during_imports_are_no_finding_and_the_costlier_finding_comes_first(tmp_path):
    def collecting(stack, share):
        trace = starved()
        trace.stacks(trace.process(9, "indexer.py"), 0, (stack, 4000, 4000))
        for start in range(0, 4000, 100):
            trace.slice(9, "gc", "gc generation 2", start, 100 * share, tid=5, generation=2, collected=0)
        return [finding["kind"] for finding in losses(trace.report(tmp_path))]

    assert collecting("main;_find_and_load", 0.5) == ["input-starvation"]
    assert collecting("main;parse", 0.3) == ["input-starvation", "garbage-collection"]
    assert collecting("main;parse", 0.5) == ["garbage-collection", "input-starvation"]


@pytest.mark.parametrize(
    ("parent", "kinds"), [("serve;socket.accept", []), ("main;read_input", ["pool-idle"])]
)
def test_a_pool_that_waits_for_requests_is_not_too_idle(tmp_path, parent, kinds):
    trace = MadeUp()
    (
        trace.process(1, "server.py"),
        trace.process(2, "ForkPoolWorker-1", 1),
        trace.process(3, "ForkPoolWorker-2", 1),
    )
    for start in range(0, 5000, 1000):
        trace.stacks(1, start, (parent, 900, 0), ("ApplyResult.wait", 100, 0))
        for pid in (2, 3):
            trace.stacks(pid, start, ("worker;SimpleQueue.get", 900, 0), ("worker;answer", 100, 100))
    assert [finding["kind"] for finding in losses(trace.report(tmp_path))] == kinds


@pytest.mark.parametrize(("cpu", "count"), [(100, 0), (900, 1)])
def test_imports_that_only_a_busy_machine_made_slow_are_no_finding(tmp_path, cpu, count):
    trace = MadeUp()
    trace.stacks(trace.process(1, "pool.py"), 0, ("ApplyResult.wait", 2000, 0))
    for pid in (2, 3):
        trace.process(pid, f"SpawnPoolWorker-{pid}", 1)
        importing = ("_find_and_load", 1000, cpu), ("main;_find_and_load", 500, 0)
        trace.stacks(pid, 0, *importing, ("worker;task", 500, 0))
    assert len(titles(trace, tmp_path)) == count


@pytest.mark.parametrize(
    ("task", "wanted"),
    [
        (100, ["Only one of 8 workers (ForkPoolWorker-*) works at a time, while main (train.py:7) waits"]),
        (300, []),
    ],
)
def test_equal_tasks_that_trickle_in_are_not_called_uneven(tmp_path, task, wanted):
    trace = MadeUp()
    trace.stacks(trace.process(1, "pool.py"), 0, ("main;ApplyResult.wait", 4800, 0))
    for number in range(8):
        pid = trace.process(2 + number, f"ForkPoolWorker-{number}", 1)
        turns = [("worker;task", task, task), ("worker;SimpleQueue.get", 800 - task, 0)] * 5
        trace.stacks(pid, 0, ("worker;SimpleQueue.get", 1 + 100 * number, 0), *turns)
    assert titles(trace, tmp_path) == wanted


def test_many_slow_forks_are_start_up_cost(tmp_path):
    trace = MadeUp()
    trace.process(1, "big.py")
    for number in range(40):
        trace.slice(1, "fork", "fork", 50 * number, 40)
        trace.stacks(trace.process(10 + number, f"Process-{number}", 1), 50 * number + 40, ("task", 10, 10))
    assert titles(trace, tmp_path) == ["Forking 40 of Process-* takes 80% of the time"]


def test_missing_data_comes_last_and_only_for_real_losses(tmp_path):
    trace = starved()
    trace.hosts = [{"host": "h", "outcome": "traced", "reason": "this is the time before the last one ended"}]
    trace.processes[1] |= {"outcome": "exited", "reason": "it ended 2 s into the capture; it joined 1 s late"}
    trace.processes[2] |= {"collectors": {"gpu": "it did not use CUDA"}, "reason": ""}
    report = trace.report(tmp_path)
    assert len(losses(report)) == 1 and report["notes"] == ["This is the time before the last one ended."]

    trace.hosts.append({"host": "node7", "outcome": "failed", "reason": "ssh timed out"})
    trace.process(8, "stuck.py", outcome="unresponsive", reason="it is stopped")
    trace.processes[0] |= {"dropped": 5, "reason": "5 events were dropped: the disk is full"}
    trace.processes[2] |= {"collectors": {"ops": "it gave way"}, "reason": "operators: it gave way"}
    _, missing = losses(trace.report(tmp_path))
    assert missing["title"] == "Data is missing for 1 host and 3 processes"
    assert missing["evidence"] == [
        "host node7: ssh timed out",
        "train.py (pid 1): 5 events were dropped: the disk is full",
        "loader 1 (pid 3): ops: it gave way",
        "stuck.py (pid 8): unresponsive: it is stopped",
    ]


def test_steps_are_split_by_the_users_own_spans(tmp_path):
    trace = MadeUp()
    trace.steps(trace.process(1, "solve.py"), 10, ("main", 100, 100))
    for start in range(0, 1000, 100):
        trace.span(1, "assemble", start, 70), trace.span(1, "inner", start + 5, 50)
        trace.span(1, "solve", start + 70, 20)
    split = trace.report(tmp_path)["roles"][0]["steps"]["split"]
    assert [(part["name"], part["time_s"]) for part in split] == [
        ("assemble", 0.7),
        ("solve", 0.2),
        ("other", 0.1),
    ]


@pytest.mark.parametrize(
    ("function", "count"),
    [
        ("cudagraphify.<locals>.run", 0),
        ("make_graph_return_tuple.<locals>.wrapper", 0),
        ("compile_fx_inner", 1),
    ],
)
def test_running_a_compiled_graph_is_not_compiling(tmp_path, function, count):
    trace = MadeUp()
    trace.steps(trace.process(1, "train.py"), 20, (f"main;{function}", 40, 40), ("main", 60, 60))
    assert len(titles(trace, tmp_path)) == count


@pytest.mark.parametrize(("wait", "wanted"), [(1, []), (50, ["50% of loop time waits for data"])])
def test_the_first_batch_of_a_loop_with_no_steps_is_not_counted(tmp_path, wait, wanted):
    trace = MadeUp()
    trace.span(trace.process(1, "infer.py"), "wait for batch", 0, 1500)
    for end in range(1600, 3600, 100):
        trace.span(1, "wait for batch", end - wait, wait)
    assert titles(trace, tmp_path) == wanted


def test_a_span_around_several_steps_does_not_swallow_the_split(tmp_path):
    trace = MadeUp()
    trace.steps(trace.process(1, "solve.py"), 11, ("main", 100, 100))
    trace.span(1, "epoch", 0, 500), trace.span(1, "epoch", 500, 505)
    trace.span(1, "epoch", 1005, 95)  # the capture ends early in this one
    for start in range(0, 1100, 100):
        trace.span(1, "load", start + 10, 70), trace.span(1, "train", start + 80, 20)
    split = trace.report(tmp_path)["roles"][0]["steps"]["split"]
    assert {part["name"]: part["time_s"] for part in split} == {"load": 0.77, "train": 0.22, "other": 0.11}


@pytest.mark.parametrize("package", ["PIL", "torchvision", "transformers", "pandas"])
def test_a_well_known_package_is_not_the_users_code_in_a_kineto_trace(tmp_path, package):
    cpu = [("project/logs.py(30): log_images", 2, 6), (f"{package}/image.py(9): resize", 2.5, 5)]
    (finding,) = report_of(kineto(tmp_path / "t.json", 0, ("gemm", 0, 2), ("gemm", 8, 2), cpu=cpu))[
        "findings"
    ]
    assert finding["function"]["name"] == "log_images"


@pytest.mark.parametrize("tails", [(0,), (1,), (0, 1)])
def test_a_base_time_after_the_events_puts_files_on_one_clock(tmp_path, tails):
    paths = [kineto(tmp_path / f"{rank}.json", rank, ("gemm", 0, 9)) for rank in (0, 1)]
    for rank, path in enumerate(paths):
        top, base = json.loads(path.read_text()), {"baseTimeNanoseconds": 1759 * 10**15 + rank * 10**8}
        path.write_text(json.dumps(top | base if rank in tails else base | top))
    report = report_of(*paths)
    assert (report["duration_s"], report["processes"], len(report["gpus"])) == (0.3, 2, 2)


@pytest.mark.parametrize(
    ("busy", "idle", "kinds"),
    [
        (f"{CHILD};work", f"{CHILD};log_listener", []),
        ("BaseProcess._bootstrap;Worker.run", "BaseProcess._bootstrap;Listener.run", []),
        (f"{CHILD};work", f"{CHILD};work", ["pool-uneven"]),
    ],
)
def test_children_with_different_targets_are_no_pool(tmp_path, busy, idle, kinds):
    trace = MadeUp()
    trace.stacks(trace.process(1, "job.py"), 0, ("main;BaseProcess.join", 1000, 0))
    trace.stacks(trace.process(2, "Process-1", 1), 0, (f"{idle};SimpleQueue.get", 1000, 0))
    trace.stacks(trace.process(3, "Process-2", 1), 0, (busy, 1000, 1000))
    assert [finding["kind"] for finding in losses(trace.report(tmp_path))] == kinds


@pytest.mark.parametrize(("producer", "trainer"), [("produce", "train"), ("child", "child")])
def test_a_producer_with_the_trainers_kind_of_name_is_named_and_has_a_table(tmp_path, producer, trainer):
    trace = MadeUp()
    trace.stacks(trace.process(1, "job.py"), 0, ("main;BaseProcess.join", 1000, 0))
    for pid in (2, 3):
        trace.process(pid, f"Process-{pid}", 1), trace.process(pid + 2, f"Process-{pid + 2}", 1)
        trace.stacks(pid, 0, (f"{CHILD};{producer};decode", 1000, 1000))
        trace.steps(
            pid + 2, 10, (f"{CHILD};{trainer};SimpleQueue.get", 80, 0), (f"{CHILD};{trainer}", 20, 20)
        )
    report = trace.report(tmp_path)
    (finding,) = losses(report)
    assert finding["function"]["name"] == "decode" and [p["pid"] for p in finding["processes"]] == [2, 3]
    assert {role["role"]: role["by_self"][0]["name"] for role in report["roles"]} == {
        "job.py": "BaseProcess.join",
        "Process-* (no steps)": "decode",
        "Process-*": "SimpleQueue.get",
    }


@pytest.mark.parametrize(
    ("thread", "has_own_row", "wanted"), [(1, False, "parse"), (77, True, "render"), (77, False, "render")]
)
def test_collections_are_put_down_to_the_thread_that_set_them_off(tmp_path, thread, has_own_row, wanted):
    trace = MadeUp()
    trace.stacks(trace.process(1, "job.py"), 0, ("main;parse", 1000, 500))
    trace.thread(1, 77, "Thread-1", ("render", 1000, 500), has_own_row=has_own_row)
    trace.thread(1, 78, "Thread-2", ("heartbeat", 1000, 0), has_own_row=False)
    for start in range(0, 1000, 100):
        trace.slice(1, "gc", "gc generation 2", start, 40, tid=10**7 + 5, generation=2, thread=thread)
    (title,) = titles(trace, tmp_path)
    assert title.endswith(f"100% of it is set off in {wanted} (train.py:7)")


FETCH = "_BaseDataLoaderIter.__next__;_MapDatasetFetcher.fetch;decode;Module._call_impl"


def fetching_on_a_thread(main, thread, stepping):
    """Twenty rounds of 100 ms, in each of which another thread waits 60 ms for a batch."""
    trace = MadeUp()
    trace.process(1, "train.py")
    trace.stacks(1, 0, *main * 20)
    if thread:
        trace.thread(1, 77, "Thread-1", *thread * 20)
    for number in range(20):
        trace.span(1, "wait for batch", 100 * number, 60, tid=77)
        if stepping:
            trace.span(1, f"ProfilerStep#{number}", 100 * number, 100, tid=2 * 10**7)
    return trace


@pytest.mark.parametrize("stepping", [True, False])
def test_a_prefetching_threads_wait_counts_only_if_the_loop_waits_too(tmp_path, stepping):
    prefetch = [(f"prefetch;{FETCH}", 60, 60), ("prefetch", 40, 0)]
    for busy in (f"main;{BACKWARD}", "main;solve"):
        assert titles(fetching_on_a_thread([(busy, 100, 100)], prefetch, stepping), tmp_path) == []
    assert titles(fetching_on_a_thread([], [], stepping), tmp_path) == []  # with no stacks
    hungry = [("main;solve", 30, 30), ("main;SimpleQueue.get", 30, 0), ("main;solve", 40, 40)]
    (title,) = titles(fetching_on_a_thread(hungry, prefetch, stepping), tmp_path)
    assert title.startswith("30% of ") and "100% of that time in decode" in title


@pytest.mark.parametrize("stepping", [True, False])
@pytest.mark.parametrize(("main", "work"), [("main;Thread.join", "solve"), ("main;serve", BACKWARD)])
def test_a_loop_on_another_thread_can_starve(tmp_path, main, work, stepping):
    loop = [(f"train;{FETCH}", 60, 60), (f"train;{work}", 40, 40)]
    (title,) = titles(fetching_on_a_thread([(main, 100, 0)], loop, stepping), tmp_path)
    assert title.startswith("60% of ") and "100% of that time in decode" in title


@pytest.mark.parametrize(("tid", "count"), [(4242, 0), (77, 1)])
def test_kineto_tells_which_thread_steps(tmp_path, tid, count):
    trace = MadeUp()
    for step in range(20):
        trace.span(4242, f"ProfilerStep#{step}", 100 * step, 100, tid=tid)
        trace.slice(4242, "cpu_op", "aten::mm", 100 * step, 100)
        trace.span(
            4242, "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 100 * step, 60, tid=77
        )
    (tmp_path / "t.json").write_text(json.dumps(trace.events))
    assert len(losses(report_of(tmp_path / "t.json"))) == count


def test_a_wait_in_an_asyncio_task_is_its_threads(tmp_path):
    trace = starved()
    trace.name_row(1, 10**7 + 9, "MainThread task 1")
    trace.events = [e | {"tid": 10**7 + 9} if e["name"] == "wait for batch" else e for e in trace.events]
    trace.events = [event for event in trace.events if event["name"] != "SimpleQueue.get"]
    assert titles(trace, tmp_path)[0].startswith("90% of step time waits for data")


GET = ("worker;SimpleQueue.get", 1, 0)
PLAIN, MAPPED = ("worker;convert", 600, 600), ("worker;mapstar;convert", 600, 600)
FIRST, IDLE = ("worker;download", 600, 600), ("worker", 1, 1)


@pytest.mark.parametrize(
    ("source", "parent", "parts", "count"),
    [
        ("sample", "main", [FIRST, PLAIN], 0),  # samples miss the short receives between tasks
        ("sample", "main", [FIRST, MAPPED], 0),
        ("sample", "main;Pool.map", [FIRST, MAPPED], 1),
        ("sample", "main;Pool.map", [GET, FIRST, MAPPED], 0),
        ("sample", "main", [("worker;init_worker", 600, 600), PLAIN], 1),
        ("sample", "main", [GET, ("worker;init_shard", 600, 600), PLAIN], 0),
        ("function", "main", [IDLE, FIRST, GET, PLAIN], 1),
        ("function", "main", [IDLE, FIRST, ("worker;download;SimpleQueue.get", 1, 0), FIRST, GET, PLAIN], 1),
        ("function", "main", [IDLE, GET, FIRST, GET, PLAIN], 0),
        ("function", "main", [IDLE, FIRST, GET, FIRST, GET, PLAIN], 0),
        ("function", "main", [FIRST, GET, PLAIN], 0),  # the capture began during a task
    ],
)
def test_a_pools_first_tasks_are_not_its_initializer(tmp_path, source, parent, parts, count):
    trace = MadeUp()
    for pid in (2, 3):
        end = trace.stacks(trace.process(pid, f"ForkPoolWorker-{pid}", 1), 0, *parts)
        trace.events += [
            {"ph": "C", "name": "CPU (%)", "pid": pid, "ts": 1000 * ms, "args": {"value": 100}}
            for ms in (0, end)
        ]
    trace.stacks(trace.process(1, "pool.py"), 0, (f"{parent};ApplyResult.wait", end, 0))
    trace.events = [event | {"cat": f"python_{source}"} for event in trace.events]
    assert [finding["kind"] for finding in losses(trace.report(tmp_path))] == ["worker-start-up"] * count


def on_gpus(*uses, hosts=1):
    """Each use is a pid, a device, a kernel, and its start and length in each of twenty steps of 100 ms."""
    trace = MadeUp()
    for pid in sorted({use[0] for use in uses}):
        trace.steps(trace.process(pid, f"actor {pid}", host=f"node{pid % hosts}"), 20, ("main", 100, 100))
        trace.events.append(
            {"ph": "M", "name": "process_name", "pid": 90 + pid, "args": {"name": f"actor {pid} / GPU 0"}}
        )
    for pid, device, name, start, length in uses:
        for step in range(20):
            trace.slice(90 + pid, "kernel", name, 100 * step + start, length, device=device)
    return trace


def test_a_gpu_has_no_idle_time_if_any_process_on_it_lost_work(tmp_path):
    trace = on_gpus((1, 0, "gemm", 0, 20), (2, 0, "gemm", 20, 20))
    trace.processes[0]["gpu_lost"] = 1
    report = trace.report(tmp_path)
    assert losses(report) == [] and [gpu["idle_s"] for gpu in report["gpus"]] == [None, None]


@pytest.mark.parametrize("lost", [0, 20])
def test_a_rank_that_lost_kernels_is_not_compared_with_the_others(tmp_path, lost):
    trace = on_gpus((1, 0, "gemm", 0, 40), (1, 0, "ncclDevKernel_AllReduce", 40, 60), (2, 0, "gemm", 0, 99))
    for rank, name in enumerate(event for event in trace.events if event["ph"] == "M"):
        trace.processes[rank] |= {"role": f"rank {rank}", "gpu_lost": rank * lost}
        name["args"]["name"] = f"rank {rank} / GPU 0"
    kinds = [finding["kind"] for finding in losses(trace.report(tmp_path))]
    assert ("straggler" in kinds) == (not lost)


def test_a_gpu_that_two_processes_keep_busy_between_them_is_not_idle(tmp_path):
    report = on_gpus((1, 0, "gemm", 0, 50), (2, 0, "gemm", 50, 50)).report(tmp_path)
    assert losses(report) == [] and [gpu["idle_s"] for gpu in report["gpus"]] == [0, 0]
    (finding,) = on_gpus((1, 0, "gemm", 0, 20), (2, 0, "gemm", 20, 20)).report(tmp_path)["findings"]
    assert "is idle 59%" in finding["title"] and "other GPU" not in str(finding["evidence"])


@pytest.mark.parametrize(
    ("second", "hosts"),
    [
        ((2, 1, "gemm", 50, 50), 1),
        ((2, 0, "gemm", 50, 50), 2),
        ((2, 0, "gemm", 25, 50), 1),  # they work at once, so each has its own GPU 0
        ((2, 0, "ncclDevKernel_SendRecv", 50, 50), 1),
    ],
)
def test_two_half_idle_gpus_are_not_taken_for_one(tmp_path, second, hosts):
    (title,) = titles(on_gpus((1, 0, "gemm", 0, 50), second, hosts=hosts), tmp_path)
    assert "is idle 49%" in title


@pytest.mark.parametrize(
    ("uuids", "idle_s"), [("aabb", [0] * 4), ("abcd", [0.95] * 4), ("aacd", [0, 0, 0.95, 0.95])]
)
def test_uuids_say_who_shares_a_gpu_when_each_process_calls_its_own_gpu_0(tmp_path, uuids, idle_s):
    trace = on_gpus(*((pid, 0, "gemm", pid % 2 * 50, 50) for pid in range(1, 5)))
    for process, uuid in zip(trace.processes, uuids, strict=True):
        process["gpu_uuids"] = {"0": uuid}
    gpus = sorted(trace.report(tmp_path)["gpus"], key=lambda gpu: gpu["role"])
    assert [gpu["idle_s"] for gpu in gpus] == idle_s


@pytest.mark.parametrize(("length", "count"), [(0.005, 0), (30, 1)])
def test_a_gpu_that_its_process_barely_uses_is_not_called_idle(tmp_path, length, count):
    assert len(titles(on_gpus((1, 1, "gemm", 0, 99), (1, 0, "copy", 50, length)), tmp_path)) == count


@pytest.mark.parametrize(
    "sample", sorted((ROOT / "tests/samples").glob("trace-*")), ids=lambda path: path.name
)
def test_every_stored_trace_gives_a_report(lab, sample):
    assert json.loads(lab.fsprof("report", sample, "--json", "--html", "t.html").stdout)["roles"]
