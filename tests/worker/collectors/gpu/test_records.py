"""Records built from NVIDIA's headers, through the real cuptiActivityGetNextRecord, to Kineto's layout."""

import json

import pytest

from stress.gpu.device import SPIN_DEMANGLED
from tests.support import ROOT, within
from tests.worker.collectors.gpu.fetch import HTA
from tests.worker.collectors.gpu.stand_ins import HERE, compile_against
from tests.worker.collectors.gpu.support import kernels, launcher, only_process

NATIVE = ROOT / "src/forksafe_prof/_native/cupti"


@pytest.mark.parametrize("cuda", [12, 13])
def test_our_offsets_are_those_of_the_real_headers(stand_ins, cuda, tmp_path):
    done = compile_against(cuda, "-fsyntax-only", f"-iquote{NATIVE}", HERE / "offsets.c")
    assert done.returncode == 0, done.stderr
    shifted = (NATIVE / "abi.h").read_text().replace("unused_84[2]", "unused_84[1]")
    (tmp_path / "abi.h").write_text(shifted)
    assert (
        '"correlation"'
        in compile_against(cuda, "-fsyntax-only", f"-iquote{tmp_path}", HERE / "offsets.c").stderr
    )


@pytest.mark.parametrize("gpu", [12, 13], indirect=True)
def test_each_kind_of_record_has_kinetos_names_and_arguments(gpu):
    gpu.run("""
        device = Device()
        with fp.trace("t.json", gpu=True), fp.span("work"):
            device.launch(1, duration_ns=30_000, shape=(2, 3, 4, 32, 5, 6), shared_bytes=1000)
            device.fill_and_copy(4000)
            device.call("cuMemcpyPeer", None, None, None, None, ctypes.c_size_t(6000))
            device.call("standInRuntimeLaunch", b'_Z not "mangled" \\xff')
            device.call("standInRuntimeLaunch", None)
            device.synchronise()
    """)
    trace = gpu.trace("t.json")
    kernel, odd, unnamed = trace.find(cat="kernel")
    (fill,), (copy, peer) = trace.find(cat="gpu_memset"), trace.find(cat="gpu_memcpy")
    works = [kernel, fill, copy, peer, odd, unnamed]
    assert [work["name"] for work in works] == [
        SPIN_DEMANGLED,
        "Memset (Device)",
        "Memcpy HtoD (Pageable -> Device)",
        "Memcpy PtoP (Device -> Device)",
        '_Z not "mangled" \ufffd',
        "unnamed kernel",
    ]
    calls = {
        e["args"]["correlation"]: e for e in trace.find(cat="cuda_driver") + trace.find(cat="cuda_runtime")
    }
    sources = [calls[work["args"].pop("correlation")] for work in works]
    assert [(call["cat"], call["name"]) for call in sources] == [
        *(("cuda_driver", name) for name in ("cuLaunchKernel", "cuMemsetD8", "cuMemcpyHtoD", "cuMemcpyPeer")),
        *[("cuda_runtime", "cudaLaunchKernel")] * 2,
    ]
    common = {"stream": 7, "External id": 1, "graph id": 0, "graph node id": 0}
    assert (kernel["dur"], kernel["tid"]) == (30, 7)
    assert kernel["args"] == common | {
        "queued": 0,
        "device": 0,
        "context": 1,
        "registers per thread": 24,
        "shared memory": 1048,
        "grid": [2, 3, 4],
        "block": [32, 5, 6],
        "blocks per SM": 1.5,
        "warps per SM": 45,
    }
    assert copy["args"] == common | {"device": 0, "context": 1, "bytes": 4000, "memory bandwidth (GB/s)": 2}
    assert fill["args"] == copy["args"] | {"memory bandwidth (GB/s)": 4}
    assert peer["args"] == common | {
        "fromDevice": 2,
        "inDevice": 2,
        "toDevice": 4,
        "fromContext": 3,
        "inContext": 1,
        "toContext": 5,
        "bytes": 6000,
        "memory bandwidth (GB/s)": 3,
    }
    assert peer["pid"] != kernel["pid"] and kernel["pid"] not in trace.processes

    (span,) = trace.spans(name="work")
    assert all(within(span, event) for event in works + sources)
    assert {(call["pid"], call["tid"]) for call in sources} == {(span["pid"], span["tid"])}
    ends = {
        side: {e["id"]: (e["pid"], e["tid"], e["ts"]) for e in trace.find(cat="ac2g", ph=side)}
        for side in "sf"
    }
    assert sorted((ends["s"][key], ends["f"][key]) for key in ends["s"]) == [
        tuple((e["pid"], e["tid"], e["ts"]) for e in pair) for pair in zip(sources, works, strict=True)
    ]

    (device,) = trace.data["deviceProperties"]
    assert (device["id"], device["name"], device["totalGlobalMem"]) == (0, "Stand-in GPU", 80 << 30)
    assert (device["numSms"], device["warpSize"], len(device)) == (16, 10, 14)
    assert trace.data["cupti_version"] == {12: 26, 13: 130001}[gpu.stand_ins.cuda]
    assert only_process(trace)["collectors"]["gpu"] == "ok"


