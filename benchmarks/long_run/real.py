"""How soon a real long run has its trace, and whether it grows: python -m benchmarks.long_run.real"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--keep", type=Path, help="a name for the trace")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        path = options.keep or Path(folder, "trace.json")
        job = [
            sys.executable,
            "-m",
            "benchmarks.long_run.job",
            str(options.workers),
            str(60 * options.minutes),
        ]
        command = [*harness.FSPROF, "run", "-o", str(path), "--", *job]
        told = json.loads(subprocess.check_output(command, env=os.environ | {"FSPROF_DIR": f"{folder}/home"}))
        returned, status = time.time(), path.stat()
    rows = [
        ("trace in place after", f"{status.st_ctime - told['ended']:.1f} s"),  # a rename sets that time
        ("command returns after", f"{returned - told['ended']:.1f} s"),
        ("trace", f"{status.st_size / 1e6:.0f} MB"),
        ("largest worker at each tenth, MB", " ".join(f"{size:.1f}" for size in told["sizes"])),
    ]
    harness.table(f"{options.workers} workers", ["minutes", f"{options.minutes:g}"], rows)


if __name__ == "__main__":
    main()
