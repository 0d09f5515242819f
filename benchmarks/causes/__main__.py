"""python -m benchmarks.causes [PROGRAM...] [--keep FOLDER]

Traces each program, and judges its findings. A finding's cost is held against what the program's fix saves
untraced, each as a share of its own run, since a machine's speed drifts.
 Some programs need numpy. Run it on two quiet cores, as under `taskset -c 0,1`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import harness
from benchmarks.causes.judging import PROGRAMS, expected_of, is_right

_TIMEOUT_S = 120
_ROUNDS = 3


def _run(*command: object) -> tuple[str, float]:
    began = time.monotonic()
    argv = list(map(str, command))
    done = subprocess.run(argv, check=True, capture_output=True, text=True, timeout=_TIMEOUT_S)
    return done.stdout, time.monotonic() - began


def _measure(program: Path, folder: Path) -> tuple[dict[str, Any], float | None]:
    """The report, and the share of the run that the fix saves. What the folder holds is used again."""
    trace, saving = folder / f"{program.stem}.json", folder / f"{program.stem}.saved"
    if not trace.exists():
        _run(*harness.FSPROF, "run", "-o", trace, "--", sys.executable, program)
    if expected_of(program)["has_fix"] and not saving.exists():
        pairs = (
            (_run(sys.executable, program), _run(sys.executable, program, "fixed")) for _ in range(_ROUNDS)
        )
        saving.write_text(str(median(1 - fixed[1] / planted[1] for planted, fixed in pairs)))
    report = json.loads(_run(*harness.FSPROF, "report", "--json", trace)[0])
    return report, float(saving.read_text()) if saving.exists() else None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("programs", nargs="*", help="names in benchmarks/causes/programs; by default all")
    parser.add_argument("--keep", type=Path, help="keep the traces here, and use those that are here already")
    options = parser.parse_args()
    programs = [PROGRAMS / f"{name}.py" for name in options.programs] or sorted(PROGRAMS.glob("*.py"))
    results: dict[str, list[bool]] = {"Planted, named first": [], "Healthy, only hot-spot": []}
    results["Cost within a third of the saving"] = []
    planted, healthy, costs = results.values()
    print("| Program | Right | First finding | Function | Cost | Saved |\n|---|---|---|---|---|---|")
    with harness.home() as home:
        del os.environ["OMP_NUM_THREADS"]
        folder = options.keep or Path(home)
        folder.mkdir(exist_ok=True)
        for program in programs:
            expected, (report, saved) = expected_of(program), _measure(program, folder)
            first, right = report["findings"][0], is_right(report["findings"], expected)
            (planted if expected["kinds"] else healthy).append(right)
            cost, saving = first["cost_s"] / report["duration_s"], ""
            if saved is not None:
                costs.append(abs(cost - saved) <= saved / 3)
                saving = f"{saved:.0%}{'' if costs[-1] else ' (off)'}"
            name = program.stem + ("" if expected["kinds"] else " (healthy)")
            function = (first["function"] or {}).get("name", "")
            cells = name, "yes" if right else "NO", first["kind"], function, f"{cost:.0%}", saving
            print(f"| {' | '.join(cells)} |", flush=True)
    print()
    for name, found in results.items():
        print(f"{name}: {sum(found)} of {len(found)}")


if __name__ == "__main__":
    main()