def test_perfetto_keeps_every_kernel_of_overlapping_graphs_in_two_processes(gpu, perfetto):
    trace = gpu.record("""
        def work():
            device = Device()
            graph = device.make_graph(4, "node")
            for _ in range(3):
                with fp.span("replay"):
                    device.call("cuGraphLaunch", *graph)
            device.synchronise()
        in_child(work), in_child(work)
    """)
    nodes = trace.find(cat="kernel")
    assert len(nodes) == 24 and {node["args"]["graph id"] for node in nodes} == {5}
    assert len({(node["pid"], launcher(trace, node)["pid"]) for node in nodes}) == 2
    assert {trace.track_name(node) for node in nodes} == {"stream 13", "stream 13 (overlap 1)"}
    arrows = """select count(*) as n, count(distinct b.track_id) as tracks
                from flow join slice a on a.id = slice_out join slice b on b.id = slice_in
                where a.name = 'cuGraphLaunch' and b.category = 'kernel'"""
    errors = "select name from stats where value != 0 and severity != 'info'"
    assert perfetto.query(trace.path, errors, arrows) == [[], [{"n": 24, "tracks": 4}]]


def test_many_buffers_from_threads_that_keep_the_gil(gpu):
    """CUPTI calls back under the lock that a launch waits for, so to take the GIL would deadlock."""
    trace = gpu.record("""
        device = Device(ctypes.PyDLL)
        threads = [threading.Thread(target=device.run, args=(2500, f"k{n}", 10)) for n in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    """)
    assert kernels(trace) == {"k0": 2500, "k1": 2500, "k2": 2500}
    assert len({call["tid"] for call in trace.find(name="cuLaunchKernel")}) == 3
    assert len(trace.find(cat="ac2g", ph="f")) == 7500


def test_dropped_and_unfinished_records_are_counted(gpu):
    program = """
    device = Device()
    with fp.trace("t.json", gpu=True):
        device.run(20, "short")
        device.launch(2, "endless", 10**12)
    """
    gpu.run(program, env={"STAND_IN_DROP": 5})
    trace = gpu.trace("t.json")
    process = only_process(trace)
    assert (kernels(trace), process["dropped"]) == ({"short": 16}, 6)
    assert "dropped 4 records" in process["reason"] and "2 operations had not finished" in process["reason"]


def test_records_past_the_budget_are_dropped_and_the_job_goes_on(gpu):
    program = """
    Device().run(3000)
    """
    trace = gpu.record(program, "--max-size", "100KB")
    assert sum(kernels(trace).values()) < 3000 and "--max-size" in only_process(trace)["reason"]
    assert kernels(trace) or any(event["name"].startswith("left out: ") for event in trace.events)


def test_holistic_trace_analysis_computes_a_temporal_breakdown(gpu):
    if not HTA.is_dir():
        pytest.skip("HolisticTraceAnalysis is missing: python -m tests.worker.collectors.gpu.fetch")
    (gpu.folder / "traces").mkdir()
    gpu.run("""
        device = Device()
        with fp.trace("traces/t.json", gpu=True):
            for _ in range(4):
                fp.step()
                device.run(32, "gemm", 1_000_000)  # see docs/pytorch.md for why there are over 127 in all
                device.run(1, "ncclDevKernel_AllReduce", 1_000_000)
            fp.step()
    """)
    analysis = """
    from hta.trace_analysis import TraceAnalysis
    tell(TraceAnalysis(trace_dir="traces").get_temporal_breakdown(visualize=False).to_json(orient="records"))
    """
    done = gpu.start(analysis, env={"PYTHONPATH": f"{HTA}:{ROOT}"}).finish(timeout_s=100)
    (row,) = json.loads(done.stdout.splitlines()[-1])
    works = gpu.trace("traces/t.json").find(cat="kernel")
    whole_us = works[-1]["ts"] + works[-1]["dur"] - works[0]["ts"]
    # It rounds each kernel inwards to whole microseconds.
    assert row["compute_time(us)"] == pytest.approx(128_000, abs=2 * 128)
    assert row["non_compute_time(us)"] == pytest.approx(4_000, abs=2 * 4)
    assert row["idle_time(us)"] == pytest.approx(whole_us - 132_000, abs=2 * 132)
