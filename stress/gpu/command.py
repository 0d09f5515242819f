"""Runs the checks that need a GPU, in under nine minutes whatever hangs. Exits 1 on any miss."""

import argparse
import json
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stress.gpu.check_run import CheckFailed, CheckRun
from stress.gpu.checks import CHECKS

_LIMIT_S = 510


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m stress", description=__doc__)
    add = parser.add_argument
    add("--gpu", action="store_true", required=True)
    add("--quick", action="store_true", help="shorter measurements")
    add("--only", action="append", choices=CHECKS, metavar="NAME", help=f"repeatable: {', '.join(CHECKS)}")
    add(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="for the traces and output of checks that fail, as .tar.gz",
    )
    add("--json", action="store_true", help="print the summary as JSON, and progress to stderr")
    return parser.parse_args()


class _Checks:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._options = options
        self._scratch = scratch
        self._deadline = time.monotonic() + _LIMIT_S

    def _start_check(self, name: str, limit_s: float) -> CheckRun:
        (self._scratch / name).mkdir()
        limit_s = min(limit_s, self._deadline - time.monotonic())
        return CheckRun(self._scratch / name, self._scratch / name / "home", limit_s, self._options.quick)

    def identify(self, module: str) -> tuple[str | None, str]:
        """What it found, or why not. In another process, since this one must be able to go on."""
        run = self._start_check(module, 90)
        try:
            return run.job("identify", module=module), "it has no CUDA"
        except CheckFailed as error:
            return None, str(error).strip().rpartition("\n")[2]
        finally:
            run.close()

    def check(self, name: str, check: Callable[[CheckRun], None], limit_s: float) -> dict[str, Any]:
        began, run = time.monotonic(), self._start_check(name, limit_s)
        try:
            if began >= self._deadline:
                raise CheckFailed("no time was left for it")
            check(run)
        except CheckFailed as error:
            run.misses.append(str(error))
        except Exception:  # as when the trace lacks what the check reads. The other checks still run.
            run.misses.append(traceback.format_exc(-2))
        finally:
            run.close()
        if run.misses and self._options.keep:
            shutil.make_archive(str(self._options.keep / name), "gztar", run.folder)
        result = {"name": name, "outcome": "FAILED" if run.misses else "passed"}
        notes = run.misses[:10] + [f"the trace says: {words}" for words in run.gpu_states()]
        return result | {
            "seconds": time.monotonic() - began,
            "figures": run.figures,
            "notes": notes if run.misses else [],
        }


def _describe(result: dict[str, Any]) -> str:
    figures = [f"{k}: {v:.3f}" if isinstance(v, float) else f"{k}: {v}" for k, v in result["figures"].items()]
    head = f"{result['name']:14} {result['outcome']:8} {result['seconds']:5.1f} s"
    return "\n    ".join([head, *figures, *result["notes"]])


def _run_all(checks: _Checks, names: list[str], say: Callable[[str], None]) -> dict[str, Any]:
    device, why_not = checks.identify("jobs")
    if not device:
        say(f"SKIPPED: there is no usable GPU here, so NOTHING was checked ({why_not})")
        return {"outcome": "skipped", "reason": why_not, "checks": []}
    torch, why_no_torch = (
        checks.identify("torch_jobs") if any("torch" in name for name in names) else (None, "")
    )
    lacks = {
        name: f"it needs PyTorch with CUDA: {why_no_torch}" for name in names if "torch" in name and not torch
    }
    if "cuda-python" in names:
        version, why_not = checks.identify("cuda_python_jobs")
        lacks |= {} if version else {"cuda-python": f"it needs cuda-python, the extra `cuda`: {why_not}"}
    say(f"{device}; Python {sys.version.split()[0]}; torch {torch or 'is not used'}")
    results = []
    for name in names:
        if name in lacks:
            results.append(
                {"name": name, "outcome": "SKIPPED", "seconds": 0, "figures": {}, "notes": [lacks[name]]}
            )
        else:
            results.append(checks.check(name, *CHECKS[name]))
        say(_describe(results[-1]))
    outcomes = [result["outcome"] for result in results]
    say(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in dict.fromkeys(outcomes)))
    outcome = "failed" if "FAILED" in outcomes else "incomplete" if "SKIPPED" in outcomes else "passed"
    return {"outcome": outcome, "device": device, "torch": torch, "checks": results}


def main() -> int:
    options = _parse()
    progress = sys.stderr if options.json else sys.stdout
    # In /tmp, since a socket's path is limited.
    with tempfile.TemporaryDirectory(prefix="fsprof-gpu-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        names = list(dict.fromkeys(options.only or CHECKS))
        summary = _run_all(
            _Checks(options, Path(scratch)), names, lambda line: print(line, file=progress, flush=True)
        )
    if options.json:
        print(json.dumps(summary, indent=2))
    return int(summary["outcome"] == "failed")
