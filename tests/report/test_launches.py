"""Time by operator and by module, and a GPU's time by what launched it. Times are milliseconds."""

import io
import json
from itertools import count

from forksafe_prof._cli.report_text import show_report
from tests.report.made_up import BACKWARD, MadeUp, report_of

OPERATORS, AUTOGRAD, GPU = 2 * 10**7, 2 * 10**7 + 1, 10**7
_correlations = count(1)


def job():
    trace = MadeUp()
    trace.process(1, "train.py")
    trace.name_row(1, 1, "MainThread")
    trace.name_row(1, OPERATORS, "MainThread operators")
    return trace


def launch(trace, at, name, length, tid=1, cat="kernel", **ids):
    """The work runs much later, as behind a queue."""
    number = next(_correlations)
    trace.slice(1, "cuda_runtime", "cudaLaunchKernel", at, 0.01, tid, correlation=number, **ids)
    trace.slice(GPU, cat, name, 50 + 3 * at, length, 7, device=0, correlation=number)


def operator(trace, name, at, length, tid=OPERATORS, **args):
    trace.slice(1, "cpu_op", name, at, length, tid, **args)


def in_ms(rows, *keys):
    return [(row["name"], *(round(1000 * row[key], 3) for key in keys)) for row in rows]


def lines_of(gpu):
    return {(row["name"], row["line"]): round(1000 * row["time_s"], 3) for row in gpu["by_line"]}


def test_operators_by_self_time_count_and_shape_beside_samples(tmp_path):
    trace = job()
    trace.stacks(1, 0, ("main", 100, 100))
    for at, shapes in (0, [[2, 3]]), (20, [[2, 3]]), (40, [[9, 9]]):
        operator(trace, "aten::linear", at, 10, **{"Input Dims": shapes})
        operator(trace, "aten::t", at, 1)
        operator(trace, "aten::addmm", at + 2, 7, **{"Input Dims": shapes})
    trace.span(1, "Optimizer.step#SGD.step", 60, 30, tid=OPERATORS)
    (role,) = trace.report(tmp_path)["roles"]
    assert in_ms(role["operators"], "self_s") == [("aten::addmm", 21), ("aten::linear", 6), ("aten::t", 3)]
    assert {row["count"] for row in role["operators"]} == {3}
    assert role["operators_by_shape"][:2] == [
        {"name": "aten::addmm", "count": 2, "self_s": 0.014, "shapes": "[[2, 3]]"},
        {"name": "aten::addmm", "count": 1, "self_s": 0.007, "shapes": "[[9, 9]]"},
    ]


def test_modules_have_paths_and_a_lists_items_share_one(tmp_path):
    def inside(*names):
        return ";".join(["main", *(f"nn.Module: {name};Module._call_impl" for name in names)])

    trace = job()
    parts = [(inside("GPT", "lm_head (Linear)"), 50), (inside("GPT"), 1), (inside("GPT", "Loss"), 2)]
    parts += [(inside("GPT", f"h.{n} (Block)", "mlp (Sequential)", "0 (Linear)"), 10) for n in range(3)]
    parts += [(inside("DistributedDataParallel", "module (GPT)", "lm_head (Linear)"), 5)]
    parts += [(inside("Block", "mlp (Sequential)").replace("main", f"main;{BACKWARD}"), 9)]  # repeated there
    trace.stacks(1, 0, *((stack, length, length) for stack, length in parts))
    rows = trace.report(tmp_path)["roles"][0]["modules"]
    wanted = [("GPT.lm_head", 55, 55), ("GPT.h.*.mlp.0", 30, 30), ("Loss", 2, 2), ("GPT", 1, 88)]
    assert in_ms(rows, "self_s", "total_s") == wanted
    assert [row["class"] for row in rows] == ["Linear", "Linear", None, None]


def test_work_goes_to_the_innermost_operator_and_span_at_its_launch(tmp_path):
    trace = job()
    trace.span(1, "step", 0, 20), trace.span(1, "encode", 0, 10)
    operator(trace, "aten::linear", 1, 4), operator(trace, "aten::addmm", 2, 1)
    operator(trace, "aten::other", 0, 30, tid=99)  # another thread's
    launch(trace, 2.5, "gemm", 2), launch(trace, 4, "bias", 1), launch(trace, 15, "bare", 0.5)
    operator(trace, "aten::copy_", 21, 1), launch(trace, 21.5, "Memcpy", 9, cat="gpu_memcpy")
    trace.slice(GPU, "kernel", "launched before the capture", 0, 0.25, 7, device=0, correlation=0)
    (gpu,) = trace.report(tmp_path)["gpus"]
    wanted = [
        ("aten::addmm", 2, 0),
        ("aten::linear", 1, 0),
        ("(no operator)", 0.75, 0),
        ("aten::copy_", 0, 9),
    ]
    assert in_ms(gpu["by_operator"], "time_s", "copy_s") == wanted
    assert in_ms(gpu["by_span"], "time_s") == [("encode", 3), ("step", 0.5), ("(no span)", 0.25)]
    assert gpu["by_line"] == gpu["by_module"] == []


