"""Holds the step split against the program's own clock, under Hugging Face's Trainer and Lightning.

It needs torch, transformers, accelerate and lightning, and downloads nothing. Exits 1 if a phase is off by
over 3 points.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import harness

_PROGRAMS = {"Trainer": "hugging_face.py", "Lightning": "with_lightning.py"}
_MOST_POINTS = 3


def _fsprof(*words: str) -> str:
    command = [sys.executable, "-m", "forksafe_prof", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def _shares(program: str, folder: str) -> dict[str, tuple[float, float]]:
    """By phase: the clock's percentage, and ours."""
    trace, clock = os.path.join(folder, f"{program}.json"), Path(folder, "clock.json")
    _fsprof("run", "-o", trace, "--", sys.executable, str(Path(__file__).with_name(program)), str(clock))
    (steps,) = (
        role["steps"] for role in json.loads(_fsprof("report", "--json", trace))["roles"] if role["steps"]
    )
    ours = {part["name"]: 100 * part["time_s"] / steps["whole_s"] for part in steps["split"]}
    times = json.loads(clock.read_text())
    return {
        name: (100 * times[name] / sum(times.values()), ours.get(name, 0))
        for name in sorted(times.keys() - {"other"})
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frameworks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, worst = parser.parse_args().rounds, 0.0
    print("Percent of the time in whole steps: the program's clock / the report")
    for name, program in _PROGRAMS.items():
        for _ in range(rounds):
            with harness.home() as folder:
                shares = _shares(program, folder)
            off = max(abs(clock - ours) for clock, ours in shares.values())
            worst = max(worst, off)
            phases = ", ".join(f"{phase} {clock:.1f} / {ours:.1f}" for phase, (clock, ours) in shares.items())
            print(f"{name}: {phases}; off by at most {off:.1f}", flush=True)
    sys.exit(worst > _MOST_POINTS)


if __name__ == "__main__":
    main()
