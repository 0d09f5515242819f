"""`fsprof doctor`'s GPU check. Each part runs in a child process, because it has to initialise CUDA."""

import json
import os
import subprocess
import sys
import tempfile

from forksafe_prof._base.errors import FsprofError
from forksafe_prof._native import core
from forksafe_prof._spool import gpu_reasons
from forksafe_prof._spool.collector_states import OK

_NONE = "no GPU activity will be recorded"
_TIMEOUT_S = 60
_TRIAL = """
import ctypes, sys, forksafe_prof
if code := ctypes.CDLL("libcuda.so.1").cuInit(0):
    sys.exit(f"CUDA does not work here: cuInit returned {code}" + " (no device)" * (code == 100))
with forksafe_prof.trace(sys.argv[1], gpu=True) as trace:
    pass
sys.exit(trace.error)
"""
# It makes no context, which would take memory from the jobs on that device.
_DESCRIPTION = """
import sys
try:
    from cuda.bindings import driver
except ModuleNotFoundError:
    sys.exit("cuda-python is not installed (it is the extra `cuda`, and captures do not need it)")
def ask(function, *args):
    status, *answers = getattr(driver, function)(*args)
    if status:
        sys.exit(f"{function} returned {int(status)}")
    return answers[0] if answers else None
ask("cuInit", 0)
for index in range(ask("cuDeviceGetCount")):
    device = ask("cuDeviceGet", index)
    major, minor, sms = (
        ask("cuDeviceGetAttribute", getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    gib = ask("cuDeviceTotalMem", device) / 2**30
    print(f"GPU {index} has compute capability {major}.{minor}, {sms} SMs and {gib:.0f} GiB")
"""


class _ChildFailed(FsprofError):
    pass


def check_gpu(directory: str) -> tuple[str, str]:
    """A status and a message. It never fails, since a CPU trace does not depend on it."""
    if not core.gpu_has_driver():
        return "ok", f"{_NONE}: {gpu_reasons.NO_DRIVER}"
    try:
        status, message = _try_capture(directory)
    except _ChildFailed as error:
        return "warning", f"{_NONE}: {error}"
    try:
        details = _run("cuda-python", directory, _DESCRIPTION).splitlines()
    except _ChildFailed as error:
        details = [f"no details of the devices: {error}"]
    return status, "; ".join([message, *details])


def _run(what: str, directory: str, program: str, *args: str) -> str:
    argv = [sys.executable, "-P", "-c", program, *args]
    environment = os.environ | {"FSPROF": "", "FSPROF_DIR": directory}
    try:
        done = subprocess.run(argv, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise _ChildFailed(f"{what} did not end within {_TIMEOUT_S} s") from None
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise _ChildFailed(last_line or f"{what} ended with status {done.returncode}")
    return done.stdout


def _try_capture(directory: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/trace.json"
        _run("a trial capture", directory, _TRIAL, path)
        with open(path, encoding="utf-8") as file:
            trace = json.load(file)
    process = trace["fsprof"]["processes"][0]
    if process["collectors"]["gpu"] != OK:
        return "warning", f"{_NONE}: {process['collectors']['gpu']}"
    started = f"CUPTI {trace['cupti_version']} starts and stops"
    if not trace["deviceProperties"]:
        return "warning", f"{started}; {process['reason']}"
    return "ok", f"{started} on {', '.join(device['name'] for device in trace['deviceProperties'])}"
