"""Runs the fork storms and the timed measurements, or the PyTorch storms. Exits 1 on any miss."""

import argparse
import importlib.util
import json
import math
import multiprocessing
import random
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

from stress import report, storms, timings
from stress.gpu import command as gpu
from stress.pytorch.storms import STORMS as TORCH_STORMS
from stress.supervisor import RunOptions, opened
from stress.tally import Tally

_TIMINGS = {
    "stuck-monitor": ("armed", "whole"),
    "stuck-config": ("armed", "whole"),
    "stuck-sampler": ("whole",),
    "cadence": ("windows",),
}
_PLANTS = "hang crash lost duplicated phantom descriptor thread file memory process stderr stalls".split()  # noqa: SIM905
_TORCH_PLANTS = ["result"]  # compile-pool has none
_QUICK_SCALE = 0.015
_FULL_TRIGGERS = 10
_FULL_FORKS = 100_000
_RUNS_AT_ONCE = 2
_LIMIT_S = 600  # for one run, at full size or below


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m stress", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(10**6), help="fixes every choice, but not the timing")
    add("--torch", action="store_true", help="run the PyTorch storms in place of the others")
    add("--calls", action="store_true", help="capture with --python calls; the timings are left out")
    add("--gpu", action="store_true", help="run the checks that need a GPU; see --gpu --help")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", dest="scale", action="store_const", const=_QUICK_SCALE, help="for CI")
    size.add_argument("--scale", type=float, help="a multiple of the full run, which has over 100,000 forks")
    parser.set_defaults(scale=1.0)
    names = [*storms.STORMS, *_TIMINGS, *TORCH_STORMS]
    add("--only", action="append", choices=names, metavar="NAME", help=f"repeatable: {', '.join(names)}")
    add("--mode", action="append", choices=storms.MODES, help="repeatable; 'off' is a control, with FSPROF=0")
    add(
        "--timed",
        action=argparse.BooleanOptionalAction,
        help="being late fails a run too, so it needs a quiet machine (default: at full size)",
    )
    add("--hang-after", type=float, default=45, metavar="SECONDS", help="of no progress (default: 45)")
    add(
        "--plant",
        choices=[*_PLANTS, *_TORCH_PLANTS],
        help="put a fault into each storm, to see that it is counted",
    )
    add("--json", action="store_true", help="print the summary as JSON, and progress to stderr")
    options = parser.parse_args()
    if not 0 < options.scale < math.inf:
        parser.error("--scale must be above 0")
    if options.timed is None:
        options.timed = options.scale >= 1
    if not any(runs for runs, _ in _batches(options)):
        parser.error(
            f"nothing runs with that --only in that --mode, {'with' if options.torch else 'without'} --torch"
        )
    if options.plant and options.plant not in (plants := _TORCH_PLANTS if options.torch else _PLANTS):
        parser.error(f"these storms take only these for --plant: {', '.join(plants)}")
    if options.torch and not importlib.util.find_spec("torch"):
        parser.error(f"--torch needs PyTorch, and {sys.executable} has none: pip install torch")
    return options


def _is_chosen(options: argparse.Namespace, name: str, mode: str) -> bool:
    return name in (options.only or [name]) and (mode in options.mode if options.mode else mode != "off")


def _storm_runs(options: argparse.Namespace) -> list[tuple[str, str]]:
    runs = [(name, mode) for name, storm in storms.STORMS.items() for mode in (*storm.children, "off")]
    # Faults first: it is the longest in a quick run, and would otherwise end alone.
    return sorted((run for run in runs if _is_chosen(options, *run)), key=lambda run: run[1] != "faults")


def _timing_runs(options: argparse.Namespace) -> list[tuple[str, str]]:
    return [
        (name, mode)
        for name in _TIMINGS
        for mode in _TIMINGS[name]
        if _is_chosen(options, name, mode) and not options.calls
    ]


def _torch_runs(options: argparse.Namespace) -> list[tuple[str, str, int]]:
    return [
        (name, mode, part)
        for name, storm in TORCH_STORMS.items()
        for mode in storm.modes
        if _is_chosen(options, name, mode)
        for part in range(len(storm.shares(options.scale)))
    ]


def _batches(options: argparse.Namespace) -> list[tuple[Sequence[tuple[object, ...]], int]]:
    """Lists of runs, each with how many may go at once."""
    if options.torch:
        return [(_torch_runs(options), _RUNS_AT_ONCE)]
    return [
        (_storm_runs(options), _RUNS_AT_ONCE),
        (_timing_runs(options), 1 if options.timed else _RUNS_AT_ONCE),
    ]


def _run(options: argparse.Namespace, name: str, mode: str, part: int = 0) -> Tally:
    tally = Tally(name, mode)
    limit_s = _LIMIT_S * max(options.scale, 1)
    with opened(tally, RunOptions(options.hang_after, limit_s, options.calls, options.timed)) as supervisor:
        if storm := storms.STORMS.get(name):
            count = math.ceil(storm.children.get(mode, max(storm.children.values())) * options.scale)
            storms.run(supervisor, storm, f"{options.seed}/{name}", count, options.plant)
        elif torch_storm := TORCH_STORMS.get(name):
            count = torch_storm.shares(options.scale)[part]
            torch_storm.run(supervisor, f"{options.seed}/{name}/{part}", count, options.plant)
        elif name == "cadence":
            timings.cadence(supervisor, math.ceil(_FULL_TRIGGERS * options.scale))
        else:
            timings.stuck(supervisor, name.removeprefix("stuck-"))
    return tally


def _run_all(options: argparse.Namespace) -> Iterator[Tally]:
    """In worker processes, because a supervisor owns all the descendants of its process."""
    for runs, at_once in _batches(options):
        pool = ProcessPoolExecutor(at_once, multiprocessing.get_context("fork"))
        try:
            for future in [pool.submit(_run, options, *run) for run in runs]:
                yield future.result()
        finally:
            pool.shutdown(cancel_futures=True)


def main() -> int:
    if "--gpu" in sys.argv:
        return gpu.main()
    options, began = _parse(), time.monotonic()
    progress = sys.stderr if options.json else sys.stdout
    print(f"seed {options.seed}", file=progress, flush=True)
    tallies = []
    for tally in _run_all(options):
        print(report.describe_run(tally), file=progress, flush=True)
        tallies.append(tally)
    forks = sum(tally.counts["forks"] for tally in tallies)
    if options.scale >= 1 and not (options.only or options.mode or options.torch) and forks < _FULL_FORKS:
        tallies.append(Tally("size", "all"))
        tallies[-1].miss("missed_targets", f"a full run has {_FULL_FORKS:,} forks, and this had {forks:,}")
        print(report.describe_run(tallies[-1]), file=progress)
    summary = report.summarise(tallies, options.seed, time.monotonic() - began)
    print(json.dumps(summary, indent=2) if options.json else report.describe_summary(summary, tallies))
    return 0 if summary["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
