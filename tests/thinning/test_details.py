"""What thinning keeps and counts of spans, steps, calls, operators and GPU records."""

import random
import struct
from collections import Counter
from itertools import count

import pytest

from forksafe_prof._base.fields import pack_fields
from forksafe_prof._formats.sink import CALL
from forksafe_prof._spool import bodies, layout
from forksafe_prof._spool.gpu_records import TRANSFER, WORK
from forksafe_prof._thinning import details
from tests.support import require
from tests.thinning.details_rounds import Comparison, in_rounds, rewrite, size_of
from tests.worker.collectors.gpu.made_up import Process, make_spool

PID, START_NS = 500, 10**9
SPAN = "user_annotation"


def text(value):
    return bodies.U32.pack(len(value)) + value.encode()


class Marks:
    """Writer 0 of one process. Times are microseconds."""

    def __init__(self, pid=PID, named_at=0):
        self.pid, self._records, self._keys = pid, [], count(1)
        self.add(layout.PROCESS, named_at, pack_fields({"role": f"made up {pid}"}))

    def add(self, kind, time, body, thread=0):
        self._records.append(
            (kind, thread or self.pid, START_NS + round(1000 * time), body + bytes(-len(body) % 8))
        )

    def span(self, name, start, length, thread=0, link=None):
        key = next(self._keys)
        self.add(layout.SPAN_BEGIN, start, bodies.SPAN_BEGIN.pack(key, 0, 0, 0) + text(name), thread)
        if link:
            self.add(layout.LINK, start + length, bodies.LINK.pack(0, link[0]) + text(link[1]), thread)
        if length is not None:
            self.add(layout.SPAN_END, start + length, bodies.U64.pack(key), thread)

    def step(self, number, time):
        self.add(layout.STEP, time, bodies.STEP.pack(number, 0))

    def counter(self, name, time, value):
        self.add(layout.COUNTER, time, text(name) + struct.pack("<Bd", layout.VALUE_FLOAT, value))

    def records(self):
        return sorted(self._records, key=lambda record: record[2])


def spool_of(tmp_path, *processes):
    spool, by_pid = tmp_path / "spool", {marks.pid: marks for marks in processes}
    make_spool(spool, [Process(pid) for pid in by_pid], end=10**7)
    rewrite(spool, lambda writer, records: by_pid[records[0][1]].records() if writer == 0 else records)
    return spool


def record(lab, program, options):
    """The spool of a real program, which is left for the test to export."""
    lab.run(f"""
        import forksafe_prof as fsprof
        from forksafe_prof._spool import owner
        owner.remove = lambda path: None
{program}
        with fsprof.trace("t.json", {options}):
            main()
    """)
    (spool,) = lab.spools()
    return spool


def test_what_fits_is_left_as_it_is():
    marks = Marks()
    marks.span("one", 1, 1)
    assert details.thin(0, marks.records(), 2000) == marks.records()
    assert [writer for writer in range(20) if details.is_thinnable(writer)] == [0, 1, 2, 17, 19]


@pytest.mark.parametrize("rounds", [1, 40])
def test_a_flood_costs_a_rare_name_nothing(tmp_path, rounds):
    marks, draw = Marks(), random.Random(1)
    marks.span("never ends", 1, None)
    marks.span("whole run", 2, 400_000)
    for number in range(3000):
        start = 10 + 100 * number
        marks.span("flood", start, draw.uniform(5, 50))
        marks.span(f"request {number}", start + 60, 30 if number == 1234 else draw.uniform(5, 20))
        marks.add(layout.GC, start + 95, bodies.GC.pack(START_NS + 1000 * start + draw.randrange(9000), 0, 1))
        if number % 300 == 0:
            marks.span("rare", start + 1, 0.5)
            marks.add(layout.GC, start + 99, bodies.GC.pack(START_NS + 1000 * (start + 98), 2, 1))
    found = Comparison(spool_of(tmp_path, marks), 30_000, rounds).check()
    kept = Counter(event["name"] for event in found.thinned.find(ph="X"))
    assert [kept[name] for name in ("rare", "gc generation 2", "whole run", "never ends")] == [10, 10, 1, 1]
    assert kept["request 1234"] == 1 and kept["flood"] > 10 and kept["gc generation 0"] > 10
    assert 15_000 < max(found.sizes) <= 30_000
    assert (SPAN, "(other)") in found.left_out and len(found.left_out) < 210


