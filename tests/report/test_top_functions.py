"""The top functions in the table at the end of a capture."""

import json
import shutil
import struct

import pytest

from forksafe_prof._report.loading import open_job
from forksafe_prof._report.stacks import combined
from forksafe_prof._report.top_functions import ProcessTop, TopFunctions
from tests.support import ROOT


def frames(*names):
    return tuple((name, "/job/train.py", 1) for name in names)


def test_cpu_time_ranks_them_and_a_comprehension_is_part_of_its_function():
    top = TopFunctions()
    top.add_sample(frames("main", "wait"), True, 900, 0)
    top.add_sample(frames("main"), True, 100, 10)
    top.add_sample(frames(*["outer"] * 50, "decode", "decode.<locals>.<genexpr>"), False, 300, 200)
    top.add_sample(frames("decode"), False, 100, 100)
    top.add_sample(frames("listen"), False, 1000, 0)
    top.end_process(7)
    top.end_process(8)
    busiest, usual_place = top.by_pid[7]
    assert [(function.name, time.wall_ns, time.cpu_ns) for function, time in busiest] == [
        ("decode", 400, 300),
        ("main", 100, 10),
        ("listen", 1000, 0),
    ]
    assert usual_place.name == "wait" and top.by_pid[8] == ProcessTop([], None)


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
