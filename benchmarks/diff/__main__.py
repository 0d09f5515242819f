"""python -m benchmarks.diff [SHAPE...] [--tries N] [--keep FOLDER]

Whether `fsprof diff` names first a function that was made 20% slower in a pool's workers, and finds no change
between two runs of one program. Each run takes 3 to 4 s on two free cores.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import harness

_TIMEOUT_S = 120
_PROGRAM = Path(__file__).with_name("program.py")
# The function to slow, and what makes the shape differ.
_SHAPES = {
    "alone": ("score", "all of the work"),
    "largest": ("score", "half of the work, in an executor"),
    "second": ("score", "30% of uneven tasks, in 4 spawned workers"),
    "smallest": ("score", "the least of four functions, 17%"),
    "short-calls": ("score", "half of the work, in calls of 0.5 ms"),
    "library": ("encode", "a quarter of tasks that also sleep; its time is in json"),
}


def _fsprof(*arguments: object) -> str:
    argv = [*harness.FSPROF, *map(str, arguments)]
    return subprocess.run(argv, check=True, capture_output=True, text=True, timeout=_TIMEOUT_S).stdout


def _loops_per_ms() -> int:
    began_s, total = time.process_time(), 0
    for number in range(3_000_000):
        total += number * number % 7
    return round(3000 / (time.process_time() - began_s))


def _trace(folder: Path, shape: str, loops_per_ms: int, slowed: str, number: int) -> Path:
    """The slowed program has another name, folder and line numbers."""
    name = "after" if slowed else "before"
    trace, program = folder / f"{shape}-{name}-{number}.json", folder / name / f"{name}.py"
    if not trace.exists():
        program.parent.mkdir(exist_ok=True)
        text = _PROGRAM.read_text()
        program.write_text(text.replace('SLOWED = ""', f'\n\nSLOWED = "{slowed}"') if slowed else text)
        _fsprof("run", "-o", trace, "--", sys.executable, program, shape, loops_per_ms)
    return trace


def _diff(before: Path, after: Path) -> dict[str, Any]:
    found: dict[str, Any] = json.loads(_fsprof("diff", before, after, "--json"))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shapes", nargs="*", help=f"of {', '.join(_SHAPES)}; by default all")
    parser.add_argument("--tries", type=int, default=4, help="for each shape; by default 4")
    parser.add_argument("--keep", type=Path, help="keep the traces here, and use those that are here already")
    options = parser.parse_args()
    named_in_all, quiet_in_all = list[bool](), list[bool]()
    print("| Shape | The function is | Named first | No change found | Same program's times |")
    print("|---|---|---|---|---|")
    with harness.home() as home:
        folder = options.keep or Path(home)
        folder.mkdir(exist_ok=True)
        for shape in options.shapes or _SHAPES:
            (slowed, about), loops_per_ms = _SHAPES[shape], _loops_per_ms()
            named, quiet, times_s = [], [], []
            before = _trace(folder, shape, loops_per_ms, "", 0)
            for number in range(1, options.tries + 1):
                changes = _diff(before, _trace(folder, shape, loops_per_ms, slowed, number))["changes"]
                named.append(any(c["name"] == slowed and c["after_s"] > c["before_s"] for c in changes[:1]))
                again = _trace(folder, shape, loops_per_ms, "", number)
                same = _diff(before, again)
                quiet.append(not same["changes"] and same["verdict"] == "same")
                times_s += [same["before_s"], same["after_s"]]
                before = again
            counts = (f"{sum(found)} of {len(found)}" for found in (named, quiet))
            cells = shape, about, *counts, f"{min(times_s):.2f} to {max(times_s):.2f} s"
            print(f"| {' | '.join(cells)} |", flush=True)
            named_in_all += named
            quiet_in_all += quiet
    print(f"\nThe slowed function named first: {sum(named_in_all)} of {len(named_in_all)}")
    print(f"No change found in the same program: {sum(quiet_in_all)} of {len(quiet_in_all)}")


if __name__ == "__main__":
    main()
