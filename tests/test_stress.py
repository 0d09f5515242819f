"""The storms' checks can fail: each planted fault is counted, as that fault and no other."""

import json
import shutil
import subprocess
import sys

import pytest

from stress.audit import Audit, Ledger, Window
from stress.tally import MISSES, Tally
from tests.support import ROOT

MS = 1_000_000


def storm(mode, *flags):
    """A small storm's summary, and its misses."""
    argv = [sys.executable, "-m", "stress", "--json", "--seed=1", "--scale=0.001", "--only=chains"]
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
    assert summary["children_kept"]["start/chain"] == {"kept": 20, "of": 20}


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
    assert "fsprof-config" in parent
    assert "in hang" in child
    assert "in reap" not in child


def test_memory_growth_is_counted_in_bytes_and_in_objects():
    assert storm("armed", "--plant", "memory")[1] == {"memory_leaks": 2}


def test_a_leaked_thread_is_counted_and_so_is_the_fork_warning_that_it_causes():
    _, misses = storm("armed", "--plant", "thread", "--scale=0.01")
    assert misses["leaked_threads"] == 1
    assert ("fork_warnings" in misses) == (sys.version_info >= (3, 12))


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
    Audit(Ledger(tmp_path / "ledger"), Window(path, 800 * MS, 100 * MS, 1008 * MS), tally).run()
    assert tally.counts["lost_events"] == is_owed
    assert tally.counts["committed_events"] == 1 + is_owed
