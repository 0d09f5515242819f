"""`--python calls`: what is recorded, and how it nests."""

import json

import pytest

from tests.support import complaints, within
from tests.worker.collectors.calls.support import (
    BEGAN_EARLIER,
    EVERY_CALL,
    UNFINISHED,
    calls,
    marks,
    tree,
    tree_of,
)


def test_python_and_c_calls_nest_through_exceptions_generators_and_coroutines(lab):
    trace = lab.record(
        """
        import math, types, forksafe_prof as fp
        def leaf(*_): pass
        class Thing:
            def __init__(self): leaf()
        def plain():
            leaf(); len(""); math.sqrt(2); [].append(1); dict.fromkeys("a"); Thing()
            bound = "".upper
            bound(); max(*[[1, 2]], **{"key": lambda item: item})
        def fail(): math.sqrt(-1)
        def pass_on(): fail()
        def raising():
            try: pass_on()
            except ValueError: leaf()
        def count():
            yield leaf()
            yield leaf()
        def iterating():
            for _ in count(): abs(1)
        @types.coroutine
        def pause(): yield
        async def inner():
            try: await pause()
            except KeyError: leaf()
        async def outer(): await inner(); await inner()
        def awaiting():
            task = outer()
            task.send(None)
            try: task.throw(KeyError())
            finally: task.close()
        @fp.span("decorated")
        def marked():
            with fp.span("inside"): fp.instant("now"); leaf()
        plain(); raising(); iterating(); awaiting(); marked()
        """,
        *EVERY_CALL,
    )
    assert tree_of(trace, "plain") == (
        "leaf len math.sqrt list.append dict.fromkeys Thing.__init__(leaf) str.upper "
        "max(plain.<locals>.<lambda> plain.<locals>.<lambda>)"
    )
    assert tree_of(trace, "raising") == "pass_on(fail(math.sqrt)) leaf"
    assert tree_of(trace, "iterating") == "count(leaf) abs count(leaf) abs count"
    awaiting = tree_of(trace, "awaiting")
    assert awaiting.startswith("coroutine.send(outer(inner(pause))) coroutine.throw(outer(inner(pause")
    assert "leaf" in awaiting.partition("coroutine.throw")[2].partition("coroutine.close")[0]
    assert tree_of(trace, "marked") == "leaf"
    (root,), (span,) = calls(trace, name="marked"), trace.spans(name="inside")
    assert within(root, span) and trace.track_name(root) == "MainThread calls"
    assert root["args"]["file"].endswith("program0.py")
    program = [event for event in calls(trace) if event.get("args", {}).get("file") == root["args"]["file"]]
    assert not [event for event in program if marks(event)]
    assert not [event for event in calls(trace) if "forksafe_prof" in json.dumps(event)]
    assert not trace.samples() and not complaints(trace.processes[root["pid"]])


def test_threads_that_were_running_and_new_ones_are_traced_from_the_frames_that_they_are_in(lab):
    lab.run("""
        import _thread, functools, operator, queue, threading, forksafe_prof as fp
        def leaf(): pass
        def work(): leaf()
        # In one C call, so that no call of its own can begin once the capture has.
        def idle(): list(map(operator.call, (functools.partial(ready.put, 1), never.get)))
        def early(): ready.put(1); go.get(); work()
        def bare(): work(); ready.put(1)
        ready, go, never = queue.SimpleQueue(), queue.SimpleQueue(), queue.SimpleQueue()
        threading.Thread(target=idle, name="idle", daemon=True).start()
        first = threading.Thread(target=early, name="early")
        first.start()
        ready.get(); ready.get()
        def main():
            with fp.trace("t.json", python="calls", min_call=0):
                go.put(1); first.join()
                for number in range(40):
                    thread = threading.Thread(target=work, name=f"new {number}")
                    thread.start(); thread.join()
                _thread.start_new_thread(bare, ()); ready.get()
                import glob, os
                assert len(glob.glob(os.environ["FSPROF_DIR"] + "/spools/*/*-0.seg")) < 20
        main()
    """)
    trace = lab.trace("t.json")
    (idle,), (early,), (main,) = (calls(trace, name=name) for name in ("idle", "early", "main"))
    assert marks(idle) == marks(main) == {BEGAN_EARLIER, UNFINISHED} and marks(early) == {BEGAN_EARLIER}
    assert trace.track_name(idle) == "idle calls" and tree(trace, early).endswith("work(leaf)")
    assert tree_of(trace, "Thread._bootstrap_inner", tid=idle["tid"]) == "Thread.run(idle)"
    assert tree_of(trace, "bare").startswith("work(leaf)")
    rows = {trace.track_name(event) for event in calls(trace, name="leaf")}
    assert len(rows) == 42 and rows > {"early calls", *(f"new {number} calls" for number in range(40))}


def test_threads_that_call_at_once_lose_nothing(lab):
    trace = lab.record(
        """
        import sys, threading
        sys.setswitchinterval(1e-5)
        def leaf(): pass
        def work():
            gate.wait()
            for _ in range(5000): leaf()
        gate = threading.Barrier(4)
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        """,
        *EVERY_CALL,
    )
    assert [tree(trace, work).split().count("leaf") for work in calls(trace, name="work")] == [5000] * 4


def test_a_child_is_traced_from_its_first_line_and_writes_nothing_of_its_parents(lab):
    trace = lab.record(
        """
        import ctypes, os
        def in_child(): pass
        def in_parent(): pass
        def unseen(): pass
        def fork():
            if not os.fork():
                in_child(); os._exit(0)
            os.wait()
            if not ctypes.PyDLL(None).fork():
                unseen(); os._exit(0)
            assert os.wait()[1] == 0
            in_parent()
        fork()
        """,
        *EVERY_CALL,
    )
    (child,), (parent,) = calls(trace, name="in_child"), calls(trace, name="in_parent")
    assert trace.processes[child["pid"]]["ppid"] == parent["pid"] and not calls(trace, name="unseen")
    assert tree_of(trace, "fork", pid=child["pid"]).endswith("in_child posix._exit")
    assert [marks(event) for event in calls(trace, name="fork")] == [set(), {BEGAN_EARLIER, UNFINISHED}]


