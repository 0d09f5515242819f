"""Real programs, each with a cause planted and then removed.

Stalls are cut out of each trace. A long planted wait is many short ones, so a stall shortens only one.
Planted work goes on for a set CPU time, so that it passes the findings' thresholds on a machine of any speed.
"""

import json
import os
import statistics
import time
from pathlib import Path
from unittest.mock import ANY

import pytest

from benchmarks.causes.judging import PROGRAMS, expected_of, is_right
from tests.report.made_up import report_of
from tests.report.unstalled import Stalls, findings, own_losses
from tests.support import require
from tests.worker.collectors.sampled import AWAIT_OWN_SAMPLE

PLANTED = Path(__file__).parent / "planted"


def record(lab, *command):
    """Checks that the command ends with its trace's first finding. Returns that trace, less the stalls."""
    with Stalls() as stalls:
        done = lab.fsprof(command[0], "-o", "a b.json", *command[1:])
    ended = done.stdout + done.stderr
    assert [line for line in ended.splitlines() if line.startswith("Top finding")] == [
        f"Top finding: {finding['title']}" for finding in report_of(lab.folder / "a b.json")["findings"][:1]
    ]
    assert "Next: fsprof report 'a b.json'" in ended
    return stalls.cut_from(lab.folder / "a b.json")


def findings_of(lab, program, *arguments):
    return own_losses(report_of(record(lab, "run", "--", lab.python, program, *arguments)))


def cause(finding):
    return finding["kind"], finding["function"] and finding["function"]["name"]


# The findings know the standard library's pools by their functions' names, which a new Python may change.
@pytest.mark.parametrize(
    ("program", "kind", "function"),
    [
        ("uneven.py", "pool-uneven", "fetch_video"),
        ("serial.py", "pool-idle", "merge_scores"),
        ("slow_start.py", "worker-start-up", "load_model"),
        ("tiny_tasks.py", "pool-overhead", ANY),  # the task, if a sample happens to find it
        ("garbage.py", "garbage-collection", "parse_records"),
        ("producer.py", "input-starvation", "decode_frame"),
        ("barrier.py", "straggler", "read_tile"),
    ],
)
def test_a_planted_cause_is_named_first_and_nothing_once_it_is_removed(lab, program, kind, function):
    report = report_of(record(lab, "run", "--", lab.python, PLANTED / program, "--planted"))
    assert list(map(cause, own_losses(report)))[:1] == [(kind, function)], report["findings"]
    assert findings_of(lab, PLANTED / program) == []


@pytest.mark.parametrize("name", ["ledger_postings", "order_dispatch", "link_checker"])
def test_a_cause_at_the_end_of_a_chain_of_waits_is_named_first(lab, name):
    program = PROGRAMS / f"{name}.py"
    found = findings_of(lab, program)
    assert is_right(found, expected_of(program)), found
    assert found[0]["hot_line"]["source"] in program.read_text()


def test_a_job_that_is_ended_for_hanging_is_called_hung(lab):
    """The test ends it, since a stall would use up the time of a watchdog's timer."""
    program = lab.script("""
        import queue, threading
        def print_labels():
            while labels.get() is not None: pass
        labels = queue.Queue()
        printers = [threading.Thread(target=print_labels) for _ in range(3)]
        for printer in printers: printer.start()
        labels.put(None)
        wait_for(lambda: not all(printer.is_alive() for printer in printers))
        tell()
        for printer in printers: printer.join()
    """)
    with Stalls() as stalls:
        job = lab.start_fsprof("run", "-o", "t.json", "--", lab.python, program)
        job.hear()
        for _ in range(30):
            time.sleep(0.1)
        job.process.terminate()
        job.finish(code=None)
    (finding,) = findings(lab, stalls.cut_from(lab.folder / "t.json"))
    assert cause(finding) == ("hang", "print_labels") and "labels.get()" in finding["hot_line"]["source"]


def test_a_lightly_loaded_service_has_no_loss(lab):
    assert findings_of(lab, PROGRAMS / "avatar_service.py") == []


