"""`python -m stress --gpu`, as far as the stand-ins can take it."""

import pytest

from forksafe_prof._native import core
from stress.gpu.checks import CHECKS
from tests.support import ROOT
from tests.worker.collectors.gpu.support import stress


@pytest.mark.skipif(core.gpu_has_driver(), reason="this host has a driver")
def test_it_skips_loudly_with_no_gpu(lab):
    summary, said = stress(lab, [], env={"PYTHONPATH": ROOT})
    assert summary["outcome"] == "skipped" and "SKIPPED" in said and "NOTHING was checked" in said


def test_the_checks_that_count_pass(gpu):
    """Those left out need another package, depend on timing, or repeat a check with another start method."""
    timed = ("cuda-python", "records", "killed", "outside", "launch-cost", "spawn", "forkserver")
    names = [name for name in CHECKS if name not in timed and "torch" not in name]
    summary, _ = stress(gpu, names)
    assert [(check["name"], check["outcome"]) for check in summary["checks"]] == [
        (n, "passed") for n in names
    ]


def test_lost_kernels_fail_it_and_leave_evidence(gpu):
    summary, said = stress(gpu, ["graphs"], "--keep", "kept", code=1, env={"STAND_IN_DROP": 50})
    assert summary["outcome"] == "failed" and "kernels in first.json" in said and "CUPTI dropped" in said
    assert (gpu.folder / "kept/graphs.tar.gz").exists()