def test_short_calls_are_dropped_and_those_that_never_returned_survive_sigkill(lab):
    trace = lab.record(
        """
        import os, sys, time
        sys.setrecursionlimit(5000)
        def quick(): pass
        def slow(): time.sleep(0.21)
        def down(depth): down(depth - 1) if depth else os.kill(os.getpid(), 9)
        def main():
            for _ in range(1000): quick()
            slow(); down(1499)
        main()
        """,
        *("--python", "calls", "--min-call", "200ms"),
        code=None,
    )
    assert len(calls(trace, name="quick")) < 5 and tree_of(trace, "slow") == "time.sleep"
    assert [marks(event) for event in calls(trace, name="down")] == [{UNFINISHED}] * 1500
    (main,), (kill,) = calls(trace, name="main"), calls(trace, name="posix.kill")
    assert within(main, kill) and tree(trace, kill) == ""


def test_greenlets_keep_their_own_stacks(lab):
    pytest.importorskip("greenlet")
    trace = lab.record(
        """
        import functools, greenlet
        def in_a(): pass
        def in_b(): pass
        def a():
            for _ in range(3): in_a(); functools.partial(second.switch)()
        def b():
            while True: in_b(); first.switch()
        first, second = greenlet.greenlet(a), greenlet.greenlet(b)
        first.switch()
        """,
        *EVERY_CALL,
        env={"PYTHONWARNINGS": "ignore"},
    )
    for name in "ab":
        pieces = [tree(trace, piece) for piece in calls(trace, name=name)]
        assert [piece.split()[0] for piece in pieces if "in_" in piece] == [f"in_{name}"] * 3
        assert sum(piece.count("in_") for piece in pieces) == 3


def test_calls_share_the_clock_of_spans_in_every_process(lab):
    trace = lab.record(
        """
        import os, forksafe_prof as fp
        def probe():
            for _ in range(300): pass
            fp.instant("inside")
            for _ in range(300): pass
        child = os.fork()
        for _ in range(2000): probe()
        os.wait() if child else os._exit(0)
        """,
        *EVERY_CALL,
    )
    for pid in trace.processes:
        probes, instants = calls(trace, name="probe", pid=pid), trace.find(name="inside", pid=pid)
        assert len(probes) == 2000 and all(map(within, probes, instants))


def test_a_program_that_keeps_making_functions_keeps_their_names_and_frees_their_code(lab):
    lab.run("""
        import gc, weakref, forksafe_prof as fp
        def model(): pass
        with fp.trace("t.json", python="calls", min_call=0):
            for number in range(70_000):
                model.__code__ = model.__code__.replace(co_qualname=f'f"{number}\\u00e9')
                model()
            gone = weakref.ref(model.__code__)
            model.__code__ = wait_for.__code__
            gc.collect()
            assert gone() is None
    """)
    names = [event["name"] for event in calls(lab.trace("t.json")) if event["name"].startswith('f"')]
    assert names == [f'f"{number}é' for number in range(70_000)]


def test_calls_past_the_budget_are_dropped_and_counted(lab):
    trace = lab.record(
        """
        def leaf(): pass
        def spin():
            for _ in range(100_000): leaf()
        spin()
        """,
        *(*EVERY_CALL, "--max-size", "2MB"),
    )
    (process,) = trace.processes.values()
    kept = len(trace.find(name="leaf")) + sum(e["args"]["count"] for e in trace.find(name="left out: leaf"))
    assert kept > 1000 and kept + process["dropped"] >= 100_000
    assert kept == 100_000 or "--max-size" in process["reason"]  # thinning may keep up on a busy machine


def test_a_process_that_dies_while_the_tracer_starts_says_so(lab):
    trace = lab.record(
        """
        import os
        from forksafe_prof._worker.collectors.calls import Calls
        Calls.start = lambda self: os._exit(0)
        os.fork() and os.wait()
        """,
        *EVERY_CALL,
    )
    parent, child = trace.processes.values()
    assert not complaints(parent) and "while the call tracer was starting" in child["reason"]


_DIES_WITH_A_SPAN_AND_NO_NOTE = """
    import os, forksafe_prof as fp
    from forksafe_prof._worker.recording import Recording
    def begin(self, current):
        with fp.span("only"): os._exit(0)
    Recording.begin = begin
    os.fork() and os.wait()
    """


def test_a_process_that_dies_with_a_span_before_its_first_note_says_why_it_has_no_calls(lab):
    trace = lab.record(_DIES_WITH_A_SPAN_AND_NO_NOTE, *EVERY_CALL)
    parent, child = trace.processes.values()
    assert [event["pid"] for event in trace.spans(name="only")] == [child["pid"]]
    assert not complaints(parent) and "while the call tracer was starting" in child["reason"]


def test_a_process_with_no_first_note_is_explained_where_only_its_own_config_asked_for_calls(lab):
    config = lab.folder / "calls.toml"
    config.write_text('python = "calls"')
    job = ("env", f"FSPROF_CONFIG={config}", lab.python, lab.script(_DIES_WITH_A_SPAN_AND_NO_NOTE))
    lab.fsprof("run", "-o", "run.json", "--", *job)
    _, child = lab.trace("run.json").processes.values()
    assert child["collectors"]["python"] == "its recording ended before its collectors had started"
