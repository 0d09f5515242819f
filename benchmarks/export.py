"""Export speed, memory and size, beside viztracer's save: python -m benchmarks.export [--scale 0.01]

Each run records a real program in a fresh interpreter, and times the end of its `trace()` block. That
includes an fsync, which viztracer does not do. Memory is the whole process's peak, so the heap is less.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import forksafe_prof

ENDINGS = (".json", ".pftrace")
OPTIONS = {
    "calls": {"python": "calls", "min_call": 0},
    "spans": {"python": "off"},
    "samples": {"python": "sample", "rate": 1000},
}
THREADS, DEPTH = 20, 100
SAMPLED_SLICES_PER_S = 400_000  # roughly; the table gives the true count


def leaf() -> None:
    pass


def branch() -> None:
    leaf()
    leaf()
    leaf()


def calls(count: int) -> None:
    for _ in range(count // 4):
        branch()


def spans(count: int) -> None:
    for number in range(count // 2):
        with forksafe_prof.span("batch", number=number), forksafe_prof.span("load"):
            pass


def samples(count: int) -> None:
    """Threads switch between two deep stacks, so that many samples end a whole stack of slices."""

    def left(depth: int) -> None:
        left(depth - 1) if depth else time.sleep(0.002)

    def right(depth: int) -> None:
        right(depth - 1) if depth else time.sleep(0.002)

    def switch() -> None:
        while time.monotonic() < end:
            left(DEPTH)
            right(DEPTH)

    end = time.monotonic() + count / SAMPLED_SLICES_PER_S
    threads = [threading.Thread(target=switch) for _ in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def record(tool: str, kind: str, count: int, path: str) -> None:
    """The child's half of `measure`."""
    work = globals()[kind]
    if tool == "viztracer":
        from viztracer import VizTracer

        with VizTracer(tracer_entries=count + 1000, output_file=path, verbose=0):
            work(count)
            began = time.perf_counter()
    else:
        with forksafe_prof.trace(path, max_size="8GB", **OPTIONS[kind]) as tracing:
            work(count)
            began = time.perf_counter()
        if tracing.error or any(process["dropped"] for process in tracing.processes):
            sys.exit(f"the trace is not whole: {tracing.error or tracing.processes}")
    seconds = time.perf_counter() - began
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(json.dumps([seconds, int(peak_kib) * 1024]))


class Run(NamedTuple):
    export_s: float
    peak_bytes: int
    file_bytes: int
    slices: int
    read_s: float


def measure(tool: str, kind: str, count: int, ending: str, folder: str | None) -> Run:
    from forksafe_prof._formats.reading import (
        open_trace,
    )  # not in the child, whose export pays for its imports

    with tempfile.TemporaryDirectory(dir=folder) as out, tempfile.TemporaryDirectory(dir="/tmp") as home:
        path = os.path.join(out, f"trace{ending}")
        code = f"from benchmarks.export import record; record{(tool, kind, count, path)!r}"
        printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"FSPROF_DIR": home})
        began = time.perf_counter()
        with open_trace(path) as trace:
            slices = sum(event["ph"] == "X" for event in trace.events())
        read_s = time.perf_counter() - began
        if kind != "samples" and slices < count:
            sys.exit(f"{tool} wrote {slices} slices of {count}")
        return Run(*json.loads(printed), os.path.getsize(path), slices, read_s)


def beside_viztracer(count: int, rounds: int, folder: str | None) -> None:
    runs: dict[tuple[str, str], list[Run]] = {("viztracer", ".json"): []}
    runs |= {("fsprof", ending): [] for ending in (*ENDINGS, ".json.gz")}
    for _ in range(rounds):
        for (tool, ending), found in runs.items():
            found.append(measure(tool, "calls", count, ending, folder))
    print(f"Export of {count:,} calls, {rounds} rounds interleaved")
    print(f"{'':18} {'median s':>8} {'range s':>13} {'x viztracer':>11} {'file MB':>8} {'peak MB':>8}")
    theirs = statistics.median(run.export_s for run in runs["viztracer", ".json"])
    for (tool, ending), found in runs.items():
        times = [run.export_s for run in found]
        median = statistics.median(times)
        print(
            f"{tool + ' ' + ending:18} {median:8.2f} {min(times):6.2f}-{max(times):<6.2f}"
            f" {theirs / median:11.1f} {found[0].file_bytes / 1e6:8.1f}"
            f" {max(run.peak_bytes for run in found) / 1e6:8.0f}",
            flush=True,
        )


def growth(kinds: list[str], count: int, folder: str | None) -> None:
    print(f"{'':17} {'slices':>11} {'export s':>8} {'peak MB':>8}   for each slice:", end="")
    print(f" {'export ns':>9} {'read ns':>8} {'bytes':>6} {'of JSON':>8}")
    for kind in kinds:
        for size in (count, 10 * count):
            runs = [measure("fsprof", kind, size, ending, folder) for ending in ENDINGS]
            for ending, run in zip(ENDINGS, runs, strict=True):
                each = run.file_bytes / run.slices
                print(
                    f"{kind + ' ' + ending:17} {run.slices:11,} {run.export_s:8.2f}"
                    f" {run.peak_bytes / 1e6:8.0f} {'':17}"
                    f" {run.export_s / run.slices * 1e9:9.0f} {run.read_s / run.slices * 1e9:8.0f}"
                    f" {each:6.1f} {each * runs[0].slices / runs[0].file_bytes:8.1%}",
                    flush=True,
                )


def main() -> None:
    parts = ["viztracer", *OPTIONS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scale", type=float, default=1, help="1 is 1M and 10M events, and needs 3 GB of disk"
    )
    parser.add_argument("--rounds", type=int, default=5, help="beside viztracer")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--folder", help="where the traces are written")
    options = parser.parse_args()
    count = max(round(250_000 * options.scale), 1) * 4
    if "viztracer" in options.only:
        if not importlib.util.find_spec("viztracer"):
            parser.error("viztracer is not installed: pip install viztracer, or leave it out with --only")
        beside_viztracer(count, options.rounds, options.folder)
    if kinds := [kind for kind in OPTIONS if kind in options.only]:
        growth(kinds, count, options.folder)


if __name__ == "__main__":
    main()
