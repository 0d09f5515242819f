"""The story that the product is for: a running pool, traced from another terminal."""

import json

import pytest

from tests.programs import capture, end_capture
from tests.support import ROOT, wait_for
from tests.worker.collectors.sampled import AWAIT_OWN_SAMPLE

METHODS = ["fork", "spawn", "forkserver"]

POOL_JOB = """
import multiprocessing, os, sys
import forksafe_prof.auto
import forksafe_prof as fp

def meet(barrier):
    global everyone
    everyone = barrier

def pid(_):
    everyone.wait()  # so that each worker gets one task
    return os.getpid()

def work(_):
    wait_for(lambda: fp.status()["state"] == "recording")
    with fp.span("work"):
        return pid(_)

def newborn():
    with fp.span("first line"):
        pass

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(3, meet, (context.Barrier(3),)) as pool:
        tell(*pool.map(pid, range(3), 1))
        pool.map(work, range(3), 1)
        wait_for(lambda: fp.status()["state"] == "recording")
        late = context.Process(target=newborn)
        late.start()
        late.join()
        tell(late.pid)
        hear()
"""


def await_everyone(lab):
    """Helpers such as the resource tracker are workers too, and a capture that ends without one exits 3."""
    wait_for(lambda: {worker["state"] for worker in lab.ps().values()} == {"recording"})


@pytest.mark.parametrize("daemon", ["before", "after"])
@pytest.mark.parametrize("method", METHODS)
def test_a_running_pool_and_a_worker_born_mid_capture_are_on_one_timeline(lab, method, daemon):
    if daemon == "before":
        lab.start_daemon()
    job = lab.start(POOL_JOB, method)
    workers = set(map(int, job.hear().split()))
    command = capture(lab)
    newborn = int(job.hear())
    await_everyone(lab)
    trace = end_capture(lab, command)

    assert {span["pid"] for span in trace.spans(name="work")} == workers
    assert [span["pid"] for span in trace.spans(name="first line")] == [newborn]
    for pid in workers:
        assert trace.processes[pid]["outcome"] == "traced"
        assert "PoolWorker-" in trace.processes[pid]["role"]
    assert trace.processes[job.pid]["outcome"] == "traced"
    assert trace.processes[newborn]["outcome"] == "exited"
    assert len({process["job"] for process in trace.processes.values()}) == 1
    assert lab.spools() == []
    assert job.finish().stderr == ""


@pytest.mark.parametrize("method", METHODS)
def test_trace_block_shows_a_pool_that_already_existed(lab, method):
    program = """
        import multiprocessing, os, sys
        import forksafe_prof.auto
        import forksafe_prof as fp

        def meet(barrier):
            global everyone
            everyone = barrier

        def work(name):
            with fp.span(name):
                everyone.wait()
            return os.getpid()

        if __name__ == "__main__":
            context = multiprocessing.get_context(sys.argv[1])
            with context.Pool(3, meet, (context.Barrier(3),)) as pool:
                tell(*pool.map(work, ["before"] * 3, 1))
                for name in ("first", "second"):
                    with fp.trace(name + ".json"):
                        pool.map(work, [name] * 3, 1)
            assert not {"zmq", "psutil", "click", "rich", "msgspec"} & set(sys.modules)
    """
    lab.wait_long_for_work()
    workers = sorted(map(int, lab.run(program, method).split()))
    for name in ("first", "second"):
        spans = lab.trace(f"{name}.json").spans()
        assert sorted((span["pid"], span["name"]) for span in spans) == [(pid, name) for pid in workers]
    assert not (lab.home / "daemon.sock").exists()


def test_the_example_pool_loads_in_perfetto_with_every_worker_and_its_arrow(lab, perfetto):
    example = (lab.python, ROOT / "examples/pool.py", "--start-method", "fork", "--rounds", "6")
    # In one round a worker runs for under 0.1 s. A busy machine slows sampling, and can leave two or three.
    done = lab.fsprof("run", "--rate", "1000", "-o", "pool.json.gz", "--", *example)
    path = lab.folder / "pool.json.gz"
    owners = "slice s join thread_track t on s.track_id = t.id"
    owners += " join thread using (utid) join process p using (upid)"
    working, arrows, counters, slices = perfetto.query(
        path,
        f"select distinct p.name as name from {owners} where s.name = 'count_primes' order by 1",
        f"select p.name as name from {owners} join flow on slice_in = s.id order by 1",
        "select distinct name from counter_track",
        "select count(*) as n from slice",
    )
    workers = [{"name": f"ForkPoolWorker-{number}"} for number in range(1, 5)]
    assert perfetto.errors(path) == []
    assert working == arrows == workers
    assert {"CPU (%) value", "memory (MB) value"} <= {row["name"] for row in counters}
    assert slices == [{"n": len(lab.trace("pool.json.gz").find(ph="X"))}]
    assert done.stdout == "43913 primes\n"
    assert done.stderr.partition("Wrote")[0].count("count_primes") == 4  # a finding can name it too
    assert str(path) in done.stderr


def test_the_trace_has_the_documented_summary(lab):
    trace = lab.record(
        AWAIT_OWN_SAMPLE
        + """
    import glob, os, forksafe_prof
    if os.fork():
        os.wait()
    else:
        forksafe_prof.status()
        await_own_sample()
        wait_for(lambda: glob.glob(f"{os.environ['FSPROF_DIR']}/spools/*/{os.getpid()}-*.res"))
    """
    )
    summary = trace.data["fsprof"]
    assert summary["version"] == 2
    assert summary["hosts"] == [{"host": trace.data["host_name"], "outcome": "traced", "reason": ""}]
    parent, child = summary["processes"]
    assert child["ppid"] == parent["pid"] == parent["os_pid"]
    assert (child["outcome"], child["dropped"], child["role"]) == ("traced", 0, "forked child")
    assert child["collectors"].pop("gpu") != "ok"
    assert child["collectors"] == {"python": "ok", "gc": "ok", "resources": "ok"}


def test_per_process_writes_a_file_for_each(lab):
    program = lab.script(
        "import os, forksafe_prof; pid = os.fork(); forksafe_prof.instant('x'); pid and os.wait()"
    )
    flags = ("--json", "--per-process", "-o", "t.json")
    done = lab.fsprof("run", *flags, "--", lab.python, program)
    result = json.loads(done.stderr)
    assert len(result["files"]) == 2
    for process in result["processes"]:
        trace = lab.trace(f"t_{process['pid']}.json")
        assert {event["pid"] for event in trace.events} == set(trace.processes) == {process["pid"]}
        assert len(trace.find(name="x")) == 1


def test_two_programs_that_share_a_pid_through_exec_stay_apart(lab):
    trace = lab.record("""
        import os, sys, forksafe_prof as fp
        with fp.span("old"):
            code = "import forksafe_prof; forksafe_prof.instant('new')"
            os.execv(sys.executable, [sys.executable, "-c", code])
    """)
    (old,), (new,) = trace.spans(name="old"), trace.find(name="new")
    assert old["pid"] != new["pid"]
    assert trace.processes[new["pid"]]["os_pid"] == old["pid"]
    assert old["args"] == {"fsprof.unfinished": True}
