"""Time and memory against the number of hosts: python -m benchmarks.hosts [--hosts 2 4 --spans 1000]

A simulated host is a folder with a real worker, daemon and agent, reached through --via. All share this
machine's cores, so only the command's own figures (CPU, merge, memory) carry over to a real cluster.
"""

import argparse
import contextlib
import json
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from forksafe_prof._formats.reading import open_trace

FSPROF = [sys.executable, "-m", "forksafe_prof"]
PATIENCE_S = 120
WORKER = """
import sys, time, forksafe_prof.auto, forksafe_prof as fp
print(flush=True)
while fp.status()["state"] != "recording":
    time.sleep(0.2)
time.sleep(0.2)  # workers join a little before the window opens
for number in range(int(sys.argv[1])):
    with fp.span("batch", number=number):
        pass
print(flush=True)
sys.stdin.read()
"""


def peak_mb() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def stopwatch(since: tuple[float, float] = (0, 0)) -> tuple[float, float]:
    return time.perf_counter() - since[0], time.process_time() - since[1]


def run_command() -> None:
    """`fsprof`, with a stopwatch on its merge. The figures are those at the merge's end."""
    from forksafe_prof._cli.main import main
    from forksafe_prof._control.cluster import gathering

    def timed(parts, *args):
        began = stopwatch()
        summary = merge(parts, *args)
        usage, sent = resource.getrusage(resource.RUSAGE_SELF), sum(os.path.getsize(p.path) for p in parts)
        figures = [*stopwatch(began), usage.ru_utime + usage.ru_stime, peak_mb(), sent * 4 / 3]
        Path("figures").write_text(json.dumps(figures))
        return summary

    merge, gathering.merge = gathering.merge, timed
    main()


def merge_copies(count: int, part: str, path: str) -> None:
    from forksafe_prof._control.cluster.merging import Part, merge

    began = stopwatch()
    merge([Part(part, f"host{number}") for number in range(count)], path)
    print(json.dumps([*stopwatch(began), peak_mb()]))


def count_spans(path: Path, expected: int) -> None:
    with open_trace(path) as trace:
        found = sum(event["name"] == "batch" for event in trace.events())
    if found != expected:
        sys.exit(f"the trace has {found} spans of {expected}")


def in_child(call: str) -> list[str]:
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path[0] = {os.getcwd()!r}; from benchmarks.hosts import *; {call}",
    ]


def capture(count: int, spans: int, folder: Path, name: str) -> list[float]:
    homes = [{**os.environ, "FSPROF_DIR": f"{folder}/h{number}"} for number in range(1, count + 1)]
    with contextlib.ExitStack() as stack:
        # Linux shares the CPU out by session. Each agent has one, and would starve the rest if they had not.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
        argv = [sys.executable, "-c", WORKER, str(spans)]
        workers = [stack.enter_context(subprocess.Popen(argv, env=home, **pipes)) for home in homes]
        for worker, home in zip(workers, homes, strict=True):
            stack.callback(worker.kill)
            worker.stdout.readline()
            daemon = subprocess.Popen([*FSPROF, "daemon"], env=home, stderr=subprocess.PIPE, **pipes)
            stack.callback(stack.enter_context(daemon).kill)
            daemon.stderr.readline()
        argv = [*in_child("run_command()"), "trace", "--hosts", f"h[1-{count}]", "-o", name, "-d", "10m"]
        argv += ["--via", f"env FSPROF_DIR={folder}/{{host}}", "--remote-fsprof", " ".join(FSPROF)]
        argv += ["--python", "off", "--host-timeout", "10m"]
        command = stack.enter_context(
            subprocess.Popen(argv, cwd=folder, stdout=subprocess.DEVNULL, start_new_session=True)
        )
        stack.callback(command.kill)
        # If a host has dropped out, the command says why once it is told to end.
        deadline = time.monotonic() + PATIENCE_S
        for worker in workers:
            select.select([worker.stdout], [], [], max(deadline - time.monotonic(), 0))
        command.send_signal(signal.SIGINT)
        if command.wait():
            sys.exit(f"fsprof trace ended with {command.returncode}")
    count_spans(folder / name, count * spans)
    return json.loads((folder / "figures").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--hosts", type=int, nargs="+", default=[8, 16, 32, 64], help="64 need 5 GB of memory"
    )
    parser.add_argument("--spans", type=int, default=20_000, help="on each host")
    parser.add_argument(
        "--copies", type=int, default=1000, help="also merge one host's trace this many times"
    )
    parser.add_argument("--ending", default=".json", choices=[".json", ".json.gz", ".pftrace"])
    options = parser.parse_args()
    name = f"all{options.ending}"
    print(
        f"{'hosts':>11} {'spans':>11} {'merge s':>8} {'CPU us/span':>11} {'peak MB':>8} {'file MB':>8}",
        end="",
    )
    print(f" {'all CPU s':>9} {'sent MB':>8}")

    def show(label: str, count: int, merge_s: float, cpu_s: float, peak: float, rest: str = "") -> None:
        spans, size = count * options.spans, (folder / name).stat().st_size / 1e6
        figures = f"{spans:11,} {merge_s:8.2f} {cpu_s / spans * 1e6:11.2f} {peak:8.1f} {size:8.1f}"
        print(f"{label:>11} {figures} {rest}", flush=True)

    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        folder = Path(temporary)
        for count in options.hosts:
            merge_s, cpu_s, all_s, peak, sent = capture(count, options.spans, folder, name)
            show(str(count), count, merge_s, cpu_s, peak, f"{all_s:9.2f} {sent / 1e6:8.1f}")
        if options.copies:
            capture(1, options.spans, folder, "one.json.gz")
            call = f"merge_copies({options.copies}, 'one.json.gz', {name!r})"
            figures = json.loads(subprocess.check_output(in_child(call), cwd=folder))
            count_spans(folder / name, options.copies * options.spans)
            show(f"{options.copies} copies", options.copies, *figures)


if __name__ == "__main__":
    main()
