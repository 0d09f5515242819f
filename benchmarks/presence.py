"""What merely being there costs: at start-up, while idle, and at a fork."""

import statistics
import sysconfig
from importlib.util import find_spec

from benchmarks import commands, harness
from benchmarks.commands import BARE
from benchmarks.harness import fresh, ratios, spread

_TIMED = """
import os, site, time
began = time.perf_counter()
{}
print((time.perf_counter() - began) * 1000)
"""
_IDLE = """
import os, sys, time
while "forksafe_prof" in sys.modules and not sys.modules["forksafe_prof"].status()["connected"]:
    time.sleep(0.01)
def parent_of(pid):
    try:
        return int(open(f"/proc/{pid}/stat", "rb").read().rpartition(b")")[2].split()[1])
    except OSError:
        return 0
siblings = [int(name) for name in os.listdir("/proc") if name.isdigit() and parent_of(name) == os.getppid()]
profilers = {os.getppid(), *siblings} - {os.getpid()}
def cpu_s():
    clocks = [~pid << 3 | 2 for pid in profilers]  # as clock_getcpuclockid(3) makes them
    return time.process_time(), sum(map(time.clock_gettime, clocks))
time.sleep(0.5)
percents = []
for seconds in 3, 6:
    began = cpu_s()
    time.sleep(seconds)
    percents += [(end - start) / seconds * 100 for start, end in zip(began, cpu_s())]
print([*percents, int(open("/proc/self/status").read().partition("VmRSS:")[2].split()[0]) / 1024])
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
    """A profiler's own processes are the worker's parent and siblings. Ours serve all of a job's workers."""
    captures = commands.default_captures(folder)
    ways = {
        BARE: captures.pop(BARE),
        "armed": ["env", "FSPROF=1"],
        "flight recorder": ["env", "FSPROF_FLIGHT=30s"],
        **captures,
    }
    runs: dict[str, list[list[float]]] = {name: [] for name in ways}
    for _ in range(max(rounds // 10, 2)):
        for name, prefix in ways.items():
            runs[name].append(fresh(_IDLE, *prefix))
    bare_mib = statistics.median(mib for *_, mib in runs.pop(BARE))
    rows = []
    for name, found in runs.items():
        early, _, later, parent, mib = zip(*found, strict=True)
        outside = spread(parent, 3) if name in captures else ""
        rows.append(
            (name, spread(early, 3), spread(later, 3), outside, spread([one - bare_mib for one in mib]))
        )
    heads = (
        "",
        "% of a core for 3 s",
        "for the next 6 s",
        "% in the profiler's processes",
        "resident MiB added",
    )
    harness.table("An idle worker, after half a second of idleness", heads, rows)


def forks(rounds: int, folder: str) -> None:
    programs = {"tiny process": _FORKS.format(imports="", count=200)}
    if find_spec("torch"):
        programs["torch imported"] = _FORKS.format(imports="import torch", count=50)
    ways = {BARE: [], "armed": ["env", "FSPROF=1"]} | commands.default_captures(folder, "--subprocesses")
    rows = []
    for name, code in programs.items():
        turns = [[fresh(code, *prefix) for prefix in ways.values()] for _ in range(max(rounds // 3, 2))]
        bare, *others = zip(*turns, strict=True)
        rows.append((name, spread(bare, 0), *(spread(ratios(times, bare)) for times in others)))
    harness.table("Fork and wait", ("", "bare, us", *(f"{way}, x bare" for way in ways if way != BARE)), rows)
