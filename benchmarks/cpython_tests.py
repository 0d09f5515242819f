"""Runs CPython's own tests bare, armed and under `fsprof run`. Fails if one passes bare and not with us."""

import argparse
import os
import platform
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from benchmarks import harness

SUITES = (
    "test_faulthandler",
    "test_sys",
    "test_gc",
    "test_threading",
    "test_fork1",
    "test_multiprocessing_fork",
)
MODES = ("armed", "run")
_PASSED = "passed"
_GRACE_S = 30  # for the test runner to dump its stacks after a timeout, and for `fsprof run` to export


class Results(NamedTuple):
    outcomes: dict[str, str]  # by test: "passed", "failure", "error" or "skipped"
    status: int | None  # the test runner's; None if it had to be killed
    seconds: float


def _python(mode: str, folder: str) -> list[str]:
    prefixes = {
        "bare": [],
        "armed": ["env", "FSPROF=1"],
        "run": [*harness.FSPROF, "run", "-o", f"{folder}/trace.pftrace", "--"],
    }
    return [*prefixes[mode], sys.executable]


def _check_armed(mode: str, folder: str) -> None:
    """Without the .pth file, every mode would be bare, and would pass."""
    code = "import sys; print(sys.modules['forksafe_prof'].status()['state'])"
    done = subprocess.run([*_python(mode, folder), "-c", code], capture_output=True, text=True, timeout=60)
    if done.stdout.strip() not in ("armed", "recording"):
        sys.exit(f"a new interpreter is not armed in mode {mode}; try `fsprof doctor`\n{done.stderr}")


def _read_outcomes(path: Path) -> dict[str, str]:
    """A test whose subtest failed has no name in the file, and a runner that died writes no file."""
    outcomes: dict[str, str] = {}
    for case in ElementTree.parse(path).iter("testcase") if path.exists() else ():
        name = case.get("name")
        if name and outcomes.get(name, _PASSED) == _PASSED:
            tags = (child.tag for child in case if child.tag in ("failure", "error", "skipped"))
            outcomes[name] = next(tags, _PASSED)
    return outcomes


def _run(suite: str, mode: str, options: argparse.Namespace) -> Results:
    with harness.home() as folder, open(options.logs / f"{suite}.{mode}.log", "w") as log:
        if mode != "bare":
            _check_armed(mode, folder)
        results = Path(folder, "results.xml")
        command = [*_python(mode, folder), "-m", "test", "-v", "--fail-env-changed", "--randseed=0", suite]
        command += [f"--timeout={options.timeout}", f"--junit-xml={results}", f"--tempdir={folder}/work"]
        command += ["--use=cpu,walltime"]  # or the slow tests are skipped
        command += [f"--match={pattern}" for pattern in options.match]
        began = time.monotonic()
        with harness.job(command, cwd=folder, stdout=log, stderr=log) as job:
            status = harness.wait(job, options.timeout + _GRACE_S)
        return Results(_read_outcomes(results), status, time.monotonic() - began)


def regressions(bare: Results, ours: Results) -> list[str]:
    if bare.status != ours.status and not ours.outcomes:
        return [f"no results: the runner {_ending(ours)}"]
    found = [
        f"{name}: {ours.outcomes.get(name, 'did not finish, or a subtest failed')}"
        for name, outcome in bare.outcomes.items()
        if outcome == _PASSED and ours.outcomes.get(name) != _PASSED
    ]
    if not found and ours.status not in (0, bare.status):
        found.append(f"the runner {_ending(ours)}")
    return found


def _ending(results: Results) -> str:
    return "timed out" if results.status is None else f"exited with {results.status}"


def _show(suite: str, mode: str, results: Results, remarks: list[str]) -> None:
    passed = sum(outcome == _PASSED for outcome in results.outcomes.values())
    print(f"{suite:28} {mode:6} {passed:4} of {len(results.outcomes):4} passed in {results.seconds:4.0f} s")
    for remark in remarks:
        print(f"    {remark}")
    sys.stdout.flush()


def _compare(suite: str, options: argparse.Namespace) -> int:
    """Returns the number of failures."""
    bare = _run(suite, "bare", options)
    broken = [name for name, outcome in bare.outcomes.items() if outcome in ("failure", "error")]
    _show(suite, "bare", bare, [f"fails without us too: {name}" for name in broken])
    if bare.status is None or _PASSED not in bare.outcomes.values():
        print(f"    FAILED: nothing to compare with; the runner {_ending(bare)}")
        return 1
    failures = 0
    for mode in options.modes:
        ours = _run(suite, mode, options)
        found = regressions(bare, ours)
        _show(suite, mode, ours, [f"FAILED {text}" for text in found])
        failures += len(found)
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/cpython-tests", description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"default: {' '.join(SUITES)}")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help="bare always runs first")
    parser.add_argument("--match", nargs="+", default=[], metavar="GLOB", help="only these tests")
    parser.add_argument(
        "--timeout", type=int, default=600, help="seconds for a suite in a mode (default: 600)"
    )
    parser.add_argument("--logs", type=Path, default=harness.ROOT / ".cache/cpython-tests", metavar="FOLDER")
    options = parser.parse_args()
    if not find_spec("test") or not find_spec("test.libregrtest"):
        parser.error(f"{sys.executable} lacks CPython's test package; set PYTHON to one that has it")
    # A shell's background job inherits SIGINT as ignored, and test_threading then hangs, even bare.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    options.logs.mkdir(parents=True, exist_ok=True)
    print(f"Python {platform.python_version()}, {len(os.sched_getaffinity(0))} cores. Logs: {options.logs}")
    if failures := sum(_compare(suite, options) for suite in options.suites):
        sys.exit(f"Failures: {failures}")
    print("Every test that passes bare passes with us.")


if __name__ == "__main__":
    main()
