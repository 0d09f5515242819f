"""What merely being there costs: at start-up, while idle, at a fork, and with many workers."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from importlib.util import find_spec

import psutil

from benchmarks import harness
from benchmarks.harness import FSPROF, fresh, ratios, spread
from forksafe_prof._control.daemon.remote import listening_pid

_TIMED = """
import os, site, time
began = time.perf_counter()
{}
print((time.perf_counter() - began) * 1000)
"""
_IDLE = """
import sys, time
while "forksafe_prof" in sys.modules and not sys.modules["forksafe_prof"].status()["connected"]:
    time.sleep(0.01)
began = time.process_time()
time.sleep({seconds})
used = (time.process_time() - began) / {seconds} * 100
print([used, int(open("/proc/self/status").read().partition("VmRSS:")[2].split()[0]) / 1024])
"""
_FORKS = """
import os, time
{imports}
time.sleep(0.1)
times = []
for _ in range({count}):
    began = time.perf_counter()
    os.waitpid(os.fork() or os._exit(0), 0)
    times.append(time.perf_counter() - began)
print(sorted(times)[{count} // 2] * 1e6)
"""
_WORKERS = 256
_POOL = f"""
import multiprocessing, time
with multiprocessing.get_context("fork").Pool({_WORKERS}) as pool:
    pool.map(time.sleep, [600] * {_WORKERS}, chunksize=1)
"""


def start_up(rounds: int, folder: str) -> None:
    read_pth = f"site.addpackage({sysconfig.get_path('purelib')!r}, 'forksafe_prof.pth', set())"
    programs = {
        "the .pth file, unarmed": read_pth,
        "arming": "import forksafe_prof.auto",
        "import zmq": "import zmq",
    }
    times: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(rounds):
        for name, code in programs.items():
            times[name].append(fresh(_TIMED.format(code)))
    rows = [(name, spread(ms), spread(ratios(ms, times["import zmq"]))) for name, ms in times.items()]
    harness.table("Start-up, in a fresh interpreter", ("", "ms", "x import zmq"), rows)


def idle(rounds: int, folder: str) -> None:
    code = _IDLE.format(seconds=4)
    pairs = [(fresh(code), fresh(code, FSPROF="1")) for _ in range(max(rounds // 10, 2))]
    cpu, memory = ([armed[column] - bare[column] for bare, armed in pairs] for column in range(2))
    rows = [("% of a core", spread(cpu, 3)), ("resident MiB", spread(memory))]
    harness.table("An idle process, armed and connected", ("", "added"), rows)


def forks(rounds: int, folder: str) -> None:
    programs = {"tiny process": _FORKS.format(imports="", count=200)}
    if find_spec("torch"):
        programs["torch imported"] = _FORKS.format(imports="import torch", count=50)
    run = (*FSPROF, "run", "-o", f"{folder}/trace.json", "--")
    rows = []
    for name, code in programs.items():
        turns = [
            (fresh(code), fresh(code, FSPROF="1"), fresh(code, *run)) for _ in range(max(rounds // 3, 2))
        ]
        bare, armed, recording = zip(*turns, strict=True)
        rows.append((name, spread(bare, 0), spread(ratios(armed, bare)), spread(ratios(recording, bare))))
    harness.table("Fork and wait", ("", "bare, us", "armed, x bare", "recording, x bare"), rows)


def _join(folder: str, rate: str) -> tuple[float, int]:
    """When the last one began to record, and how many never did."""
    command = [*FSPROF, "trace", "-d", "1", "--rate", rate, "--json", "-o", f"{folder}/trace.json"]
    processes = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["processes"]
    starts_us = [process["start_us"] for process in processes if process["start_us"] is not None]
    return max(starts_us) / 1000, _WORKERS + 1 - len(starts_us)


def many_workers(rounds: int, folder: str) -> None:
    env = os.environ | {"FSPROF": "1"}
    job = subprocess.Popen([sys.executable, "-c", _POOL], env=env, start_new_session=True)
    try:
        while len(json.loads(subprocess.check_output([*FSPROF, "ps", "--json"]))) <= _WORKERS:
            if job.poll() is not None:
                sys.exit("the pool ended early")
        turns = {rate: [_join(folder, rate) for _ in range(max(rounds // 3, 2))] for rate in ("100", "10")}
        daemon_mb = psutil.Process(listening_pid(os.environ["FSPROF_DIR"])).memory_info().rss / 1e6
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        job.wait()
    rows = []
    for rate, found in turns.items():
        joined_ms, missed = zip(*found, strict=True)
        rows.append(
            (rate, spread(joined_ms, 0), f"{joined_ms[0]:.0f}", f"{max(joined_ms):.0f}", str(sum(missed)))
        )
    title = f"{_WORKERS} waiting workers; the daemon has {daemon_mb:.0f} MB resident"
    harness.table(title, ("Hz", "until all record, ms", "first", "worst", "left out"), rows)
