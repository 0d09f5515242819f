"""Small traces in the shapes that Kineto writes for other releases and devices. Times are milliseconds."""

import json

from tests.report.made_up import MadeUp, losses, report_of

PID, AUTOGRAD = 40, 41
NODE = "autograd::engine::evaluate_function: "


def saved(trace, path):
    path.write_text(json.dumps({"traceEvents": trace.events}))
    return path


def split_of(role):
    return {part["name"]: round(1000 * part["time_s"], 1) for part in role["steps"]["split"]}


def torch_1_9(path, start=0):
    """Four steps of 100 ms, 0.1 of which is between two ranges. The GPU runs 20 ms past the last."""
    trace = MadeUp()
    trace.events.append({"ph": "M", "name": "process_name", "pid": PID, "tid": 0, "args": {"name": "python"}})
    for step in range(4):
        at, loader = start + 100 * step, "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
        ranges = (f"ProfilerStep#{step}", 0, 99.9 + 0.1 * (step == 3)), (loader, 0, 50), ("aten::to", 50, 5)
        for name, offset, length in (*ranges, ("Optimizer.zero_grad#SGD.zero_grad", 70, 5)):
            trace.slice(PID, "Operator", name, at + offset, length, str(PID))
        callers = {
            "Call stack": "/env/site-packages/torch/nn/modules/conv.py(440): forward;train.py(46): <module>"
        }
        trace.slice(PID, "Operator", "aten::conv2d", at + 55, 15, str(PID), **callers)
        trace.slice(PID, "Operator", "ConvolutionBackward", at + 75, 20, str(AUTOGRAD))
        for number, (tid, offset) in enumerate([(PID, 60), (AUTOGRAD, 90)], 2 * step):
            trace.slice(PID, "Runtime", "cudaLaunchKernel", at + offset, 0.01, str(tid), correlation=number)
            trace.slice(0, "Kernel", "conv", at + offset, 30, "stream 7", device=0, correlation=number)
    return saved(trace, path)


def test_the_last_step_ends_with_its_gpu_work_and_the_gpu_is_idle_from_the_first(tmp_path):
    report = report_of(torch_1_9(tmp_path / "t.json"))
    (role,), (gpu,) = report["roles"], report["gpus"]
    assert (role["steps"]["count"], role["steps"]["mean_s"]) == (4, 0.105)
    assert (gpu["role"], gpu["time_s"], gpu["idle_s"]) == ("python", 0.42, 0.18)
    wanted = {
        "wait for data": 200,
        "backward": 80,
        "forward": 60,
        "optimizer": 20,
        "aten::to": 20,
        "other": 40,
    }
    assert split_of(role) == wanted
    assert {row["name"] for row in gpu["by_operator"]} == {"aten::conv2d", "ConvolutionBackward"}
    assert {(row["name"], row["line"]) for row in gpu["by_line"]} == {("<module>", 46), ("(backward)", 0)}
    assert "num_workers" in losses(report)[0]["advice"]


def test_two_such_traces_merged_have_the_findings_of_each(lab):
    paths = [torch_1_9(lab.folder / name, start) for name, start in (("a.json", 0), ("b.json", 9000))]
    assert "2 processes" in lab.fsprof("merge", *paths, "-o", "both.json").stdout
    alone = [finding["title"] for path in paths for finding in losses(report_of(path))]
    assert [finding["title"] for finding in losses(report_of(lab.folder / "both.json"))] == alone
    assert len(alone) == 2


def test_the_range_that_the_last_call_of_step_begins_is_no_whole_step(tmp_path):
    def steps(operators_in_last):
        trace = MadeUp()
        trace.span(PID, "ProfilerStep#1", 0, 100), trace.span(PID, "ProfilerStep#2", 100, 2)
        for at in [*range(30), *(100 + number / 20 for number in range(operators_in_last))]:
            trace.slice(PID, "cpu_op", "aten::add", at, 0.01)
        found = report_of(saved(trace, tmp_path / "t.json"))["roles"][0]["steps"]
        return found["count"], found["mean_s"], found["unfinished_s"]

    assert steps(0) == (1, 0.1, 0.002)
    assert steps(30) == (2, 0.051, 0)  # the first was slow, as a first step is


