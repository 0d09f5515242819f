"""Runs a command, and stops it and all its descendants at random moments, as a stalled machine would."""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import time

import psutil

from stress import libc


def _stop_descendants() -> list[psutil.Process]:
    """Returns those that it stopped. One that was stopped already is left for its owner to resume."""
    seen: set[psutil.Process] = set()
    stopped = []
    while new := [process for process in psutil.Process().children(recursive=True) if process not in seen]:
        seen.update(new)
        for process in new:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_STOPPED:
                    process.suspend()
                    stopped.append(process)
    return stopped


def _stall(seconds: float) -> None:
    stopped = _stop_descendants()
    try:
        time.sleep(seconds)
    finally:
        for process in reversed(stopped):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def _reap_orphans(command: subprocess.Popen[bytes]) -> None:
    flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
    while (ended := os.waitid(os.P_ALL, 0, flags)) and ended.si_pid != command.pid:
        os.waitpid(ended.si_pid, 0)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m stress.stalling", description=__doc__)
    parser.add_argument("--every", type=float, default=3, metavar="SECONDS", help="on average (default: 3)")
    parser.add_argument("--longest", type=float, default=6, metavar="SECONDS", help="stall (default: 6)")
    parser.add_argument("command", nargs="+", help="put -- before it")
    options = parser.parse_args()
    libc.adopt_orphans()
    command, stalls, due_s = subprocess.Popen(options.command), 0, 0.0
    while command.poll() is None:
        _reap_orphans(command)
        due_s = due_s or time.monotonic() + random.uniform(0, 2 * options.every)
        if time.monotonic() >= due_s:
            _stall(random.uniform(0, options.longest))
            stalls, due_s = stalls + 1, 0
        time.sleep(0.01)
    print(f"stalled {stalls} times", file=sys.stderr)
    return command.returncode


if __name__ == "__main__":
    sys.exit(main())
