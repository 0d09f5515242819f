"""`fsprof doctor`'s GPU check: a trial capture, in a child process because it has to initialise CUDA."""

import json
import os
import subprocess
import sys
import tempfile

from forksafe_prof._native import core
from forksafe_prof._spool import gpu_reasons
from forksafe_prof._spool.collector_states import OK

_NONE = "no GPU activity will be recorded"
_TIMEOUT_S = 60
_PROGRAM = """
import ctypes, sys, forksafe_prof
if code := ctypes.CDLL("libcuda.so.1").cuInit(0):
    sys.exit(f"CUDA does not work here: cuInit returned {code}" + " (no device)" * (code == 100))
with forksafe_prof.trace(sys.argv[1], gpu=True) as trace:
    pass
sys.exit(trace.error)
"""


def check_gpu(directory: str) -> tuple[str, str]:
    """A status and a message. It never fails, since a CPU trace does not depend on it."""
    if not core.gpu_has_driver():
        return "ok", f"{_NONE}: {gpu_reasons.NO_DRIVER}"
    with tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, "-P", "-c", _PROGRAM, f"{folder}/trace.json"]
        environment = os.environ | {"FSPROF": "", "FSPROF_DIR": directory}
        try:
            done = subprocess.run(argv, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return "warning", f"a trial capture did not end within {_TIMEOUT_S} s"
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[2]
            return (
                "warning",
                f"{_NONE}: {last_line or f'a trial capture ended with status {done.returncode}'}",
            )
        with open(argv[-1], encoding="utf-8") as file:
            trace = json.load(file)
    process = trace["fsprof"]["processes"][0]
    if process["collectors"]["gpu"] != OK:
        return "warning", f"{_NONE}: {process['collectors']['gpu']}"
    started = f"CUPTI {trace['cupti_version']} starts and stops"
    if not trace["deviceProperties"]:
        return "warning", f"{started}; {process['reason']}"
    return "ok", f"{started} on {', '.join(device['name'] for device in trace['deviceProperties'])}"
