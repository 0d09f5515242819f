"""Runs us and our peers in turns, and prints medians, [quartiles] and ratios."""

import argparse
import os
import platform

from benchmarks import export, harness, pauses, peers, pools, presence


def _export(rounds: int, folder: str) -> None:
    print()
    export.beside_viztracer(1_000_000, max(rounds // 10, 1), folder)
    export.growth(["calls"], 1_000_000, folder)


_PARTS = {
    "start-up": presence.start_up,
    "idle": presence.idle,
    "capture": pauses.default_capture,
    "throughput": peers.throughput,
    "spans": peers.spans,
    "calls": peers.calls,
    "cpu-bound": peers.cpu_bound,
    "training": peers.training,
    "forks": presence.forks,
    "pool": pools.big_pool,
    "workers": pools.many_workers,
    "export": _export,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument(
        "--rounds", type=int, default=30, help="slow parts take a share of them (default: 30)"
    )
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores. Medians, and [quartiles].")
    for name in options.only:
        with harness.home() as folder:
            _PARTS[name](options.rounds, folder)


if __name__ == "__main__":
    main()
