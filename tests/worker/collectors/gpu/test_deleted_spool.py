"""GPU activity is recorded again once a deleted spool has been made anew."""

from tests.spool.test_deleted_files import REJOINED
from tests.worker.collectors.gpu.support import kernels


def test_kernels_after_the_deletion_are_in_the_trace(gpu):
    program = """
device = Device()
wait_for(is_tracing)
device.launch(2, "before", 1000)
os.rename(os.environ["FSPROF_DIR"], os.environ["FSPROF_DIR"] + ".gone")
rejoined(1)
wait_for(is_tracing)
device.launch(3, "after", 1000)
"""
    assert kernels(gpu.record(REJOINED + program))["after"] == 3