def test_backward_on_autograds_thread_with_its_collectives(tmp_path):
    trace = MadeUp()
    for at in 0, 100:
        (
            trace.span(PID, f"ProfilerStep#{at}", at, 100),
            trace.span(PID, "Optimizer.step#SGD.step", at + 90, 10),
        )
        trace.slice(PID, "cpu_op", "aten::mm", at, 5), trace.slice(PID, "cpu_op", "aten::relu", at + 15, 5)
        for name, offset, length in ("MmBackward0", 20, 40), ("torch::autograd::AccumulateGrad", 70, 20):
            trace.slice(PID, "cpu_op", NODE + name, at + offset, length, AUTOGRAD)
        trace.span(PID, "nccl:all_reduce", at + 75, 4, tid=AUTOGRAD)
    (role,) = report_of(saved(trace, tmp_path / "t.json"))["roles"]
    assert split_of(role) == {"backward": 132, "forward": 40, "optimizer": 20, "collectives": 8}


def test_an_mtia_is_a_device_and_no_process(tmp_path):
    trace = MadeUp()
    trace.events.append(
        {"ph": "M", "name": "process_labels", "pid": 9, "tid": 0, "args": {"labels": "MTIA 9"}}
    )
    trace.span(PID, "ProfilerStep#1", 0, 100), trace.slice(PID, "cpu_op", "aten::mm", 0, 60)
    trace.slice(PID, "mtia_runtime", "runFunction", 1, 58, correlation=5)
    trace.slice(9, "mtia_ccp_events", "fc", 5, 50, 4, correlation=5)
    trace.slice(9, "mtia_ccp_events", "dma_request", 70, 10, 4)
    report = report_of(saved(trace, tmp_path / "t.json"))
    (gpu,) = report["gpus"]
    assert (report["processes"], gpu["device"], gpu["idle_s"], gpu["time_s"]) == (1, "MTIA 9", 0.04, 0.1)
    wanted = [("aten::mm", 0.05, 0), ("(no operator)", 0, 0.01)]
    assert [(row["name"], row["time_s"], row["copy_s"]) for row in gpu["by_operator"]] == wanted


def test_gpu_work_long_after_the_last_step_is_no_part_of_it(tmp_path):
    trace = MadeUp()
    trace.span(PID, "ProfilerStep#1", 0, 100)
    trace.slice(PID, "cuda_runtime", "cudaLaunchKernel", 500, 1, correlation=1)
    trace.slice(0, "kernel", "evaluate", 500, 10, 7, device=0, correlation=1)
    assert report_of(saved(trace, tmp_path / "t.json"))["roles"][0]["steps"]["mean_s"] == 0.1


def test_with_no_stacks_a_closures_passes_are_still_not_the_optimizer(tmp_path):
    """Lightning zeroes between forward and backward. LBFGS calls its closure again, after work of its own."""
    trace = MadeUp()
    trace.span(PID, "ProfilerStep#1", 0, 100), trace.span(PID, "Optimizer.step#LBFGS.step", 0, 100)
    for name, at, length in ("mm", 0, 10), ("dot", 32, 18), ("mm", 52, 10), ("add_", 82, 18):
        trace.slice(PID, "cpu_op", f"aten::{name}", at, length)
    for at in 10, 50:
        trace.span(PID, "Optimizer.zero_grad#LBFGS.zero_grad", at, 2)
    for at in 12, 24, 62, 74:
        trace.slice(PID, "cpu_op", NODE + "MmBackward0", at, 8, AUTOGRAD)
    (role,) = report_of(saved(trace, tmp_path / "t.json"))["roles"]
    assert split_of(role) == {"forward": 20, "backward": 40, "optimizer": 40}
