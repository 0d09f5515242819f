"""CUPTI is closed when the interpreter exits, and a program that embeds Python may then start another."""

import sys

import pytest

from tests.native.test_embedding import embedding
from tests.worker.collectors.gpu.support import kernels


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="its ctypes crashes in a restarted interpreter")
def test_each_round_has_its_kernels(gpu):
    program = """
    device = Device()
    wait_for(is_tracing)
    device.run()
    """
    gpu.fsprof("run", "-o", "t.json", "--", *embedding(gpu, program, program))
    trace = gpu.trace("t.json")
    assert sum(kernels(trace).values()) == 2
    assert [process["collectors"]["gpu"] for process in trace.processes.values()] == ["ok", "ok"]
