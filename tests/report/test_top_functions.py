"""The top functions in the table at the end of a capture."""

import json
import shutil
import struct

import pytest

from forksafe_prof._cli.summary import CaptureSummary
from forksafe_prof._export.results import ProcessResult
from forksafe_prof._report.loading import open_job
from forksafe_prof._report.stacks import combined
from forksafe_prof._report.top_functions import ProcessTop
from tests.report.sampled import MS, PID, Sampled, busy_job
from tests.support import ROOT


def top_of(job, folder):
    job.save(folder / "t.json")
    return job.top.by_pid[PID]


def test_cpu_time_ranks_them_and_a_comprehension_is_part_of_its_function(tmp_path):
    job = Sampled().add("main:2;wait:4", 900).add("main:3", 100, 10)
    job.add("outer:5;" * 50 + "decode:7;decode.<locals>.<genexpr>:8", 300, 200, tid=8)
    job.add("decode:9", 100, 100, tid=8).add("listen:11", 1000, tid=8)
    busiest, usual_place = top_of(job, tmp_path)
    assert [
        (top.function.name, top.time.wall_ns / MS, top.time.cpu_ns / MS, top.hot_place.line)
        for top in busiest
    ] == [
        ("decode", 400, 300, 8),
        ("main", 100, 10, 3),
        ("listen", 1000, 0, 11),
    ]
    job.top.end_process(8)
    assert usual_place.name == "wait" and job.top.by_pid[8] == ProcessTop([], None)


def test_the_table_counts_native_threads_and_names_the_users_line(tmp_path):
    summary = CaptureSummary()
    summary.top_functions.by_pid[PID] = top_of(busy_job(), tmp_path)
    process = ProcessResult(PID, PID, 0, "h", recorded_ns=(0, 1000 * MS))
    assert (
        summary.row(0, process)[-1]
        == "collect 70% (under query, line 10), parse 34% (line 6), (native threads) 10%"
    )


@pytest.mark.parametrize("kept", [1, 0.5])
def test_they_are_the_self_times_that_the_report_finds_in_the_trace(lab, kept):
    """A capture by steps has samples past the end of its window, as this spool has once that is moved."""
    spool = shutil.copytree(ROOT / "tests/samples/spool-v1", lab.folder / "spool")
    with open(spool / "control", "r+b") as control:
        start_ns, end_ns = struct.unpack_from("<QQ", control.read(32), 16)
        control.seek(24)
        control.write(struct.pack("<Q", start_ns + int(kept * (end_ns - start_ns))))
    printed = json.loads(lab.fsprof("recover", spool, "-o", "t.json", "--json").stdout)["processes"]
    assert any(process["top"] for process in printed)
    with open_job([str(lab.folder / "t.json")]) as job:
        read = {p.pid: combined(thread.profile() for thread in p.threads).by_self() for p in job.processes}
    for process in printed:
        assert len(process["top"]) == min(len(read[process["pid"]]), 3)
        for row in process["top"]:
            time = read[process["pid"]][row["name"], row["file"], row["line"]]
            assert row["sampled_s"] == pytest.approx(time.wall_ns / 1e9, abs=1e-5)
            assert row["running_s"] == pytest.approx(time.cpu_ns / 1e9, abs=1e-4)
