"""The storms' checks can fail: each planted fault is counted, as that fault and no other."""

import importlib.util
import json
import shutil
import subprocess
import sys

import pytest

from stress.audit import AskedWindow, Audit, Ledger
from stress.pytorch.compiling import CompileAudit
from stress.pytorch.operator_audit import OperatorAudit, OperatorRequest
from stress.pytorch.storms import STORMS as TORCH_STORMS
from stress.tally import MISSES, Tally
from tests.support import ROOT

MS = 1_000_000


@pytest.fixture
def torch():
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed: pip install torch==2.13.0 numpy")


def storm(mode, *flags, only="chains"):
    """A small storm's summary, and its misses."""
    argv = [sys.executable, "-m", "stress", "--json", "--seed=1", "--scale=0.001", "--only", only]
    done = subprocess.run([*argv, "--mode", mode, *flags], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout, done.stderr
    summary = json.loads(done.stdout)
    if folder := summary["runs"][0]["kept_folder"]:
        shutil.rmtree(folder)
    misses = {kind: summary["totals"][kind] for kind in MISSES if summary["totals"][kind]}
    assert done.returncode == (1 if misses else 0)
    return summary, misses


def test_a_storm_with_no_fault_passes_and_has_checked_something():
    summary, misses = storm("whole")
    assert misses == {}
    assert summary["seed"] == 1
    assert summary["totals"]["forks"] >= 20
    assert summary["totals"]["committed_events"] >= 40
    chains = summary["children_kept"]["start/chain"]
    assert chains["kept"] == chains["of"] >= 20  # it goes on forking until the harness says "enough"


@pytest.mark.parametrize(
    ("plant", "mode", "kind"),
    [
        ("crash", "armed", "crashes"),
        ("duplicated", "whole", "duplicated_events"),
        ("phantom", "whole", "phantom_workers"),
        ("descriptor", "armed", "leaked_descriptors"),
        ("file", "armed", "leaked_files"),
        ("stderr", "armed", "stderr_lines"),
        ("process", "armed", "leaked_processes"),
    ],
)
def test_a_planted_fault_is_counted_once(plant, mode, kind):
    assert storm(mode, "--plant", plant)[1] == {kind: 1}


@pytest.mark.parametrize("mode", ["whole", "windows"])
def test_a_lost_span_is_counted_against_its_way(mode):
    summary, misses = storm(mode, "--plant", "lost")
    assert misses == {"lost_events": 1}
    assert summary["children_kept"]["start/os.fork"] == {"kept": 0, "of": 1}


def test_a_hang_is_counted_with_the_stack_of_every_process():
    summary, misses = storm("armed", "--plant", "hang", "--hang-after", "4")
    assert misses == {"hangs": 1}
    (dump,) = summary["runs"][0]["details"]
    _, daemon, parent, child = dump.split("--- process")
    assert "in serve" in daemon
    assert "in reap" in parent
    assert "fsprof-monitor" in parent
    assert "in hang" in child
    assert "in reap" not in child


def test_memory_growth_is_counted_in_bytes_and_in_objects():
    assert storm("armed", "--plant", "memory")[1] == {"memory_leaks": 2}


def test_a_leaked_thread_is_counted_and_so_is_the_fork_warning_that_it_causes():
    _, misses = storm("armed", "--plant", "thread", "--scale=0.01")
    assert misses["leaked_threads"] == 1
    assert ("fork_warnings" in misses) == (sys.version_info >= (3, 12))


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python warns from 3.12")
def test_a_stall_is_counted_once_however_many_forks_pass_it():
    """Two stalls, with ten forks in each. A busy machine may add some of its own."""
    summary, misses = storm("armed", "--plant", "stalls", "--timed")
    assert list(misses) == ["fork_warnings"]
    assert 2 <= summary["totals"]["overruns"] < 20


@pytest.mark.parametrize(
    ("asked_ms", "joined_ms", "span_ms", "is_owed"),
    [
        pytest.param(1020, None, 1030, True, id="born in the window, and absent from the trace"),
        pytest.param(1020, 50, 1030, True, id="born in the window, and joined late"),
        pytest.param(900, 50, 1060, True, id="older, after it joined"),
        pytest.param(900, 50, 1030, False, id="older, before it joined"),
        pytest.param(1020, 20, 1110, False, id="after the window"),
    ],
)
def test_what_a_window_owes(tmp_path, asked_ms, joined_ms, span_ms, is_owed):
    """The window runs from 1000 to 1100 ms. The trace lacks the child's span."""
    (tmp_path / "ledger").write_text(
        f"span parent 0 10 {1010 * MS} {1010 * MS} 0 .\n"
        f"child 1 os.fork return {asked_ms * MS} .\n"
        f"span 1 0 11 {span_ms * MS} {span_ms * MS} 0 .\n"
        f"span 1 1 11 {1070 * MS} {1070 * MS} 0"  # cut short by SIGKILL, so never committed
    )
    processes = [
        {"pid": 10, "os_pid": 10, "start_us": 5000},
        {"pid": 11, "os_pid": 11, "start_us": joined_ms and joined_ms * 1000},
    ]
    event = {"cat": "user_annotation", "name": "numbered", "pid": 10, "ts": 10_000}
    event["args"] = {"key": "parent", "n": 0}
    path = tmp_path / "trace.json"
    path.write_text(json.dumps({"traceEvents": [event], "fsprof": {"processes": processes}}))
    tally = Tally("made up", "windows")
    Audit(Ledger(tmp_path / "ledger"), AskedWindow(path, 800 * MS, 100 * MS, 1008 * MS), tally).run()
    assert tally.counts["lost_events"] == is_owed
    assert tally.counts["committed_events"] == 1 + is_owed


def test_the_torch_storms_refuse_to_run_without_torch():
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('stress', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", code, "--torch"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert "--torch needs PyTorch" in done.stderr


def test_splitting_a_storm_into_runs_keeps_its_size():
    assert sum(TORCH_STORMS["compile-pool"].shares(1)) == 200
    assert TORCH_STORMS["compile-pool"].shares(0.255) == [17, 17, 17]


@pytest.mark.usefixtures("torch")
def test_a_checksum_that_differs_from_the_control_is_counted():
    _, misses = storm("windows", "--torch", "--plant=result", only="operators")
    assert misses == {"changed_results": 1}


@pytest.mark.usefixtures("torch")
def test_each_user_profile_that_lacks_its_operators_is_counted():
    summary, misses = storm("off", "--torch", "--plant=result", only="user-profiler")
    assert misses == {"changed_results": summary["totals"]["user_profiles"]}


def write_trace(folder, events, **process):
    process = {"pid": 10, "os_pid": 10, "start_us": 0, "outcome": "traced"} | process
    events = [{"pid": 10, "cat": "user_annotation", "args": {}} | event for event in events]
    path = folder / "trace.json"
    path.write_text(json.dumps({"traceEvents": events, "fsprof": {"processes": [process]}}))
    return path


def misses_of(tally):
    return {kind: tally.counts[kind] for kind in MISSES if tally.counts[kind]}


@pytest.mark.parametrize(
    ("role", "job_us", "expected"),
    [
        ("compile worker 1", 900, {}),
        ("forked child", 900, {"failed_captures": 1}),
        ("compile worker 1", 5000, {"lost_events": 1}),
    ],
)
def test_a_compile_job_must_have_its_span_in_a_named_worker(tmp_path, role, job_us, expected):
    (tmp_path / "ledger").write_text(f"span w 0 10 {MS} {MS} 0 .")
    body = {"name": "numbered", "ts": 1000, "args": {"key": "w", "n": 0}}
    path = write_trace(tmp_path, [body, {"name": "compile job", "ts": job_us, "dur": 200}], role=role)
    tally = Tally("made up", "windows")
    CompileAudit(Ledger(tmp_path / "ledger"), AskedWindow(path), tally).run()
    assert misses_of(tally) == expected


@pytest.mark.parametrize(
    ("copies", "state", "steps", "shapes", "expected"),
    [
        pytest.param(2, "ok", 1, False, {}, id="whole"),
        pytest.param(0, "ok", 1, False, {"failed_captures": 1}, id="no operators"),
        pytest.param(1, "ok", 1, False, {"lost_events": 2}, id="half a step"),
        pytest.param(4, "ok", 1, False, {"duplicated_events": 2}, id="saved twice"),
        pytest.param(2, "it gave way", 1, False, {"failed_captures": 1}, id="gave way to nobody"),
        pytest.param(2, "ok", 2, False, {"failed_captures": 1}, id="too few steps"),
        pytest.param(2, "ok", 1, True, {"failed_captures": 1}, id="no shapes"),
    ],
)
def test_what_a_capture_of_operators_owes(tmp_path, copies, state, steps, shapes, expected):
    events = [{"cat": "cpu_op", "name": name, "ts": 5} for name in ("aten::addmm", "AddmmBackward0") * copies]
    events.append({"name": "ProfilerStep#3", "ts": 0, "dur": 10})
    path = write_trace(tmp_path, events, collectors={"ops": state})
    tally = Tally("made up", "windows")
    OperatorAudit(OperatorRequest("--steps", 0, steps, shapes), tally).run(path, 10)
    assert misses_of(tally) == expected
