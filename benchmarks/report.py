"""`fsprof report` on a million spans, beside an earlier commit's: python -m benchmarks.report

That commit is built from git, for this Python. Each release traces the same program with default settings,
and they take turns to report on their own traces.
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks import harness

_PROGRAM = """
import os, sys
from forksafe_prof import span

def serve(requests):
    for _ in range(requests):
        with span("request"):
            with span("parse"):
                sum(range(20))
            with span("handle"), span("query"):
                sum(range(50))

spans, processes = map(int, sys.argv[1:])
if processes == 1:
    serve(spans // 4)
else:
    for _ in range(processes):
        if not os.fork():
            serve(spans // 4 // processes)
            os._exit(0)
    for _ in range(processes):
        os.wait()
"""
# A child's peak memory starts from that of the process that began it, so a small one does that.
_MEASURE = """
import json, resource, subprocess, time
began = time.monotonic()
printed = subprocess.check_output({command}, text=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([printed, time.monotonic() - began, sum(usage[:2]), usage.ru_maxrss * 1024 / 1e6]))
"""


def _build(commit: str, folder: Path) -> str:
    """Returns its Python."""
    source, venv = folder / "source", folder / "venv"
    source.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=harness.ROOT)
    subprocess.run(["tar", "x", "-C", source], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run([venv / "bin/pip", "install", "--quiet", source], check=True)
    return str(venv / "bin/python")


def _trace(python: str, path: Path, spans: int, processes: int) -> None:
    fsprof = ["env", f"FSPROF_DIR={path}.home", python, "-m", "forksafe_prof"]
    program = path.with_name("serve.py")
    program.write_text(_PROGRAM)
    try:
        command = [*fsprof, "run", "-o", path, "--", python, program, str(spans), str(processes)]
        subprocess.run(command, check=True, capture_output=True)
    finally:
        subprocess.run([*fsprof, "daemon", "--stop"], capture_output=True)


def _report(python: str, path: Path, spans: int) -> list[float]:
    """Its time, CPU time and peak memory."""
    command = [python, "-m", "forksafe_prof", "report", str(path)]
    printed, *cost = harness.fresh(_MEASURE.format(command=command))
    counted = sum(int(line.split()[0]) for line in printed.splitlines() if line.endswith("  request"))
    if counted != spans // 4:
        raise harness.CommandError(f"the report counts {counted} requests, not {spans // 4}:\n{printed}")
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default="df818d0", metavar="COMMIT")
    parser.add_argument("--spans", type=int, default=1_000_000)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    with harness.home() as home:
        pythons = {options.against: _build(options.against, Path(home)), "this checkout": sys.executable}
        for processes in options.processes:
            spans = options.spans - options.spans % (4 * processes)
            paths = {name: Path(home, f"{processes}-{index}.json") for index, name in enumerate(pythons)}
            costs: dict[str, list[list[float]]] = {name: [] for name in pythons}
            for name, python in pythons.items():
                _trace(python, paths[name], spans, processes)
            for _ in range(max(options.turns, 2)):
                for name, python in pythons.items():
                    costs[name].append(_report(python, paths[name], spans))
            columns = {name: list(zip(*turns, strict=True)) for name, turns in costs.items()}
            rows = [
                [
                    name,
                    f"{paths[name].stat().st_size / 1e6:.0f}",
                    *map(harness.spread, times),
                    f"{max(mb):.0f}",
                ]
                for name, (*times, mb) in columns.items()
            ]
            before, now = columns.values()
            ratios = (statistics.median(harness.ratios(before[column], now[column])) for column in (0, 1))
            rows.append(["times as fast", "", *(f"{ratio:.1f}" for ratio in ratios), ""])
            heads = ["release", "trace (MB)", "time (s)", "CPU time (s)", "peak memory (MB)"]
            harness.table(f"{spans:,} spans in {processes} process{'es' * (processes > 1)}", heads, rows)


if __name__ == "__main__":
    main()