def test_backward_on_autograds_thread_goes_to_the_line_and_span_that_wait_for_it(tmp_path):
    trace = job()
    trace.name_row(1, AUTOGRAD, "torch thread 2 operators")
    trace.states(1, ("main:4", 10, "run"), (f"main:5;{BACKWARD.replace(';', ':1;')}:1", 10, "lock"))
    trace.span(1, "learn", 10, 10)
    operator(trace, "autograd::engine::evaluate_function: MmBackward0", 11, 9, AUTOGRAD, **{"External id": 1})
    operator(trace, "aten::mm", 12, 2, AUTOGRAD, **{"External id": 2})
    launch(trace, 13, "gemm", 3, tid=8, **{"External id": 2})
    launch(trace, 5, "of a library's thread", 1, tid=9)
    (gpu,) = trace.report(tmp_path)["gpus"]
    assert [in_ms(gpu[table], "time_s")[:1] for table in ("by_operator", "by_span")] == [
        [("aten::mm", 3)],
        [("learn", 3)],
    ]
    assert lines_of(gpu) == {("main", 5): 3, ("(unknown)", 0): 1}


def gpu_bound(sighted_steps):
    """Each step launches from lines 3 and 4 for 1 ms, and then waits at line 5, where most samples fall."""
    trace, samples, last = job(), [], 0
    for step in range(20):
        at = 100 * step + 10
        for offset, name, length in (0, "mm", 60), (0.5, "relu", 30):
            operator(trace, f"aten::{name}", at + offset, 0.4)
            launch(trace, at + offset + 0.1, name, length)
        if step in sighted_steps:
            seen, line, module = (at + 0.7, 4, "act") if step % 2 else (at + 0.2, 3, "head")
            inner = f"nn.Module: {module} (M):0;Module._call_impl:9;Linear.forward:9"
            samples += [("main:5", seen - 8 - last, "other"), (f"main:{line};{inner}", 8, "run")]
            last = seen
    return trace.states(1, *samples, ("main:5", 2000 - last, "other"))


def test_a_launch_that_no_sample_saw_is_not_blamed_on_the_wait_after_it(tmp_path):
    (gpu,) = gpu_bound(range(3, 9)).report(tmp_path)["gpus"]
    assert lines_of(gpu) == {("main", 3): 1200, ("main", 4): 600}
    assert in_ms(gpu["by_module"], "time_s") == [("head", 1200), ("act", 600)]
    assert not any(row["near_s"] for row in gpu["by_line"])


def test_with_too_few_samples_inside_launches_a_line_is_only_called_near(tmp_path):
    report, text = gpu_bound([4]).report(tmp_path), io.StringIO()
    show_report(report, text)
    assert in_ms(report["gpus"][0]["by_line"], "time_s", "near_s") == [("main", 1740, 1740), ("main", 60, 0)]
    assert "near main (train.py:5)" in text.getvalue()


def test_a_sample_elsewhere_in_an_operator_written_in_python_did_not_see_the_launch(tmp_path):
    trace = job()
    for at in range(0, 100, 10):
        operator(trace, "MyFunction", at, 9), launch(trace, at + 1, "mine", 1)
        trace.states(1, ("main:2;forward:8", 5, "run"), ("main:3", 5, "run"), start=at)
    (gpu,) = trace.report(tmp_path)["gpus"]
    assert in_ms(gpu["by_line"], "time_s", "near_s") == [("forward", 10, 10)]


def test_exact_calls_give_the_function_and_the_module(tmp_path):
    trace = MadeUp()
    for name in "train.py(3): main", "nn.Module: Linear_0", "torch/nn/modules/linear.py(9): forward":
        trace.slice(1, "python_function", name, 0, 10)
    launch(trace, 5, "gemm", 2)
    (tmp_path / "t.json").write_text(json.dumps({"traceEvents": trace.events}))
    (gpu,) = report_of(tmp_path / "t.json")["gpus"]
    assert (lines_of(gpu), gpu["has_lines"]) == ({("main", 3): 2}, False)
    assert in_ms(gpu["by_module"], "time_s") == [("Linear_0", 2)]
