"""What the benchmarks share: a private FSPROF_DIR, fresh interpreters, and tables of medians."""

import contextlib
import json
import os
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

FSPROF = [sys.executable, "-m", "forksafe_prof"]
ROOT = Path(__file__).parent.parent


class CommandError(Exception):
    pass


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


@contextlib.contextmanager
def job(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a command in a session of its own, and at the end kills what is left of its process group."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait(process: subprocess.Popen[bytes], timeout_s: float) -> int | None:
    """The exit status, or None on a timeout. Popen.wait would poll, on a core that is being measured."""
    waiter = threading.Thread(target=process.wait, daemon=True)
    waiter.start()
    waiter.join(timeout_s)
    return process.returncode


def result(command: Sequence[str], timeout_s: float = 600, **env: str) -> Any:
    """The last line of JSON that the command printed. A profiler around it may print other lines."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        with job(command, cwd=ROOT, env=os.environ | env, stdout=out, stderr=errors) as process:
            status = wait(process, timeout_s)
        if status is None:
            raise TimeoutError(f"{shlex.join(command)} took over {timeout_s:g} s")
        out.seek(0)
        errors.seek(0)
        complaint = errors.read()
        # py-spy can lose a race to reap a program that has ended well.
        if status and "No child process" not in complaint:
            raise CommandError(f"{shlex.join(command)} exited with {status}\n{complaint}")
        for line in reversed(out.readlines()):
            with contextlib.suppress(json.JSONDecodeError):
                return json.loads(line)
        raise CommandError(f"{shlex.join(command)} printed no result\n{complaint}")


def fresh(code: str, *prefix: str, timeout_s: float = 3600, **env: str) -> Any:
    """Runs the code in a new interpreter, and returns the JSON that it printed last."""
    return result([*prefix, sys.executable, "-c", code], timeout_s, **env)


def mean_and_error(values: Sequence[float], digits: int) -> str:
    """The mean, and twice its standard error."""
    error = 2 * statistics.stdev(values) / len(values) ** 0.5
    return f"{statistics.mean(values):.{digits}f} +- {error:.{digits}f}"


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
