"""`doctor` and the GPU check use cuda-python where it is installed, and say so where it is not."""

import importlib.util

import pytest

from tests.worker.collectors.gpu.support import doctor, stress


@pytest.fixture
def with_the_extra():
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        pytest.skip("cuda-python is missing: scripts/setup test,cuda")


def test_doctor_gives_each_devices_details(gpu, with_the_extra):
    ((status, message),) = doctor(gpu, {"STAND_IN_DEVICES": 2})
    details = [f"GPU {index} has compute capability 75.76, 16 SMs and 80 GiB" for index in (0, 1)]
    assert (status, message.split("; ")[1:]) == ("ok", details)


def test_the_gpu_check_holds_our_description_against_nvidias(gpu, with_the_extra):
    summary, said = stress(gpu, ["cuda-python"], env={"STAND_IN_DEVICES": 2})
    assert summary["outcome"] == "passed", said


def test_without_it_both_say_so_and_capture_works(gpu):
    gpu.at_start_up("sys.modules['cuda'] = None\n")
    ((status, message),) = doctor(gpu)
    assert status == "ok" and "on Stand-in GPU" in message and "cuda-python is not installed" in message
    summary, said = stress(gpu, ["cuda-python"])
    assert summary["outcome"] == "incomplete" and "it needs cuda-python, the extra `cuda`" in said
