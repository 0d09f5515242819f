"""Each kernel is named for the operator or span that must get it, or "none"."""

import random
from collections import Counter

import pytest

from forksafe_prof._spool import layout
from tests.report.made_up import report_of
from tests.support import Trace, require
from tests.worker.collectors.gpu.made_up import Process, export, make_spool

ID = "External id"


def causes(trace):
    """How many kernels of each name have each cause. A kernel and its call must agree."""
    marked = [event for event in trace.find(cat="cpu_op") + trace.spans() if event not in trace.steps()]
    names = {event["args"][ID]: event["name"] for event in marked}
    assert len(names) == len(marked)
    calls = trace.find(cat="cuda_runtime") + trace.find(cat="cuda_driver")
    of_calls = {call["args"].get("correlation"): call["args"].get(ID) for call in calls}
    kernels = trace.find(cat="kernel")
    assert all(kernel["args"].get(ID) == of_calls[kernel["args"]["correlation"]] for kernel in kernels)
    return Counter((k["name"], names[k["args"][ID]] if ID in k["args"] else "none") for k in kernels)


def assert_as_named(trace, kernels):
    found = causes(trace)
    assert [pair for pair in found if pair[0] != pair[1]] == [] and found.total() == kernels


@pytest.fixture
def exported(tmp_path):
    def run(*processes):
        make_spool(tmp_path / "spool", processes)
        export(tmp_path / "spool", tmp_path / "t.json")
        return Trace(tmp_path / "t.json")

    return run


def nested(pid):
    process = Process(pid)
    process.launch("none", 10)
    process.span("open", 100)
    process.span("open inside", 100)
    process.launch("open inside", 110)
    process.span("span", 200, 900)
    process.launch("span", 210)
    process.operator("linear", 300, 800, batch=1)  # it was open across a restart
    process.operator("empty", 305, 311)  # torch's clock has put its end into the launch
    process.launch("linear", 310)
    process.operator("addmm", 400, 500)
    process.launch("addmm", 410, 50)
    process.launch("addmm", 411, 5, call="cuLaunchKernel")  # inside the last, and it goes where that goes
    process.operator("view", 405, 410.5)
    process.operator("late", 511, 520)  # and its start
    process.launch("late", 510)
    process.span("span in operator", 600, 700)
    process.launch("span in operator", 610)
    process.launch("none", 620, thread=pid + 1)
    process.span("other thread", 630, 650, thread=pid + 1)
    process.launch("other thread", 640, thread=pid + 1)
    process.operator("all_reduce", 710, 790, flags=layout.IS_ASYNC)
    process.span("some task", 715, 780, task=1)
    process.launch("linear", 720)
    return process


@pytest.mark.parametrize("order", [1, -1], ids=["calls first", "kernels first"])
def test_work_gets_the_innermost_operator_or_span_of_its_own_thread_and_process(exported, order):
    processes = nested(100), nested(200)
    for process in processes:
        process.gpu = process.gpu[::order]
    assert_as_named(exported(*processes), 22)


def test_a_call_is_on_its_operators_row_where_it_nests_there(exported, perfetto, tmp_path):
    trace = exported(nested(100))
    calls = trace.find(cat="cuda_runtime")
    moved = [call for call in calls if trace.track_name(call) == "MainThread operators"]
    assert [call["ts"] for call in calls if call not in moved] == [310, 410, 411, 510, 620, 640]
    assert {call["args"]["thread"] for call in moved} == {100}
    export(tmp_path / "spool", tmp_path / "t.pftrace")
    joined = """select count(*) as n from slice a join slice b
                on extract_arg(a.arg_set_id, '{0}') = extract_arg(b.arg_set_id, '{0}')
                where a.category = 'kernel' and b.category != 'kernel' and a.name = b.name"""
    for name, key in ("t.json", "args.External id"), ("t.pftrace", "debug.External id"):
        assert perfetto.errors(tmp_path / name) == []
        found = perfetto.query(tmp_path / name, joined.format(key), "select count(*) as n from flow")
        assert found == [[{"n": 9}], [{"n": 11}]]


def test_a_process_that_made_no_cuda_call_has_no_ids(exported):
    process = Process(100)
    process.span("span", 10, 50), process.operator("add", 20, 30)
    trace = exported(process)
    assert [event["args"] for event in trace.spans() + trace.find(cat="cpu_op")] == [{}, {}]


def test_a_graphs_work_has_no_id_where_cuptis_number_may_be_another_calls(exported):
    process = Process(100)
    process.note("gpu.wrong_graph_ids", "1")
    process.span("span", 10, 50)
    process.launch("node", 20, call="cudaGraphLaunch", graph=5)
    trace = exported(process)
    assert (
        ID in trace.find(name="cudaGraphLaunch")[0]["args"] and ID not in trace.find(name="node")[0]["args"]
    )


def backward(process, torch_thread, thread, kernel, start=1000, nodes=20, batch=0):
    """Operators of 90 in every 100 microseconds, with a launch in each."""
    for at in range(start, start + 100 * nodes, 100):
        process.operator(f"node {torch_thread}", at, at + 90, torch_thread, batch=batch)
        process.launch(kernel, at + 40, 8, thread)


