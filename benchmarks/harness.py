"""What the benchmarks share: a private FSPROF_DIR, fresh interpreters, and tables of medians."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

FSPROF = [sys.executable, "-m", "forksafe_prof"]
ROOT = Path(__file__).parent.parent


@contextlib.contextmanager
def home() -> Iterator[str]:
    """A folder for traces, with a daemon running, for this process and its children."""
    before = os.environ.copy()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.environ |= {"FSPROF_DIR": f"{folder}/home", "OMP_NUM_THREADS": "1"}
        for name in ("FSPROF", "PYTHONDONTWRITEBYTECODE"):
            os.environ.pop(name, None)
        subprocess.run([*FSPROF, "ps"], check=True, capture_output=True)
        try:
            yield folder
        finally:
            subprocess.run([*FSPROF, "daemon", "--stop"], capture_output=True)
            os.environ.clear()
            os.environ |= before


def fresh(code: str, *prefix: str, flags: Sequence[str] = (), **env: str) -> Any:
    """Runs the code in a new interpreter, and returns the JSON that it printed last."""
    command = [*prefix, sys.executable, *flags, "-c", code]
    done = subprocess.run(command, env=os.environ | env, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, and in brackets the quartiles."""
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:.{digits}f} [{low:.{digits}f} {high:.{digits}f}]"


def ratios(values: Sequence[float], references: Sequence[float]) -> list[float]:
    return [value / reference for value, reference in zip(values, references, strict=True)]


def table(title: str, heads: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    print(f"\n{title}")
    for row in (heads, *rows):
        print("  " + "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    sys.stdout.flush()
