"""What the report reads from the trace of a capture that was thinned."""

from forksafe_prof._report.loading import open_job
from forksafe_prof._report.model import Coarse, LeftOut
from tests.report.made_up import MadeUp

MS = 10**6


def test_a_process_knows_its_coarse_stretch_and_what_was_left_out(tmp_path):
    trace = MadeUp()
    trace.process(1, "main")
    trace.slice(1, "fsprof", "recording", 0, 900)
    trace.slice(1, "fsprof", "coarse samples", 10, 500, tid=10**7, period_us=40_000)
    lost = {"cat": "user_annotation", "name": "item", "count": 12, "total_us": 30.5, "shorter_than_us": 4}
    trace.slice(1, "fsprof", "left out: item", 10, 400, tid=10**7 + 1)
    trace.events[-1]["args"] = lost
    with open_job([str(trace.save(tmp_path / "t.json"))]) as job:
        [process] = job.processes
    assert process.coarse == Coarse(10 * MS, 510 * MS, 40 * MS)
    assert process.left_out == [LeftOut(10 * MS, 410 * MS, "user_annotation", "item", 12, 30_500, 4000)]
    assert not process.threads