def test_torchs_threads_are_told_apart_from_each_other_and_from_threads_that_launch_meanwhile(exported):
    process = Process(100)
    backward(process, 2, 102, "node 2")
    backward(process, 3, 103, "node 3", start=1055)  # as for a second GPU
    for at in range(1000, 3000, 100):
        process.launch("none", at + 20, thread=100)  # the main thread has its own number
        process.launch("none", at + 20 + at // 100 % 2 * 27, thread=104)  # half are between the third's
        process.launch(None, at + 25, thread=105, call="cudaEventQuery")
    for at in range(1000, 3000, 100):
        process.launch("none", at + 93, thread=104)
    for at in range(1060, 1085, 5):
        process.launch("none", at, thread=106)  # one burst
    trace = exported(process)
    assert_as_named(trace, 105)
    assert {trace.track_name(operator) for operator in trace.find(cat="cpu_op")} == {
        "thread 102 operators",
        "thread 103 operators",
    }


def test_a_thread_whose_launches_cross_the_edges_of_operators_is_not_theirs(exported):
    process = Process(100)
    backward(process, 2, 102, "node 2")
    for at in range(1000, 3000, 100):
        process.operator("view", at + 14, at + 16, 2)
        process.launch("none", at + 10, 10, thread=103)
    assert_as_named(exported(process), 40)


def test_a_stray_launch_and_a_pause_in_torchs_profiler_do_not_cost_the_rest_their_operators(exported):
    process = Process(100)
    backward(process, 2, 102, "node 2", nodes=30)
    process.launch("none", 3993, thread=102)
    process.operator("main", 3990, 3999)
    for at in range(4100, 5000, 100):
        process.launch("none", at, thread=102)
    backward(process, 2, 102, "node 2", start=5000, nodes=30, batch=1)
    assert_as_named(exported(process), 70)


@pytest.mark.parametrize("twice", ["launches", "operators"])
def test_a_match_that_is_not_the_only_one_is_not_guessed(exported, twice):
    process = Process(100)
    backward(process, 2, 102, "none")
    for at in range(1000, 3000, 100):
        if twice == "launches":
            process.launch("none", at + 60, thread=103)
        else:
            process.operator("node 3", at + 10, at + 80, 3)
    trace = exported(process)
    assert_as_named(trace, 40 if twice == "launches" else 20)
    assert trace.track_name(trace.find(name="node 2")[0]) == "torch thread 2 operators"


def test_damaged_operators_and_gpu_records_still_export(tmp_path):
    dice, spool, process = random.Random(1), tmp_path / "spool", nested(100)
    backward(process, 2, 102, "node 2", nodes=6)
    make_spool(spool, [process])
    for _ in range(200):
        victim = dice.choice(sorted(spool.glob("*-1-[12]-*.seg")))
        whole = victim.read_bytes()
        data = bytearray(whole)
        for _ in range(5):
            data[dice.randrange(len(data))] = dice.choice([0, 255, dice.randrange(256)])
        victim.write_bytes(data)
        export(spool, tmp_path / "t.json")
        assert Trace(tmp_path / "t.json").spans(name="span")
        victim.write_bytes(whole)


@pytest.mark.torch
def test_real_operators_get_their_kernels_on_torchs_own_thread_too(gpu):
    require("torch")
    gpu.run("""
        import torch, warnings
        warnings.simplefilter("ignore")
        torch.set_num_interop_threads(1)
        device, library = Device(), torch.library.Library("my", "DEF")
        def define(name):
            library.define(f"{name}(Tensor x) -> Tensor")
            launch = lambda x: (device.launch(3, f"my::{name}"), x + 1)[1]
            library.impl(name, launch, "CompositeExplicitAutograd")
        define("here"), define("there")
        # Without a GPU, autograd has no threads. A fork hands torch's profiler to a thread in the same way.
        script = torch.jit.CompilationUnit('''
        def there(x): return torch.ops.my.there(x)
        def forked(x): return torch.jit.wait(torch.jit.fork(there, x))
        ''')
        with fp.trace("t.json", gpu=True, ops=True):
            for _ in range(8):
                with fp.span("step"):
                    device.launch(1, "step")
                    script.forked(torch.ops.my.here(torch.ones(1)))
                    device.launch(1, "step")  # the script's own range may still be open, on torch's thread
            device.synchronise()
    """)
    trace = gpu.trace("t.json")
    assert_as_named(trace, 64)
    (work,) = report_of(trace.path)["gpus"]
    assert {row["name"] for row in work["by_operator"]} == {"my::here", "my::there", "(no operator)"}
    times_s = {row["name"]: row["time_s"] for row in work["kernels"]}
    assert all(row["time_s"] == times_s.get(row["name"], times_s["step"]) for row in work["by_operator"])
    assert trace.find(name="my::here")[0]["tid"] != trace.find(name="my::there")[0]["tid"]