def test_every_rank_keeps_the_same_steps_and_they_are_typical(tmp_path):
    ranks = Marks(500), Marks(501)
    for marks in ranks:
        time = 0
        for number in range(1, 3001):
            marks.step(number, time := time + (300 if number % 8 == 1 else 100) + marks.pid % 2)
            for name in "abc":
                marks.span(name, time + 1, number % 50)
    found = Comparison(spool_of(tmp_path, *ranks), 40_000, 30).check()
    first, second = ([step["name"] for step in found.thinned.steps(pid=pid)] for pid in (500, 501))
    assert first == second and len(first) > 100
    lengths = [step["dur"] for step in found.thinned.steps(pid=500)]
    assert 0.07 < lengths.count(300) / len(lengths) < 0.2


def test_a_step_does_not_last_through_a_gap_in_the_records(tmp_path):
    marks = Marks()
    for number in (*range(1, 200), *range(500, 700)):
        marks.step(number, 10 * number)
    found = Comparison(spool_of(tmp_path, marks), 4000).check()
    assert {step["dur"] for step in found.whole.steps()[:-1]} == {10}


def test_counters_and_instants_stay_spread_over_time(tmp_path):
    marks, draw = Marks(), random.Random(1)
    for number in range(4000):
        marks.counter(
            "loss", 1 + 100 * number, {777: 9.0, 2345: -9.0, 3000: float("nan")}.get(number, draw.random())
        )
        marks.add(layout.INSTANT, 2 + 100 * number, bytes(8) + text("tick"))
    found = Comparison(spool_of(tmp_path, marks), 10_000, 25).check()
    values, whole = found.thinned.find(name="loss"), found.whole.find(name="loss")
    assert (values[0], values[-1]) == (whole[0], whole[-1])
    assert {9, -9} < {event["args"]["value"] for event in values} and found.thinned.find(name="loss = nan")
    for events in (values, found.thinned.find(name="tick")):
        assert {event["ts"] // 50_000 for event in events} == set(range(8))


@pytest.mark.parametrize("rounds", [1, 30])
def test_a_taker_gets_no_arrow_from_the_giver_of_an_earlier_epoch(tmp_path, rounds):
    giver, taker, draw = Marks(500), Marks(501), random.Random(1)
    giver.span("around", 1, 10**6)
    for number in range(1000):
        key = f"batch 500 {number % 20}"
        giver.span("produce batch", 10 + 100 * number, draw.uniform(1, 40), link=(layout.GIVES, key))
        taker.span("wait for batch", 60 + 100 * number, draw.uniform(1, 40), link=(layout.TAKES, key))
    found = Comparison(spool_of(tmp_path, giver, taker), 60_000, rounds).check()
    givers = {span["ts"] // 100 for span in found.thinned.spans(name="produce batch")}
    takers = {span["ts"] // 100 for span in found.thinned.spans(name="wait for batch")}
    assert {arrow["ts"] // 100 for arrow in found.thinned.find(ph="f")} == givers & takers != takers


def test_a_thread_for_each_request_and_repeated_fields_take_bounded_room(tmp_path):
    marks, draw = Marks(), random.Random(1)
    marks.add(layout.THREAD, 1, text("pool"), 999)
    for number in range(3000):
        marks.add(layout.THREAD, 10 + 100 * number, text(f"Thread-{number}"), 1000 + number)
        marks.span("request", 11 + 100 * number, draw.uniform(1, 80), 1000 + number)
        marks.add(layout.PROCESS, 95 + 100 * number, pack_fields({"role": f"at {number}"}))
    marks.span("late", 400_000, 1, 999)
    found = Comparison(spool_of(tmp_path, marks), 20_000, 20, spared=0.001).check()
    assert max(found.sizes) <= 20_000
    for span in found.thinned.spans():
        own = "pool" if span["name"] == "late" else f"Thread-{round(span['ts']) // 100}"
        assert found.thinned.track_name(span).partition(" #")[0] in (own, "Thread-*")


def test_a_recording_is_dated_by_its_first_and_last_records_though_they_are_left_out(tmp_path):
    marks = Marks(named_at=20)
    marks.span("tick", 10, 1)
    for number in range(500):
        marks.span("tick", 30 + 100 * number, 1 + -(number + 1) % 50)
    process = Comparison(spool_of(tmp_path, marks), 2000).check().thinned.processes[PID]
    assert (process["start_us"], process["end_us"]) == (10, 49_931)


def test_a_name_that_lost_events_among_the_others_does_not_claim_to_have_them(tmp_path):
    marks = Marks()
    for number in range(3000):
        marks.span(f"job {number}", 10 + 100 * number, 40 + number % 50)
    for number in range(3000, 6000):
        marks.span("job 100", 10 + 100 * number, 1 + number % 9)
    assert (SPAN, "job 100") in Comparison(spool_of(tmp_path, marks), 4000, 30).check().left_out


def test_a_fork_that_overran_stays(tmp_path):
    marks = Marks()
    for number in range(1000):
        began_ns = START_NS + 1000 * (1 + 100 * number)
        marks.add(layout.FORK, 2 + 100 * number + number % 70, layout.FORK_BODY.pack(began_ns, number == 70))
    found = Comparison(spool_of(tmp_path, marks), 2000).check()
    assert "1 of its forks went ahead" in found.thinned.processes[PID]["reason"]
    assert found.left_out["fork", "fork"]["count"] > 900


def test_damaged_records_are_still_reported(tmp_path):
    marks = Marks()
    for number in range(500):
        marks.span("fine", 10 + 10 * number, 5 + number % 4)
    bad_value = bodies.SPAN_BEGIN.pack(10**6, 0, 0, 1) + text("fine") + text("key") + b"\x09"
    marks.add(layout.SPAN_BEGIN, 2, bad_value)
    marks.add(layout.SPAN_END, 3, bodies.U64.pack(10**6))
    kinds = (*range(layout.PROCESS, layout.FRAME), layout.GC, layout.FORK, layout.LINK, layout.LEFT_OUT, 99)
    for kind in kinds:
        marks.add(kind, 4, b"")
    found = Comparison(spool_of(tmp_path, marks), 2000).check()
    assert found.thinned.processes[PID]["dropped"] == len(kinds) + 1 and found.left_out


@pytest.mark.parametrize("writer", [0, 1, 2, 17])
def test_no_bytes_make_it_fail(writer):
    draw = random.Random(writer)
    kinds = [*range(1, 19), layout.CALLS, layout.FUNCTION]
    words = [bytes(8), b"\xff" * 8, b"\1" + bytes(7), bytes(4) + b"\2" + bytes(3)]
    records = [
        (
            draw.choice(kinds),
            1,
            draw.choice([0, 5, 2**64 - 1]),
            b"".join(draw.choices(words, k=draw.randrange(13))),
        )
        for _ in range(3000)
    ]
    assert size_of(in_rounds(writer, records, 2000, 5)) < size_of(records) + 2000


def training(steps):
    """Kernels of two names and many lengths, launched by the main thread and by autograd's."""
    process, draw = Process(PID), random.Random(1)
    for number in range(steps):
        for start, thread, torch_thread in ((10 + 200 * number, 0, 0), (110 + 200 * number, 501, 2)):
            process.operator(
                "aten::mm", start, start + draw.uniform(20, 80), torch_thread, batch=number // 20
            )
            process.launch("rare" if number % 100 == 0 else "gemm", start + 5, draw.uniform(4, 9), thread)
            kernel = bytearray(process.gpu.pop())
            start_ns = bodies.U64.unpack_from(kernel, 16)[0]
            bodies.U64.pack_into(kernel, 24, start_ns + draw.randrange(1000, 90_000))
            process.gpu.append(bytes(kernel))
            process.launch(None, start + 85, draw.uniform(1, 5), thread, call="cudaStreamSynchronize")
    return process


@pytest.mark.parametrize("kernels_first", [False, True])
def test_a_kept_kernel_keeps_its_call(tmp_path, perfetto, kernels_first):
    process = training(600)
    process.operator("epoch", 5, 120_020, flags=layout.IS_ANNOTATION, batch=29)
    buffers = (process.gpu[at : at + 60] for at in range(0, len(process.gpu), 60))
    process.gpu = [
        r for buffer in buffers for r in sorted(buffer, key=lambda r: r[0], reverse=not kernels_first)
    ]
    make_spool(tmp_path / "spool", [process], end=200_000)
    found = Comparison(tmp_path / "spool", 24_000, 40, spared=0.1).check()
    kernels = found.thinned.find(cat="kernel")
    assert len(found.thinned.find(ph="f", cat="ac2g")) == len(kernels) < 400
    assert len(found.thinned.find(name="rare")) == 12 and max(found.sizes) <= 24_000
    assert found.thinned.processes[PID]["reason"] == found.whole.processes[PID]["reason"]
    # Thinned operators would make autograd's launches seem to lie outside its own.
    assert ("cpu_op", "aten::mm") in found.left_out and "External id" in kernels[-1]["args"]
    assert perfetto.errors(found.thinned.path) == []


def test_copies_and_graphs_keep_their_calls(tmp_path):
    process, draw = Process(PID), random.Random(1)
    for number in range(500):
        for offset, call in enumerate(["cudaMemcpyAsync_v3020", "cudaGraphLaunch_v10000"]):
            start, correlation = 10 + 200 * number + 100 * offset, 2 * number + offset + 1
            process.launch(None, start, draw.uniform(1, 9), call=call)
            for node in range(1 + 2 * offset):
                start_ns = START_NS + 1000 * (start + 10 + 30 * node)
                work = WORK.pack(
                    start_ns, start_ns + draw.randrange(1, 29_000), node, 0, 1, 7, correlation, offset
                )
                copy = TRANSFER.pack(number, 1, 1 + number % 2, 2, 3, 0, 0, 0, 0)
                size = layout.RECORD.size + len(work + copy)
                process.gpu.append(
                    layout.RECORD.pack(size << 8 | layout.GPU_TRANSFER, 0, START_NS) + work + copy
                )
    make_spool(tmp_path / "spool", [process], end=200_000)
    found = Comparison(tmp_path / "spool", 30_000, 100).check()
    assert len(found.thinned.find(ph="f")) == len(found.thinned.find(cat="gpu_memcpy")) < 200
    assert ("gpu_memcpy", "Memcpy DtoH (Pinned -> Device)") in found.left_out


def test_a_call_that_returned_as_its_process_died_is_not_shown_as_open():
    """The export tells by the last row, however short that is."""
    function = layout.FUNCTION, 1, 1, bodies.FRAME.pack(1, 1) + text("leaf") + text("a.py")
    rows = [CALL.pack(100 * number, 100 * number + 1 + -number % 90, 1, 0) for number in range(901)]
    blocks = [(layout.CALLS, 1, 1, b"".join(rows[at : at + 50])) for at in range(0, len(rows), 50)]
    kept = in_rounds(17, [function, *blocks], 2000, 5)
    assert kept[0] == function and kept[-1][3].endswith(rows[-1]) and size_of(kept) <= 2000


def test_work_that_never_finished_is_dated_by_its_launch(tmp_path):
    process = training(300)
    process.launch(None, 70_000)
    process.note("gpu.first_unfinished", str(4 * 300 + 1))
    for number in range(300):
        process.launch(None, 80_000 + 10 * number, 1 + number % 7, call="cudaEventQuery")
    make_spool(tmp_path / "spool", [process], end=100_000)
    found = Comparison(tmp_path / "spool", 4000).check()
    assert found.thinned.processes[PID]["gpu_unknown_us"] == 30_000


def test_work_that_never_finished_and_has_no_launch_is_dated_by_the_launch_before(tmp_path):
    process = training(1)
    process.note("gpu.first_unfinished", "9")
    make_spool(tmp_path / "spool", [process], end=1000)
    assert Comparison(tmp_path / "spool", 4000).whole.processes[PID]["gpu_unknown_us"] == 1000 - 115


def test_the_last_cuda_call_still_dates_the_end_of_a_process(tmp_path):
    process = Process(PID)
    for number in range(500):
        process.launch(None, 10 + 100 * number, 1 + -(number + 1) % 50, call="cudaEventQuery")
    make_spool(tmp_path / "spool", [process], end=10**6)
    rewrite(tmp_path / "spool", lambda writer, records: records[:1] if writer == 0 else records)
    assert Comparison(tmp_path / "spool", 2000).check().thinned.processes[PID]["end_us"] == 49_911


def test_real_spans_tasks_and_calls(lab, perfetto):
    program = """
        import asyncio, gc, threading
        def leaf(n): return sum(range(n))
        def lines(n):
            with fsprof.span("generator"):
                yield leaf(n)
        async def task(n):
            with fsprof.span("task", n=n, text="x" * (n % 9)):
                fsprof.instant("in a task")
                await asyncio.sleep(0)
        async def tasks(n):
            await asyncio.gather(*map(task, range(n, n + 5)))
        def work():
            for n in range(150):
                with fsprof.span("outer", n=n / 2, none=None):
                    next(held := lines(n))
                held.close()
                fsprof.counter("n", n)
                gc.collect(0)
                if n % 10 == 0:
                    asyncio.run(tasks(n))
                fsprof.step()
        def main():
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
            work()"""
    found = Comparison(record(lab, program, 'python="calls"'), 16_000, 20).check()
    assert {"python_function", SPAN, "gc", "counter"} <= {category for category, _ in found.left_out}
    assert len(found.thinned.find(cat="python_function", name="work")) == 2
    assert perfetto.errors(found.thinned.path) == []


@pytest.fixture
def torch():
    require("torch")


def test_a_real_loader_with_operators(lab, torch, perfetto):
    program = """
        import torch
        def main():
            model = torch.nn.Linear(8, 8)
            data = torch.ones(160, 8)
            loader = torch.utils.data.DataLoader(data, 4, num_workers=1, persistent_workers=True)
            for _ in range(3):
                for batch in loader:
                    model(batch).sum().backward()
                    fsprof.step()"""
    found = Comparison(record(lab, program, "ops=True, record_shapes=True"), 12_000).check()
    assert {("cpu_op", "aten::addmm"), (SPAN, "produce batch")} <= found.left_out.keys()
    assert "Input Dims" in found.thinned.find(name="aten::addmm")[0]["args"]
    assert perfetto.errors(found.thinned.path) == []
