import functools

import pytest

from tests.worker.collectors.gpu.fetch import NVIDIA
from tests.worker.collectors.gpu.stand_ins import StandIns
from tests.worker.collectors.gpu.support import GpuLab


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory):
    """By CUDA release."""
    if not NVIDIA.is_dir():
        pytest.skip("NVIDIA's headers and libcupti are missing: python -m tests.worker.collectors.gpu.fetch")
    return functools.cache(lambda cuda: StandIns(tmp_path_factory.mktemp("stand-ins"), cuda))


@pytest.fixture
def gpu(tmp_path, stand_ins, request):
    """A lab on a host with a stand-in GPU."""
    lab = GpuLab(tmp_path, stand_ins(getattr(request, "param", 13)))
    yield lab
    lab.close()