@pytest.mark.parametrize(
    ("package", "call"),
    [
        ("multiprocess", "multiprocess.get_context('fork').Pool(4).map(shard, counts, 1)"),
        ("joblib", "joblib.Parallel(4)(map(joblib.delayed(shard), counts))"),
    ],
)
def test_uneven_work_is_found_in_another_librarys_pool(lab, package, call):
    """Workers can be ready seconds apart, and none is idle beside a task that ends while they start.

    So the tasks begin once every worker has one, and the long one grows by half of the time that it waited.
    """
    require(package)
    program = lab.script(f"""
        import glob, os, time, {package}
        def shard(count):
            open(f"{{os.getpid()}}.ready", "w").close()
            waits = 0
            while len(glob.glob("*.ready")) < 4:
                time.sleep(0.1)
                waits += 1
            for _ in range(count + count * waits // 80): time.sleep(0.1)
        counts = [40, 1, 1, 1]
        {call}
    """)
    assert ("pool-uneven", "shard") in map(cause, findings_of(lab, program))


def test_workers_that_share_one_core_are_starved_of_it(lab):
    program = lab.script("""
        import multiprocessing, time
        def square(_):
            while time.process_time() < 0.25: sum(number * number for number in range(10_000))
        with multiprocessing.get_context("fork").Pool(8) as pool:
            pool.map(square, range(8), 1)
    """)
    core = min(os.sched_getaffinity(0))
    found = own_losses(report_of(record(lab, "run", "--", "taskset", "-c", str(core), lab.python, program)))
    assert cause(found[0]) == ("cpu-starvation", "square") and "share 1 core" in found[0]["title"]


def test_exact_calls_in_a_pftrace_give_the_same_cause(lab):
    path = record(lab, "run", "--python", "calls", "--", lab.python, PLANTED / "barrier.py", "--planted")
    lab.fsprof("merge", path, "-o", "t.pftrace")
    found = findings(lab, "t.pftrace")
    assert cause(found[0]) == ("straggler", "read_tile")
    assert [process["role"] for process in found[0]["processes"]] == ["solver 2"]


def test_files_for_each_process_are_read_as_one_job(lab):
    argv = (lab.python, PLANTED / "producer.py", "--planted")
    with Stalls() as stalls:
        result = json.loads(lab.fsprof("run", "--per-process", "--json", "-o", "t.json.gz", *argv).stderr)
    assert len(result["files"]) == 2 and result["top_finding"] == report_of(*result["files"])["findings"][0]
    first = findings(lab, *(stalls.cut_from(Path(name)) for name in result["files"]))[0]
    assert cause(first) == ("input-starvation", "decode_frame")


def test_a_trace_of_a_running_job_ends_with_its_top_finding(lab):
    lab.start("""
        import queue, threading
        import forksafe_prof.auto
        def download(): _time.sleep(0.05)
        def produce():
            while True: items.put(download())
        items = queue.Queue()
        threading.Thread(target=produce).start()
        tell()
        while True:
            items.get()
            forksafe_prof.step()
    """).hear()
    title = report_of(record(lab, "trace", "--steps", "15"))["findings"][0]["title"]
    assert "of step time waits for data; meanwhile its other threads spend" in title
    assert "% of that time in download (program0.py:" in title


def test_running_and_waiting_are_told_apart_line_by_line(lab):
    """Each round has lines of its own, and a look comes between any two. So a stall spoils only one."""
    one_round = """
    import time, forksafe_prof
    await_own_sample()
    began = time.thread_time()
    while time.thread_time() < began + 0.1: sum(range(1000))  # spin {0}
    forksafe_prof.counter("used_s", time.thread_time() - began)
    time.sleep(0.1)  # rest {0}
    """
    trace = lab.record(AWAIT_OWN_SAMPLE + "".join(map(one_round.format, range(7))), "--rate", "200")
    used_s = [event["args"]["value"] for event in trace.find(name="used_s")]
    (role,) = json.loads(lab.fsprof("report", "run.json", "--json", "--top", "1000").stdout)["roles"]
    times = {(row["source"] or "").partition("# ")[2]: row["self"] for row in role["by_line"]}
    unseen = {"running_s": 0, "waits_s": {"sleep": 0}}
    spins, rests = ([times.get(f"{line} {n}", unseen) for n in range(7)] for line in ("spin", "rest"))
    shares = [spin["running_s"] / spun_s for spin, spun_s in zip(spins, used_s, strict=True)]
    assert statistics.median(shares) == pytest.approx(1, abs=0.4)
    assert statistics.median(spin["waits_s"]["sleep"] for spin in spins) == 0
    assert statistics.median(rest["running_s"] for rest in rests) < 0.01
    assert statistics.median(rest["waits_s"]["sleep"] for rest in rests) > 0.06
    assert trace.processes[role["pids"][0]]["cores"] > 0
